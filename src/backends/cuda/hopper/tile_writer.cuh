// Writing a GEMM's results straight from its accumulators: `stmatrix` lays a subtile out in shared memory, in bf16 or
// in both FP8 layouts, and TMA stores it while the next is made. An epilogue's time goes by its instructions, and this
// way takes under two an element.
#pragma once

#include "backends/cuda/hopper/subtile.cuh"

namespace lmsmith::cuda::hopper {

constexpr int kTileRows = 128;
constexpr int kStagingBufferBytes = kTileRows * kSwizzleBytes;
constexpr int kStagingBytes = 2 * kStagingBufferBytes;  // a consumer's

// Where a lane's accumulators lie in its warp's rows: it has two neighbours in each group of eight columns and each
// quarter of the rows. `stmatrix` moves pairs of bytes, so for FP8 a lane needs four columns and two rows in a run. The
// rows of A and B are then dealt out as they are loaded, which costs nothing.
template <bool kDealt>
struct Fragments {
  __device__ static int row(int quarter, int i = lane() / 4) {
    return kDealt ? quarter / 2 * 16 + 2 * i + quarter % 2 : 8 * quarter + i;
  }
  __device__ static int col(int group, int i = lane() % 4) {
    return kDealt ? group / 2 * 16 + 4 * i + group % 2 * 2 : 8 * group + 2 * i;
  }
};

// A lane's part of 32 rows and 16 columns.
struct Chunk {
  float at[2][4][2];

  template <class Body>
  __device__ void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < 16; ++i) body(at[i / 8][i / 2 % 4][i % 2], i / 8, i / 2 % 4, i % 2);
  }
};

struct TileDestination {
  CUtensorMap plain, transposed;
  bool has_plain, has_transposed;
  Fp8Scale* scale;

  // Either `matrix`, or the FP8 copies in its byproducts.
  static TileDestination of(const Tensor& matrix, const Byproducts& also = {}, int box_cols = kSubtileCols) {
    const Tensor& rows = matrix ? matrix : also.fp8;
    const Tensor& columns = also.fp8_transposed;
    return {rows ? tensor_map(rows, kTileRows, box_cols * static_cast<int>(size_of(rows.dtype))) : CUtensorMap{},
            columns ? tensor_map(columns, box_cols) : CUtensorMap{}, static_cast<bool>(rows),
            static_cast<bool>(columns), also.fp8_scale.data<Fp8Scale>()};
  }
};

// A whole consumer calls each function. Its two buffers take turns; one holds four chunks, in boxes of `kBoxCols`.
// As u8, values are stored in e4m3, with no transposed copy and no maximum.
template <DType kType, int kBoxCols = kSubtileCols>
class TileWriter {
 public:
  static constexpr bool kFp8 = kType != DType::bf16;

  __device__ TileWriter(const TileDestination& to, uint32_t staging) : to_(to), staging_(staging) {}

  // What values must have been multiplied by.
  __device__ float factor() const { return kFp8 ? 1 / to_.scale->unit : 1; }
  __device__ uint32_t buffer(int turn) const { return staging_ + turn % 2 * kStagingBufferBytes; }

  // Before each tile, whose first turn is 0.
  __device__ void claim() const {
    if (leads()) await_store_reads();
    sync_warpgroup(kFirstBarrier);
  }

  // Of this lane's row for `stmatrix`: the 16 bytes at `index` in the first box.
  __device__ uint32_t row_address(int turn, int index) const {
    const int row = first_row() + Fragments<kFp8>::row(lane() / 8, lane() % 8);
    return buffer(turn) + row * kRowBytes + (index ^ row * kRowBytes / kSwizzleBytes % (kRowBytes / 16)) * 16;
  }

  // In bf16: what is in the place that `put` will take.
  __device__ Chunk get(int turn, int index) const {
    uint32_t pairs[2][4];
    load_matrices(pairs[0], row_address(turn, 2 * index));
    load_matrices(pairs[1], row_address(turn, 2 * index + 1));
    Chunk chunk;
    chunk.for_each([&](float& value, int group, int quarter, int e) {
      const float2 pair = widen_pair(pairs[group][quarter]);
      value = e == 0 ? pair.x : pair.y;
    });
    return chunk;
  }

  __device__ void put(int turn, int index, const Chunk& chunk) {
    const int box = index / kBoxChunks * kBoxBytes;
    const auto& [left, right] = chunk.at;
    uint32_t words[4];
    if constexpr (!kFp8) {
#pragma unroll
      for (int group = 0; group < 2; ++group) {
#pragma unroll
        for (int q = 0; q < 4; ++q) words[q] = round_pair(chunk.at[group][q][0], chunk.at[group][q][1]);
        store_matrices(row_address(turn, index % kBoxChunks * 2 + group) + box, words);
      }
    } else if constexpr (kType == DType::u8) {
#pragma unroll
      for (int q = 0; q < 4; ++q) words[q] = fp8_word<DType::e4m3>(left[q][0], left[q][1], right[q][0], right[q][1]);
      store_matrices(row_address(turn, index % kBoxChunks) + box, words);
    } else {
#pragma unroll
      for (int q = 0; q < 4; ++q) words[q] = fp8_word<kType>(left[q][0], left[q][1], right[q][0], right[q][1]);
      put_fp8(turn, index, words);
      float tops[4];
#pragma unroll
      for (int q = 0; q < 4; ++q)
        tops[q] = fmaxf(fmaxf(fabsf(left[q][0]), fabsf(left[q][1])), fmaxf(fabsf(right[q][0]), fabsf(right[q][1])));
      maximum_ = fmaxf(maximum_, fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])));
    }
  }

  // A chunk that is quantised already: a word of each quarter of the rows.
  __device__ void put_fp8(int turn, int index, const uint32_t (&words)[4]) const {
    const int box = index / kBoxChunks * kBoxBytes;
    store_matrices(row_address(turn, index % kBoxChunks) + box, words);
    const int col = Fragments<true>::col(lane() / 8 % 2, lane() % 8 / 2) + lane() % 2;
    store_transposed_matrices(subtile_address(buffer(turn) + box + kBoxBytes / 2, col, first_row() / 16 + lane() / 16) +
                                  index % kBoxChunks * 16 * kSwizzleBytes,
                              {__byte_perm(words[0], words[1], 0x5140), __byte_perm(words[0], words[1], 0x7362),
                               __byte_perm(words[2], words[3], 0x5140), __byte_perm(words[2], words[3], 0x7362)});
  }

  // Stores a turn's first box at `col`, and its second at `second_col` unless that is negative. The other buffer is
  // then free.
  __device__ void store(int turn, int warp_row, int col, int second_col = -1) const {
    publish_stores();
    claim();
    if (!leads()) return;
    store_box(buffer(turn), warp_row, col);
    if (second_col >= 0) store_box(buffer(turn) + kBoxBytes, warp_row, second_col);
  }

  __device__ void end() const {
    if (leads()) await_stores();
    if constexpr (kFp8 && kType != DType::u8) report_maximum(to_.scale, maximum_ * to_.scale->unit);
  }

 private:
  static constexpr int kFirstBarrier = 2;  // the consumers are warpgroups 1 and 2, and take turns at barriers 1 and 2
  static constexpr int kBoxChunks = kBoxCols / 16;
  static constexpr int kBoxBytes = 2 * kTileRows * kBoxCols;
  static constexpr int kRowBytes = kFp8 ? kBoxCols : 2 * kBoxCols;

  __device__ static int first_row() { return warp() % kWarpsAGroup * kSubtileRows; }
  __device__ bool leads() const { return first_warp_ && elected(); }

  __device__ void store_box(uint32_t box, int row, int col) const {
    if (!kFp8 || to_.has_plain) tma_store(to_.plain, col, row, box);
    if (kFp8 && to_.has_transposed) tma_store(to_.transposed, row, col, box + kBoxBytes / 2);
  }

  const TileDestination& to_;
  uint32_t staging_;
  bool first_warp_ = uniform_warp() % kWarpsAGroup == 0;
  float maximum_ = 0;
};

}  // namespace lmsmith::cuda::hopper
