#include "backends/cuda_target/rwkv.h"

#include <algorithm>

#include "ops/ternary.h"

namespace lmsmith::cuda {

int64_t wkv_segments(const Abilities& abilities, const wkv::Layer& layer) {
  constexpr int64_t kFewestChunks = 16;  // so a decoder, which carries one state a head, never has segments
  constexpr int64_t kMostSegments = 32;
  const int64_t room = int64_t{2} * abilities.multiprocessors / (layer.sequences() * layer.heads());
  const int64_t segments = std::min({room, layer.chunks() / kFewestChunks, kMostSegments});
  if (segments < 3) return 1;  // every segment is run twice
  return ceil_div(layer.chunks(), ceil_div(layer.chunks(), segments));
}

// Up to this length, gathering the queries of each chunk costs more than the products that it saves.
bool hopper_takes(const Abilities& abilities, const sparse::Layer& layer) {
  return layer.length <= kHopperMostMaskedTiles * sparse::kChunk &&
         hopper_takes(abilities, heads_of(layer), layer.qkv, layer.length);
}

bool rwkv_offers(const Op& fused) {
  if (const auto* op = fused.as<TokenShift>()) return !op->previous;
  const auto* op = fused.as<QuantiseRows>();
  return op != nullptr && op->in.cols % 8 == 0 &&
         (op->activation == Activation::gelu || op->activation == Activation::relu2);
}

void take_rwkv_scratch(ScratchArena& arena, const Abilities& abilities, const Op& any) {
  if (const auto* op = any.as<Wkv7>()) std::ignore = WkvScratch{arena, abilities, op->layer};
  if (const auto* op = any.as<Wkv7Backward>()) std::ignore = WkvScratch{arena, abilities, op->layer};
  if (const auto* op = any.as<TokenShiftBackward>()) take_column_sums(arena, abilities, op->in, op->mixes.rows);
  if (const auto* op = any.as<SparseAttention>(); op != nullptr && (op->cache || !hopper_takes(abilities, op->layer)))
    std::ignore = SparseScratch{arena, abilities, op->layer, op->ring()};
  if (const auto* op = any.as<SparseAttentionBackward>(); op != nullptr && hopper_takes(abilities, op->layer)) {
    std::ignore = AttentionScratch{arena, op->d_out, op->layer.length};
  } else if (op != nullptr) {
    std::ignore = SparseScratch{arena, abilities, op->layer, ceil_div(op->layer.length, sparse::kChunk)};
  }
  for (int64_t stream = 0; any.as<Ternarise>() != nullptr && stream < kStreams; ++stream) take_block_sums(arena);
}

}  // namespace lmsmith::cuda
