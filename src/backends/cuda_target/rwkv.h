// How the kernels of RWKV and of low-bit training are sized, and the scratch that they need.
#pragma once

#include "backends/cuda_target/scratch.h"
#include "ops/rwkv.h"
#include "ops/sparse_attention.h"

namespace lmsmith::cuda {

constexpr int64_t kMostTileBytes = 99 * kKiB;  // the shared memory that a block can have on every GPU from Ampere on
inline bool spills_tiles(const Abilities& abilities) { return abilities.capability < 80; }

constexpr int kWidestFusedShift = 2048;  // a norm or a rounding needs the whole row in registers

// The segments that sequences are cut into, so that a few long ones still fill the GPU. A decoder, which
// carries one state a head, has passes too short for them.
Tiling wkv_segments(const Abilities& abilities, const wkv::Layer& layer);

inline Heads heads_of(const sparse::Layer& layer) { return {layer.heads(), layer.heads(), sparse::kHead}; }

// Whether sparse attention goes to the dense wgmma kernels, with a mask.
bool hopper_takes(const Abilities& abilities, const sparse::Layer& layer);

// For the tiles of blocks that have too little shared memory.
inline Tensor take_spilled_tiles(ScratchArena& arena, const Abilities& abilities, int64_t blocks) {
  return arena.take_bytes(spills_tiles(abilities) ? blocks * kMostTileBytes : 0);
}

struct WkvScratch {
  ScratchArena& arena;
  const Abilities& abilities;
  const wkv::Layer& layer;
  Tiling segments = wkv_segments(abilities, layer);
  bool cuts = segments.size < layer.length;
  int64_t tasks = segments.count * layer.heads();
  float* transitions = arena.take<float>(cuts && !layer.states ? tasks * wkv::kHead * wkv::kHead : 0);
  float* sources = arena.take<float>(cuts ? tasks * wkv::kHead * wkv::kHead : 0);
  float* partials = arena.take<float>(tasks * wkv::kVectors * wkv::kHead);
  Tensor spilled = take_spilled_tiles(arena, abilities, tasks);
};

// The most queries that one block gathers. A chunk that more have chosen gets extra blocks.
constexpr int kQueriesPerShare = 8 * sparse::kChunk;

struct SparseScratch {
  ScratchArena& arena;
  const Abilities& abilities;
  const sparse::Layer& layer;
  int64_t tasks = layer.tiling().count * layer.heads();
  Tensor partials = arena.take_bytes(sparse::kBudget * layer.out.bytes());
  float* log_sums = arena.take<float>(sparse::kBudget * layer.log_sum.size());
  uint64_t* marks = arena.take<uint64_t>(tasks * ceil_div(layer.length, sparse::kChunk));
  int64_t most_extras = tasks * sparse::kChunk * sparse::kBudget / kQueriesPerShare;
  int32_t* extras = arena.take<int32_t>(2 * (tasks + most_extras) + 1);
  Tensor extra_sums = arena.take_bytes(most_extras * 2 * sparse::kChunk * sparse::kHead * size_of(layer.out.dtype));
  Tensor spilled = take_spilled_tiles(arena, abilities, tasks + most_extras);
};

// How Hopper's kernel for LowRankBackward is shared out: each block takes one group of ranks, and some of the rows.
struct LowRankScratch {
  static constexpr int kSide = 64;       // of a tile, and the ranks of a group
  static constexpr int kMostCols = 512;  // for which a block's registers hold a weight's gradient

  LowRankScratch(ScratchArena& arena, const Abilities& abilities, const LowRankBackward& op);

  int64_t groups = 0;
  int64_t sharers;  // blocks of each group
  float* partials;  // [groups, sharers, cols, kSide]
};

// False, and nothing, for any other op.
bool rwkv_offers(const Abilities& abilities, const Op& fused);
void take_rwkv_scratch(ScratchArena& arena, const Abilities& abilities, const Op& any);

}  // namespace lmsmith::cuda
