#include "backends/cuda_target/target.h"

#include <algorithm>

#include "backends/cuda_target/adapter.h"
#include "backends/cuda_target/decoding.h"
#include "backends/cuda_target/matmul_norm.h"
#include "backends/cuda_target/rwkv.h"
#include "backends/cuda_target/short_pass.h"
#include "core/fail.h"
#include "ops/fused/logit_gradient.h"
#include "ops/fused/matmul_dots.h"
#include "ops/fused/matmul_rotary.h"
#include "ops/norm.h"
#include "ops/update.h"
#include "passes/planner.h"

namespace lmsmith::cuda {
namespace {

void take_scratch(ScratchArena& arena, const Abilities& abilities, const Op& any) {
  const auto take_byproducts = [&](const Tensor& matrix, const Byproducts& also) {
    if (also.column_sums) take_column_sums(arena, abilities, matrix, 1);
  };
  if (const auto* op = any.as<Matmul>()) {
    if (small_tiles_take(abilities, *op)) {
      take_small_tile_sums(arena, *op);
    } else if (hopper_takes(abilities, *op)) {
      take_warp_sums(arena, op->out, op->also);
    } else {
      arena.take_bytes(blas_workspace_bytes(abilities));
    }
  }
  if (const auto* op = any.as<HeadGradient>()) std::ignore = HeadScratch{arena, abilities, *op};
  if (const auto* op = any.as<LogitGradient>()) std::ignore = LogitScratch{arena, op->product.out};
  if (const auto* op = any.as<PairProducts>()) std::ignore = PairScratch{arena, *op, PairTiling(abilities, *op)};
  if (const auto* op = any.as<MatmulNorm>()) std::ignore = NormScratch{arena, abilities, op->norm.in, 0};
  if (const auto* op = any.as<MatmulNormBackward>()) std::ignore = NormScratch{arena, abilities, op->norm.in, 3};
  if (const auto* op = any.as<EmbedBackward>()) std::ignore = EmbedScratch{arena, op->d_out};
  if (const auto* op = any.as<Derive>()) take_byproducts(op->in, op->also);
  if (const auto* op = any.as<Activate>()) take_byproducts(op->out, op->also);
  if (const auto* op = any.as<ActivateBackward>()) take_byproducts(op->d_in, op->also);
  if (const auto* op = any.as<Norm>()) take_byproducts(op->out, op->also);
  if (const auto* op = any.as<NormBackward>()) {
    take_row_statistics(arena, op->in);
    take_column_sums(arena, abilities, op->in, 3);
  }
  if (const auto* op = any.as<CrossEntropy>()) {
    take_row_statistics(arena, op->logits);
    take_byproducts(op->logits, op->also);
  }
  if (const auto* op = any.as<RotaryBackward>()) take_column_sums(arena, abilities, op->d_out, 2);
  if (const auto* op = any.as<Attention>()) {
    std::ignore = AttentionScratch{arena, op->out, op->bounds};
    take_warp_sums(arena, op->out, op->also);
  }
  if (const auto* op = any.as<AttentionBackward>();
      op != nullptr && attention_kernel(abilities, *op) == AttentionKernel::wgmma) {
    std::ignore = AttentionBackwardScratch{arena, op->heads, op->out, op->bounds, 0};
    take_warp_sums(arena, op->d_qkv, op->also);
  } else if (op != nullptr) {
    take_expectations(arena, *op);
  }
  if (any.as<Reduce>() != nullptr || any.as<MuonMomentum>() != nullptr) take_block_sums(arena);
  take_rwkv_scratch(arena, abilities, any);
  take_decoding_scratch(arena, abilities, any);
}

// Whether an op ends on the graph's branch (cuda/capture.h), as each does that adds up column sums from its scratch.
bool forks(const Op& op) {
  const auto is_sums = [](const Tensor& t) { return t.dtype == DType::f32 && t.rows == 1 && t.cols > 1; };
  return op.as<EmbedBackward>() != nullptr || (op.scratch && std::ranges::any_of(op.outputs(), is_sums));
}

// TMA wants rows that start on 16 bytes.
bool has_aligned_rows(const Tensor& matrix) {
  return matrix.offset % 16 == 0 && matrix.cols * size_of(matrix.dtype) % 16 == 0;
}

bool needs_own_epilogue(const Matmul& op) { return op.activation != Activation::none || op.also.any(); }

// What hopper/activation.cu takes: whole subtiles, and a result of the inputs' precision.
bool hopper_can_activate(const Matmul& op) {
  const bool fp8 = is_fp8(op.a.dtype);
  const bool gelu = op.activation == Activation::gelu;
  const bool gated = op.activation == Activation::swiglu;
  const Tensor& kept = op.activates() ? op.out : op.activation_input;
  if ((!gelu && !gated && op.activation != Activation::relu2) || op.scale != 1) return false;
  if (op.n() % (gated && op.activates() ? 128 : 64) != 0 || (!gelu && (op.bias || op.also.column_sums))) return false;
  if (fp8 ? op.result() || !op.also.fp8_scale : !op.result() || op.also.fp8_scale) return false;
  if (kept && (!op.keeps_derivative || kept.dtype != (gelu ? DType::u8 : DType::bf16))) return false;
  return op.m() % kHopperWarpRows == 0 || (!kept && !fp8);
}

bool hopper_can(const Abilities& abilities, const Matmul& op) {
  if (!abilities.hopper_kernels || op.transpose_a || op.batch != 1 || op.result().dtype != DType::bf16) return false;
  if (!std::ranges::all_of(std::array{op.a, op.b, op.out, op.bias, op.thin.a, op.thin.b}, has_aligned_rows))
    return false;
  if (is_fp8(op.a.dtype) && (op.k() > kLongestFastFp8Sum || op.thin)) return false;
  const bool forward = op.transpose_b && op.a.dtype != DType::e5m2;
  if ((op.bias && !forward) || (op.also.column_sums && forward)) return false;
  if (op.activation == Activation::none) return op.residual_scale == 1 && !op.also.any();
  if (forward != op.activates()) return false;
  if (forward || op.keeps_derivative) return hopper_can_activate(op);
  return op.a.dtype == DType::bf16 && !op.also.any() &&
         (op.activation == Activation::gelu || op.activation == Activation::relu2);
}

// The elements of the whole waves of tiles that a result takes.
int64_t covered_by_tiles(const Abilities& abilities, int64_t rows, int64_t cols) {
  const int64_t tiles = 2 * ceil_div(rows, 256) * ceil_div(cols, kHopperTileCols);
  return round_up(tiles, abilities.multiprocessors) * 128 * kHopperTileCols;
}

// What hopper/norms.cu takes, where the tiles and multiprocessors that it leaves empty cost less than the norm would.
bool hopper_takes_norm(const Abilities& abilities, const Matmul& op, bool backward) {
  if (needs_own_epilogue(op) || !hopper_can(abilities, op) || (backward && op.residual)) return false;
  if (backward == (op.transpose_b && op.a.dtype != DType::e5m2)) return false;
  const int64_t wave = 256 * peer_sets(abilities, op.n());
  if (op.m() % kHopperWarpRows != 0 || op.n() % 64 != 0 || wave == 0 || op.m() <= wave) return false;
  const int64_t missing_cols = round_up(op.n(), kHopperTileCols) - op.n();
  const int64_t spared = takes_short_tiles(op.n()) ? wave * missing_cols * 3 / 4 : 0;
  const int64_t covered = ceil_div(op.m(), wave) * (abilities.multiprocessors * 128 * kHopperTileCols - spared);
  // Measured on Hopper: what fusing saves an element, in terms of the product's sum. Going forward it is less, unless
  // the library's tiles fit the width badly too.
  const int64_t saved = (backward || op.n() % 128 != 0 ? 600 : 240) * (is_fp8(op.a.dtype) ? 3 : 1);
  return (covered - op.out.size()) * op.k() <= saved * op.out.size();
}

// What hopper/rotary.cu takes, on the same terms. Its tiles lie the other way.
bool hopper_takes_rotary(const Abilities& abilities, const Matmul& op, const Heads& heads) {
  if (needs_own_epilogue(op) || !hopper_can(abilities, op) || !op.transpose_b || op.residual) return false;
  if (heads.size != 64 && heads.size != 128) return false;
  const int64_t saved = is_fp8(op.a.dtype) ? 500 : 400;
  return (covered_by_tiles(abilities, op.n(), op.m()) - op.out.size()) * op.k() <= saved * op.out.size();
}

// What hopper/dots.cu takes, on the same terms.
bool hopper_takes_dots(const Abilities& abilities, const Matmul& op) {
  if (needs_own_epilogue(op) || !hopper_can(abilities, op) || op.residual) return false;
  if (op.transpose_b && op.a.dtype != DType::e5m2) return false;
  const int64_t saved = (is_fp8(op.a.dtype) ? 900 : 450) + (op.thin ? 800 : 0) - op.k() / 32;
  return (covered_by_tiles(abilities, op.m(), op.n()) - op.out.size()) * op.k() <= saved * op.out.size();
}

// Measured on an H100: ours wins where sums are short, so that hiding the epilogue counts, and its one tile shape
// fills the GPU. The library is slow to add a residual, so with one ours can afford more waste.
bool beats_library(const Abilities& abilities, const Matmul& op) {
  const int64_t covered = covered_by_tiles(abilities, op.m(), op.n());
  if (op.thin) {
    // What the library's further passes over the result cost an element, and its better main loop, in terms of the sum.
    const int64_t saved = (op.residual ? 1600 : 800) - op.k() / 32;
    return (covered - op.out.size()) * op.k() <= saved * op.out.size();
  }
  const int64_t wave = covered_by_tiles(abilities, 1, 1);
  const bool fills = 100 * op.m() * op.n() >= (op.residual ? 88 : 95) * covered && covered > wave;
  return fills && op.k() <= (op.residual ? 8192 : 4096);
}

// Measured on Hopper: small tiles win while they take one wave, or two if they bring an activation with them. A short
// sum is quick on any tile.
bool is_small(const Abilities& abilities, const Matmul& op) {
  const int64_t waves = op.activation == Activation::none || is_gated(op.activation) ? 1 : 2;
  return abilities.hopper_kernels && op.a.dtype == DType::bf16 && !op.thin && op.k() >= 384 &&
         small_tiles(op, kWidestSmallTile) <= waves * abilities.multiprocessors;
}

// Measured on Hopper: ours wins where storing or launching costs more than multiplying. A group holds on to its
// members' factors, and beyond this many bytes a longer launch gains nothing.
bool hopper_takes_group(const Abilities& abilities, const WeightGradients& op) {
  const auto takes = [](const WeightGradients::Member& member) {
    const Matmul& p = member.product;
    if (p.k() > 256 && (p.k() > 1024 || p.flops() > 5e9)) return false;
    return p.transpose_a && !p.transpose_b && p.batch == 1 && p.scale == 1 && !p.bias && !p.thin &&
           p.a.dtype == DType::bf16 && p.out.dtype == DType::f32 &&
           (!p.residual || (p.residual == p.out && p.residual_scale == 1)) &&
           std::ranges::all_of(std::array{p.a, p.b, p.out}, has_aligned_rows);
  };
  return abilities.hopper_kernels && std::ranges::all_of(op.members, takes) &&
         (op.members.size() == 1 || (op.members.size() <= kLargestGroup && Op(op).bytes_moved() <= 128 * kMiB));
}

template <class AttentionOp>
bool attention_has_byproducts(const Abilities& abilities, const AttentionOp& op) {
  return op.qkv.dtype == DType::bf16 && hopper_takes(abilities, op.heads, op.qkv);
}

}  // namespace

Tensor ScratchArena::take_bytes(int64_t bytes) {
  const int64_t first = std::exchange(used_, round_up(used_ + bytes, kBufferAlignment));
  if (!counts_ && used_ > memory_.bytes())
    fail("a kernel needs {} bytes of scratch, but {} were planned", used_, memory_.bytes());
  return bytes == 0 ? Tensor{} : memory_.slice(first, bytes);
}

int64_t partial_rows(const Abilities& abilities, const Tensor& matrix) {
  constexpr int64_t kColumnsPerMultiprocessor = 8192;
  return std::min(ceil_div(matrix.rows, 4),
                  ceil_div(abilities.multiprocessors * kColumnsPerMultiprocessor, std::max<int64_t>(matrix.cols, 512)));
}

int64_t blas_workspace_bytes(const Abilities& abilities) { return abilities.capability >= 90 ? 32 * kMiB : 8 * kMiB; }

bool small_tiles_take(const Abilities& abilities, const Matmul& op) {
  if (op.activation == Activation::none && op.k() > 1024) return false;  // the library is as quick on long sums
  if (!is_small(abilities, op) || op.transpose_a || op.batch != 1 || op.result().dtype != DType::bf16) return false;
  if (!std::ranges::all_of(std::array{op.a, op.b, op.out, op.bias, op.residual}, has_aligned_rows)) return false;
  if (op.scale != 1 || op.residual_scale != 1 || op.keeps_derivative || op.reads_result || op.also.fp8_scale)
    return false;
  return op.result() &&
         (op.activation == Activation::none || op.activation == Activation::gelu || op.activation == Activation::relu2);
}

bool hopper_takes(const Abilities& abilities, const Matmul& op) {
  return (needs_own_epilogue(op) || beats_library(abilities, op)) && hopper_can(abilities, op);
}

bool hopper_takes(const Abilities& abilities, const Heads& heads, const Tensor& qkv) {
  return abilities.hopper_kernels && size_of(qkv.dtype) == 2 && heads.size % 8 == 0 &&
         heads.size <= hopper_head_size(heads);
}

AttentionKernel attention_kernel(const Abilities& abilities, const Attention& op) {
  if (hopper_takes(abilities, op.heads, op.qkv)) return AttentionKernel::wgmma;
  const bool mma = abilities.capability >= 80 && size_of(op.qkv.dtype) == 2 && op.heads.size <= kLargestMmaHead;
  return mma ? AttentionKernel::mma : AttentionKernel::portable;
}

// That of the forward pass, whose statistics it reads.
AttentionKernel attention_kernel(const Abilities& abilities, const AttentionBackward& op) {
  return attention_kernel(abilities,
                          Attention{.heads = op.heads, .length = op.length, .qkv = op.qkv, .bounds = op.bounds});
}

bool CudaTarget::offers(const Op& fused) const {
  if (decoding_offers(abilities_, fused)) return true;
  if (const auto* op = fused.as<Matmul>()) {
    // In a batch that is being decoded, half of each cluster would have no rows.
    if (op->activates() && !op->out && op->a.dtype == DType::bf16 && op->m() <= 128) return false;
    if (op->thin && op->residual) return hopper_takes(abilities_, *op);  // two steps would round the thin product away
    if (!needs_own_epilogue(*op)) return true;
    return is_small(abilities_, *op) ? small_tiles_take(abilities_, *op) : hopper_can(abilities_, *op);
  }
  if (const auto* op = fused.as<WeightGradients>()) return hopper_takes_group(abilities_, *op);
  if (const auto* op = fused.as<Attention>()) return attention_has_byproducts(abilities_, *op);
  if (const auto* op = fused.as<AttentionBackward>()) return attention_has_byproducts(abilities_, *op);
  if (const auto* op = fused.as<MatmulDots>()) return hopper_takes_dots(abilities_, op->product);
  if (fused.as<MergeWeight>() != nullptr) return true;
  if (const auto* op = fused.as<Derive>()) return static_cast<bool>(op->in);
  if (const auto* op = fused.as<HeadGradient>()) {
    return op->shape.max_logit_penalty == 0 &&
           hopper_can(abilities_, {op->hidden, op->weight, op->scores, false, true});
  }
  if (const auto* op = fused.as<LogitGradient>()) {
    const Byproducts& also = op->loss.also;
    return op->loss.shape.max_logit_penalty == 0 && op->product.a.dtype == DType::e4m3 && also.fp8 &&
           hopper_can(abilities_, op->product);
  }
  if (const auto* op = fused.as<MatmulNorm>())
    return !op->norm.quantises && !op->norm.also.column_sums && hopper_takes_norm(abilities_, op->product, false);
  if (const auto* op = fused.as<MatmulNormBackward>()) return hopper_takes_norm(abilities_, op->product, true);
  if (const auto* op = fused.as<MatmulRotary>()) return hopper_takes_rotary(abilities_, op->product, op->rotary.heads);
  if (const auto* op = fused.as<RotaryBackward>())
    return !(op->norm.enabled && op->also.column_sums) && (!op->also.fp8_scale || op->heads.size % 16 == 0);
  if (const auto* op = fused.as<Norm>()) return !op->quantises || (op->in.cols % 8 == 0 && !op->also.any());
  return rwkv_offers(abilities_, fused) || fused.as<NormBackward>() != nullptr || fused.as<Activate>() != nullptr ||
         fused.as<ActivateBackward>() != nullptr || fused.as<CrossEntropy>() != nullptr;
}

// Which also gives FP8 its multiples of 16.
int64_t CudaTarget::row_multiple() const { return kHopperWarpRows; }

int64_t CudaTarget::scratch_bytes(const Op& op) const {
  ScratchArena arena;
  take_scratch(arena, abilities_, op);
  return arena.used();
}

// Measured on Hopper: the driver's memory grows with the ops of all graphs, and with the forks of the largest.
int64_t CudaTarget::graph_bytes(const Program& program) const {
  constexpr int64_t kBytesAnOp = 4 * kKiB;
  constexpr int64_t kBytesAFork = 192 * kKiB;
  int64_t ops = 0, most_forks = 0;
  for (const Routine& routine : program.routines) {
    ops += std::ssize(routine.ops);
    most_forks = std::max<int64_t>(most_forks, std::ranges::count_if(routine.ops, forks));
  }
  return ops * kBytesAnOp + most_forks * kBytesAFork;
}

}  // namespace lmsmith::cuda
