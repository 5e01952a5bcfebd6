// Writing results. A warp's 32 x 64 subtile passes through shared memory, so that each lane holds eight rows of eight
// columns: its stores are then 16 bytes wide, and column sums and both FP8 layouts cost little more.
#pragma once

#include "backends/cuda/hopper/ptx.cuh"
#include "backends/cuda/kernels/fp8.cuh"

namespace lmsmith::cuda::hopper {

constexpr int kSubtileRows = kHopperWarpRows;
constexpr int kSubtileCols = 64;
constexpr int kSubtileBytes = kSubtileRows * kSwizzleBytes;

using LaneRows = Pack<Bf16>[8];

// Where the eight columns from 8 * `group` of a row lie, swizzled so that neither rows nor columns share banks.
__device__ inline uint32_t subtile_address(uint32_t subtile, int row, int group) {
  return subtile + row * kSwizzleBytes + (group ^ row % 8) * 16;
}
__device__ inline uint32_t lane_address(uint32_t subtile, int i) {
  return subtile + (lane() / 8 * 8 + i) * kSwizzleBytes + (lane() % 8 ^ i) * 16;
}
__device__ inline void read_subtile(LaneRows& rows, uint32_t subtile) {
#pragma unroll
  for (int i = 0; i < 8; ++i) rows[i] = load_shared(lane_address(subtile, i));
}

// A bf16 matrix of which a subtile is part, with its byproducts. Any pointer may be null.
struct Destination {
  int rows, cols;
  Bf16* values;
  float* partials;  // a row of column sums for every 32 rows
  Fp8Output fp8;

  static Destination of(const Tensor& matrix, const Byproducts& also, ScratchArena& scratch) {
    return {static_cast<int>(matrix.rows), static_cast<int>(matrix.cols), matrix.data<Bf16>(),
            take_warp_sums(scratch, matrix, also), Fp8Output::of(also)};
  }

  // After the kernels that write it.
  void finish(const Context& context, const Byproducts& also) const {
    if (partials != nullptr) sum_partials(context, partials, ceil_div(rows, kSubtileRows), cols, &also.column_sums, 1);
  }
};

// This lane's share of the subtile whose corner is given.
class LaneShare {
 public:
  __device__ LaneShare(const Destination& to, int first_row, int first_col)
      : to_(to), row_(first_row + lane() / 8 * 8), col_(first_col + lane() % 8 * kPack) {}

  __device__ bool has(int i) const { return col_ < to_.cols && row_ + i < to_.rows; }
  __device__ int64_t element(int i) const { return int64_t{row_} * to_.cols + col_ + int64_t{i} * to_.cols; }

  // To any matrix of the destination's shape.
  __device__ void store(Bf16* matrix, int i, const Pack<Bf16>& row) const {
    if (has(i)) copy_pack(*reinterpret_cast<Pack<Bf16>*>(matrix + element(i)), row);
  }
  __device__ void store(Bf16* matrix, const LaneRows& rows) const {
    if (matrix == nullptr) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) store(matrix, i, rows[i]);
  }

  // Rows past the end must be zeros.
  __device__ void sum_columns(const LaneRows& rows) const {
    if (to_.partials == nullptr) return;
    Floats sums = widen(rows[0]);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
#pragma unroll
      for (int i = 1; i < 8; ++i) sums[j] += widen(rows[i])[j];
      sums[j] = warp_reduce(sums[j], kWarp, 8);
    }
    if (lane() < 8 && has(0))
      copy_pack(*reinterpret_cast<Floats*>(to_.partials + int64_t{row_ / kSubtileRows} * to_.cols + col_), sums);
  }

  template <DType kType>
  __device__ void quantise(const LaneRows& rows, Quantiser& quantiser) const {
    if (to_.fp8.scale == nullptr || !has(0)) return;
    uint2 bytes[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      bytes[i] = quantiser.as<kType>(rows[i]);
      if (to_.fp8.plain != nullptr) *reinterpret_cast<uint2*>(to_.fp8.plain + element(i)) = bytes[i];
    }
    if (to_.fp8.transposed == nullptr) return;
    // Four lanes fill a sector of each transposed row.
    uint8_t* to = to_.fp8.transposed + int64_t{col_} * to_.rows + row_;
    const auto write_columns = [&](uint4 upper, uint4 lower) {
      *reinterpret_cast<uint2*>(to) = {upper.x, lower.x};
      *reinterpret_cast<uint2*>(to += to_.rows) = {upper.y, lower.y};
      *reinterpret_cast<uint2*>(to += to_.rows) = {upper.z, lower.z};
      *reinterpret_cast<uint2*>(to += to_.rows) = {upper.w, lower.w};
      to += to_.rows;
    };
    write_columns(transpose_bytes(bytes[0].x, bytes[1].x, bytes[2].x, bytes[3].x),
                  transpose_bytes(bytes[4].x, bytes[5].x, bytes[6].x, bytes[7].x));
    write_columns(transpose_bytes(bytes[0].y, bytes[1].y, bytes[2].y, bytes[3].y),
                  transpose_bytes(bytes[4].y, bytes[5].y, bytes[6].y, bytes[7].y));
  }

 private:
  const Destination& to_;
  int row_, col_;
};

}  // namespace lmsmith::cuda::hopper
