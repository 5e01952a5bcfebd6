// Each kernel's scratch, declared once: the kernel cuts these arrays from its op's memory, and the planner from none.
#pragma once

#include "backends/cuda_target/target.h"
#include "ops/embed.h"

namespace lmsmith::cuda {

// Hands out consecutive, aligned arrays, and fails if too little was planned.
class ScratchArena {
 public:
  ScratchArena() = default;  // only counts
  explicit ScratchArena(const Tensor& memory) : memory_(memory), counts_(false) {}

  Tensor take_bytes(int64_t bytes);
  template <class T>
  T* take(int64_t count) {
    return take_bytes(count * static_cast<int64_t>(sizeof(T))).template data<T>();
  }
  int64_t used() const { return used_; }

 private:
  Tensor memory_;
  bool counts_ = true;
  int64_t used_ = 0;
};

// Partial sums: of a matrix's columns by blocks or by Hopper's warps, and of anything by whole blocks.
inline float* take_column_sums(ScratchArena& arena, const Abilities& abilities, const Tensor& matrix, int64_t sums) {
  return arena.take<float>(sums * partial_rows(abilities, matrix) * matrix.cols);
}
inline float* take_warp_sums(ScratchArena& arena, const Tensor& matrix, const Byproducts& also) {
  return arena.take<float>(also.column_sums ? ceil_div(matrix.rows, kHopperWarpRows) * matrix.cols : 0);
}
inline Tensor take_block_sums(ScratchArena& arena) { return arena.take_bytes(kMostReductionBlocks * sizeof(int64_t)); }

// Up to four floats for each row.
inline Tensor take_row_statistics(ScratchArena& arena, const Tensor& matrix) {
  return arena.take_bytes(16 * matrix.rows);
}

// Each query's d_out . out, for every attention kernel but the wgmma one.
inline float* take_expectations(ScratchArena& arena, const AttentionBackward& op) {
  return arena.take<float>(op.qkv.rows * op.heads.queries);
}

struct SoftmaxScratch {
  ScratchArena& arena;
  const Tensor& logits;
  float* partials = arena.take<float>(ceil_div(logits.cols, kHopperTileCols) * logits.rows);
  Tensor sums = arena.take_bytes(logits.rows * size_of(DType::f32));
  float* shifts = arena.take<float>(logits.rows);
  float* target_scores = arena.take<float>(logits.rows);
  float* of_rows = arena.take<float>(logits.rows);
};

struct LogitScratch {
  ScratchArena& arena;
  const Tensor& logits;
  SoftmaxScratch softmax{arena, logits};
  float* factors = arena.take<float>(logits.rows);
};

struct HeadScratch {
  ScratchArena& arena;
  const Abilities& abilities;
  const HeadGradient& op;
  Tensor workspace = arena.take_bytes(blas_workspace_bytes(abilities));
  std::byte* scaled_hidden = arena.take<std::byte>(op.hidden.bytes());
  SoftmaxScratch softmax{arena, op.scores};
};

struct EmbedScratch {
  ScratchArena& arena;
  const Tensor& d_out;
  int32_t* indices = arena.take<int32_t>(d_out.rows);
  int32_t* tokens = arena.take<int32_t>(d_out.rows);
  int32_t* rows = arena.take<int32_t>(d_out.rows);
  float* carries = arena.take<float>(ceil_div(d_out.rows, kEmbedChunk) * d_out.cols);
  Tensor for_sorting = arena.take_bytes(20 * d_out.rows + kMiB);
};

// The wgmma attention notes the two bounds of each row's sequence.
inline Tensor take_spans(ScratchArena& arena, const Tensor& out, const Tensor& bounds) {
  return arena.take_bytes(bounds ? 2 * out.rows * size_of(DType::i32) : 0);
}

struct AttentionScratch {
  ScratchArena& arena;
  const Tensor &out, &bounds;
  Tensor spans = take_spans(arena, out, bounds);
  int* drawn = arena.take<int>(1);
};

// The backward pass keeps one set of statistics for each query, in 16 bytes, or with a mask one for each tile of keys.
struct AttentionBackwardScratch {
  ScratchArena& arena;
  const Heads& heads;
  const Tensor &out, &bounds;
  int64_t masked_length;  // 0 without a mask
  int64_t tiles = heads.queries * ceil_div(out.rows, kHopperAttentionTile);
  int64_t sets = masked_length == 0 ? 1 : round_up(masked_length / kHopperAttentionTile, 2);
  Tensor spans = take_spans(arena, out, bounds);
  Tensor statistics = arena.take_bytes(4 * sets * tiles * kHopperAttentionTile * size_of(DType::f32));
  float* d_queries = arena.take<float>(tiles * kHopperAttentionTile * hopper_head_size(heads));
  int* counters = arena.take<int>(1 + 2 * tiles);
};

}  // namespace lmsmith::cuda
