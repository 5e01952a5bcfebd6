#include "backends/cuda_target/rwkv.h"

#include <algorithm>

#include "backends/cuda_target/matmul_norm.h"
#include "ops/ternary.h"

namespace lmsmith::cuda {

Tiling wkv_segments(const Abilities& abilities, const wkv::Layer& layer) {
  constexpr int64_t kMostSegments = 32;
  const int64_t chunks = ceil_div(layer.length, wkv::kChunk);
  const int64_t longest_that_fit = ceil_div(layer.in[wkv::kKey].rows, layer.length);
  const int64_t room = int64_t{4} * abilities.multiprocessors / (longest_that_fit * layer.heads());
  const int64_t segments = std::min({room, layer.length / wkv::kShortestSegment, kMostSegments});
  return layer.tiling(ceil_div(chunks, segments < 3 ? 1 : segments) * wkv::kChunk);  // every segment is run twice
}

// Up to this length, gathering the queries of each chunk costs more than the products that it saves.
bool hopper_takes(const Abilities& abilities, const sparse::Layer& layer) {
  return !layer.bounds && layer.length <= kHopperMostMaskedTiles * sparse::kChunk &&
         layer.length % sparse::kChunk == 0 && layer.qkv.dtype == DType::bf16 &&
         hopper_takes(abilities, heads_of(layer), layer.qkv);
}

// Folding doubles the thin products' work, which pays for as long as they are bound by memory.
static bool folding_pays(const JoinShifted& op) {
  constexpr int64_t kMostRanks = 448;
  int64_t ranks = 0;
  for (const Tensor& out : op.out) ranks += out.cols;
  return ranks <= kMostRanks && size_of(op.out[0].dtype) == 2 &&
         std::ranges::all_of(op.out, [](const Tensor& out) { return out.cols % 8 == 0; });
}

LowRankScratch::LowRankScratch(ScratchArena& arena, const Abilities& abilities, const LowRankBackward& op) {
  for (const Tensor& weight : op.weights) groups += ceil_div(weight.cols, kSide);
  sharers = std::clamp<int64_t>(abilities.multiprocessors / std::max<int64_t>(groups, 1), 1,
                                ceil_div(op.join.d_in.rows, kSide));
  partials = arena.take<float>(groups * sharers * op.d_wide[0].cols * kSide);
}

static bool hopper_takes(const Abilities& abilities, const LowRankBackward& op) {
  const int64_t cols = op.d_wide[0].cols;
  const auto fits = [=](const Tensor& w) {
    return !w || (w.rows == cols && w.dtype == DType::bf16 && w.offset % 16 == 0);
  };
  return abilities.hopper_kernels && cols <= LowRankScratch::kMostCols && cols % LowRankScratch::kSide == 0 &&
         std::ranges::all_of(op.weights, fits);
}

// A row's tiles wait for one another, so multiprocessors that cannot take a whole row stay idle.
static bool hopper_takes(const Abilities& abilities, const MatmulQuantise& op) {
  const Matmul& product = op.product;
  const int64_t busy = 2 * peer_sets(abilities, product.n()) * ceil_div(product.n(), kHopperTileCols);
  return 10 * busy >= 9 * abilities.multiprocessors && product.m() % kHopperWarpRows == 0 &&
         product.a.dtype == DType::bf16 && hopper_takes(abilities, product);
}

bool rwkv_offers(const Abilities& abilities, const Op& fused) {
  if (const auto* op = fused.as<LowRankBackward>()) return hopper_takes(abilities, *op);
  if (const auto* op = fused.as<MatmulQuantise>()) return hopper_takes(abilities, *op);
  if (const auto* op = fused.as<MatmulQuantiseBackward>()) return hopper_takes(abilities, op->product);
  if (const auto* op = fused.as<JoinShifted>()) return folding_pays(*op);
  if (const auto* op = fused.as<TokenShift>()) {
    if (op->norm && (op->norm->quantises || op->norm->also.any())) return false;
    return !op->previous && op->in.cols <= kWidestFusedShift;
  }
  if (const auto* op = fused.as<TokenShiftBackward>()) return op->in.cols <= kWidestFusedShift;
  if (fused.as<Wkv7Backward>() != nullptr) return true;
  const auto* op = fused.as<QuantiseRows>();
  return op != nullptr && op->in.cols % 8 == 0 &&
         (op->activation == Activation::gelu || op->activation == Activation::relu2);
}

void take_rwkv_scratch(ScratchArena& arena, const Abilities& abilities, const Op& any) {
  if (const auto* op = any.as<Wkv7>()) std::ignore = WkvScratch{arena, abilities, op->layer};
  if (const auto* op = any.as<Wkv7Backward>()) std::ignore = WkvScratch{arena, abilities, op->layer};
  if (const auto* op = any.as<LowRankBackward>()) std::ignore = LowRankScratch(arena, abilities, *op);
  if (const auto* op = any.as<TokenShiftBackward>()) take_column_sums(arena, abilities, op->in, op->mixes.rows + 2);
  if (const auto* op = any.as<SparseAttention>(); op != nullptr && !hopper_takes(abilities, op->layer))
    std::ignore = SparseScratch{arena, abilities, op->layer};
  else if (op != nullptr)
    std::ignore = AttentionScratch{arena, op->layer.out, {}};
  if (const auto* op = any.as<SparseAttentionBackward>(); op != nullptr && hopper_takes(abilities, op->layer)) {
    std::ignore = AttentionBackwardScratch{arena, heads_of(op->layer), op->d_out, {}, op->layer.length};
  } else if (op != nullptr) {
    std::ignore = SparseScratch{arena, abilities, op->layer};
  }
  for (int64_t stream = 0; any.as<Ternarise>() != nullptr && stream < kStreams; ++stream) take_block_sums(arena);
}

}  // namespace lmsmith::cuda
