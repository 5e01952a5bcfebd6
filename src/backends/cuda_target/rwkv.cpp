#include "backends/cuda_target/rwkv.h"

#include <algorithm>

#include "ops/ternary.h"

namespace lmsmith::cuda {
namespace {

int64_t spilled_bytes(const Abilities& abilities, int64_t blocks) {
  return spills_tiles(abilities) ? blocks * kMostTileBytes : 0;
}

int64_t wkv_bytes(const Abilities& abilities, const wkv::Layer& layer) {
  const int64_t segments = wkv_segments(abilities, layer);
  const int64_t tasks = layer.sequences() * layer.heads() * segments;
  const int64_t floats = wkv::kHead * (wkv::kVectors + (segments > 1 ? 2 * wkv::kHead : 0));
  return tasks * floats * kFloat + spilled_bytes(abilities, segments > 1 ? 2 * tasks : tasks);
}

int64_t sparse_bytes(const Abilities& abilities, const sparse::Layer& layer, int64_t chunks) {
  return sparse::kBudget * (layer.out.bytes() + layer.log_sum.bytes()) +
         spilled_bytes(abilities, layer.sequences() * layer.heads() * chunks);
}

}  // namespace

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

int64_t rwkv_scratch_bytes(const Abilities& abilities, const Op& any) {
  if (const auto* op = any.as<Wkv7>()) return wkv_bytes(abilities, op->layer);
  if (const auto* op = any.as<Wkv7Backward>()) return wkv_bytes(abilities, op->layer);
  if (const auto* op = any.as<TokenShiftBackward>()) return partial_rows(abilities, op->in) * op->mixes.size() * kFloat;
  if (const auto* op = any.as<SparseAttention>())
    return !op->cache && hopper_takes(abilities, op->layer) ? 0 : sparse_bytes(abilities, op->layer, op->ring());
  if (const auto* op = any.as<SparseAttentionBackward>()) {
    const int64_t chunks = ceil_div(op->layer.length, sparse::kChunk);
    return hopper_takes(abilities, op->layer) ? hopper_backward_bytes(op->d_out, round_up(chunks, 2))
                                              : sparse_bytes(abilities, op->layer, chunks);
  }
  return any.as<Ternarise>() == nullptr ? 0 : kStreams * kMostReductionBlocks * int64_t{sizeof(int64_t)};
}

}  // namespace lmsmith::cuda
