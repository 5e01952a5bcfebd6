// What the plan tells a user whose shapes or precision miss the GPU's fast kernels.
#include <fmt/format.h>

#include "backends/cuda_target/rwkv.h"

namespace lmsmith::cuda {
namespace {

constexpr int64_t kTensorCoreMultiple = 8;  // of 16-bit elements: 16 bytes
constexpr int64_t kFp8Multiple = 16;

std::string why_attention_is_slow(const Abilities& abilities, const Attention& op) {
  if (attention_kernel(abilities, op) == AttentionKernel::portable) {
    const std::string start = "attention runs on the portable kernel, since the fast ones";
    if (abilities.capability < 80) return start + " need an Ampere or later GPU";
    if (op.heads.size > kLargestMmaHead) return fmt::format("{} take heads of at most {}", start, kLargestMmaHead);
    return start + " need --precision bf16 or fp16";
  }
  if (op.heads.size % kTensorCoreMultiple != 0) {
    return fmt::format("attention loads one element at a time, since a head of {} is not a multiple of {}",
                       op.heads.size, kTensorCoreMultiple);
  }
  if (abilities.capability == 90 && !abilities.hopper_kernels)
    return "attention and GEMMs miss Hopper's own kernels, since this build has no code for sm_90a";
  if (const int64_t padded = hopper_head_size(op.heads); 2 * padded >= 3 * op.heads.size)
    return fmt::format("attention pads heads of {} to {}, since its kernels take 64, 128 or 256", op.heads.size,
                       padded);
  return {};
}

// Each half of a head moves in packs.
std::string why_rope_is_slow(const Rotary& op) {
  if (size_of(op.in.dtype) != 2 || op.heads.size % (2 * kTensorCoreMultiple) == 0) return {};
  return fmt::format("RoPE loads one element at a time, since a head of {} is not a multiple of {}", op.heads.size,
                     2 * kTensorCoreMultiple);
}

std::string why_gemm_is_slow(const Abilities& abilities, const Matmul& op, Precision precision) {
  if (precision == Precision::fp32 && abilities.capability >= 70) {
    return fmt::format("GEMMs are off the tensor cores, which need --precision {}",
                       abilities.capability >= 80 ? "tf32, bf16 or fp16" : "fp16");
  }
  if (size_of(op.a.dtype) != 2) return {};
  // A few rows that train beside frozen weights take no time worth a word.
  if (op.full_precision && std::min({op.m(), op.n(), op.k()}) < kTensorCoreMultiple) return {};
  for (const int64_t side : {op.a.cols, op.b.cols, op.n()}) {
    if (side % kTensorCoreMultiple == 0) continue;
    return fmt::format("GEMMs with a side of {} get slow kernels, since it is not a multiple of {}", side,
                       kTensorCoreMultiple);
  }
  if (precision != Precision::fp8 || op.full_precision) return {};
  for (const int64_t side : {op.m(), op.n(), op.k()}) {
    if (side % kFp8Multiple == 0) continue;
    return fmt::format("GEMMs with a side of {} stay in bf16, since FP8 needs multiples of {}", side, kFp8Multiple);
  }
  return {};
}

std::string why_rwkv_is_slow(const Abilities& abilities, const char* what, Precision precision) {
  if (storage_type(precision) == DType::bf16) return {};
  return fmt::format("{} is off the tensor cores, which it uses only {}", what,
                     abilities.capability >= 80 ? "with --precision bf16" : "on an Ampere or later GPU");
}

}  // namespace

std::string CudaTarget::why_slow(const Op& any, Precision precision) const {
  if (const auto* op = any.as<Attention>()) return why_attention_is_slow(abilities_, *op);
  if (const auto* op = any.as<Rotary>()) return why_rope_is_slow(*op);
  if (const auto* op = any.as<Matmul>()) return why_gemm_is_slow(abilities_, *op, precision);
  if (any.as<Wkv7>() != nullptr) return why_rwkv_is_slow(abilities_, "RWKV's recurrence", precision);
  if (any.as<SparseAttention>() != nullptr) return why_rwkv_is_slow(abilities_, "sparse attention", precision);
  return {};
}

}  // namespace lmsmith::cuda
