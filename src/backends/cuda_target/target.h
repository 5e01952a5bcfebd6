// Which kernel the CUDA back end picks for an op, and the scratch that it needs. None of this needs CUDA, so a run can
// be planned where there is no GPU.
#pragma once

#include <array>

#include "core/portable.h"
#include "ops/attention.h"
#include "ops/loss.h"
#include "ops/matmul.h"
#include "runtime/backend.h"

namespace lmsmith::cuda {

// The defaults describe the GPU that is assumed when there is none.
struct Abilities {
  int capability = 90;
  int multiprocessors = 132;
  bool hopper_kernels = true;  // whether the GPU and the build both have wgmma
};

class CudaTarget final : public Target {
 public:
  explicit CudaTarget(const Abilities& abilities) : abilities_(abilities) {}

  bool offers(const Op& fused) const override;
  int64_t row_multiple() const override;
  int64_t scratch_bytes(const Op& op) const override;
  int64_t graph_bytes(const Program& program) const override;
  std::string why_slow(const Op& any, Precision precision) const override;

 private:
  Abilities abilities_;
};

constexpr int64_t kEmbedChunk = 16;  // sorted rows that one thread adds up
constexpr int64_t kStreams = 8;      // streams for ops that run side by side
constexpr unsigned kMostReductionBlocks = 2048;
constexpr int64_t kLongestFastFp8Sum = 8192;
constexpr int64_t kHopperTileCols = 192;
constexpr int64_t kHopperWarpRows = 32;
constexpr int64_t kHopperAttentionTile = 64;
constexpr int64_t kHopperMostMaskedTiles = 32;
constexpr int kLargestMmaHead = 256;

// Whether whole tiles and one or two of 128 columns make up a row exactly.
constexpr bool takes_short_tiles(int64_t cols) { return cols % 64 == 0 && cols % kHopperTileCols != 0 && cols >= 128; }

// The most rows of partial sums that a kernel may leave on its way to a matrix's column sums.
int64_t partial_rows(const Abilities& abilities, const Tensor& matrix);
int64_t blas_workspace_bytes(const Abilities& abilities);

// Whether a product goes to our own wgmma kernel rather than to cuBLASLt.
bool hopper_takes(const Abilities& abilities, const Matmul& op);

// The two products of the head that go to cuBLASLt.
inline std::vector<Matmul> gradient_products(const HeadGradient& op, const Tensor& hidden) {
  const Matmul to_hidden{op.scores, op.weight, op.d_hidden};
  if (!op.d_weight) return {to_hidden};
  return {weight_gradient(op.scores, hidden, op.d_weight), to_hidden};
}

// What the wgmma kernels pad a head to.
constexpr int64_t hopper_head_size(const Heads& heads) { return heads.size <= 64 ? 64 : heads.size <= 128 ? 128 : 256; }

// Attention goes to the first of these that takes it.
enum class AttentionKernel : uint8_t { wgmma, mma, portable };
AttentionKernel attention_kernel(const Abilities& abilities, const Attention& op);
AttentionKernel attention_kernel(const Abilities& abilities, const AttentionBackward& op);
bool hopper_takes(const Abilities& abilities, const Heads& heads, const Tensor& qkv);

}  // namespace lmsmith::cuda
