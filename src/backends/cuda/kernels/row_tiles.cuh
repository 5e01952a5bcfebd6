// One kernel for every op that makes a matrix element by element and may have byproducts.
//
// A thread owns eight columns and walks down them four rows at a time, so column sums stay in its registers. A block
// owns a range of columns; where that is the whole row, the op can also reduce along rows without a second read.
// An op supplies a Body:
//   static constexpr int kSums;   column sums of its own, beside that of the result
//   __device__ void operator()(const ThreadTile&, Floats (&result)[kThreadRows], Floats* sums) const;
#pragma once

#include "backends/cuda/kernels/overlap.cuh"
#include "backends/cuda/kernels/staged_rows.cuh"

namespace lmsmith::cuda {

constexpr int kThreadRows = 4;
constexpr int kTransposeRows = 32;   // gathered before a transposed FP8 copy is written, so that it fills whole sectors
constexpr int kWidestRowTile = 384;  // threads

// The elements that one call of a Body makes.
struct ThreadTile {
  int64_t row, col;
  int64_t rows, cols;  // of the matrix, or of one of its parts
  int part;            // a result can be several matrices side by side
  bool whole;          // every pack is whole and aligned; known when compiling, so that loads need no branches
  int64_t ahead;       // the rows from here to the next call's

  // Of row `row + i`; 0 outside the matrix.
  __device__ int count(int i) const {
    if (row + i >= rows || col >= cols) return 0;
    return whole ? kPack : count_from(col, cols);
  }

  template <class T>
  __device__ Pack<T> load_pack(const T* from, int elements) const {
    if (!whole) return load(from, elements);
    Pack<T> pack{};
    if (elements > 0) copy_pack(pack, *reinterpret_cast<const Pack<T>*>(from));
    return pack;
  }

  template <class T>
  __device__ void store_pack(T* to, const Pack<T>& pack, int elements) const {
    if (!whole) return store(to, pack, elements);
    if (elements > 0) copy_pack(*reinterpret_cast<Pack<T>*>(to), pack);
  }

  // One value a column, or `otherwise` if there is no such vector.
  template <class T>
  __device__ Floats load_vector(const T* vector, float otherwise) const {
    Floats values = widen(load_pack(vector + col, vector == nullptr ? 0 : count(0)));
#pragma unroll
    for (float& value : values.at) value = vector == nullptr ? otherwise : value;
    return values;
  }

  // From a matrix with `stride` columns. Few of these threads fit a multiprocessor, too few to keep memory busy, so
  // each also asks the cache for its next rows.
  template <class T>
  __device__ void load_rows(Pack<T> (&packs)[kThreadRows], const T* matrix, int64_t stride) const {
    const T* first = matrix + row * stride + col;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) packs[i] = load_pack(first + i * stride, count(i));
    if (!whole || row + ahead + kThreadRows > rows || col >= cols) return;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) asm volatile("prefetch.global.L2 [%0];" ::"l"(first + (ahead + i) * stride));
  }
  template <class T>
  __device__ void load_rows(Pack<T> (&packs)[kThreadRows], const T* matrix) const {
    load_rows(packs, matrix, cols);
  }
};

template <class T>
struct RowTileOutput {
  int64_t rows, cols;
  T* result;  // null if it is discarded
  float* partials;
  Fp8Output fp8;
};

template <class T, bool kWhole, bool kFp8, class Body>
__global__ void __launch_bounds__(kWidestRowTile, 1) row_tile_kernel(Body body, RowTileOutput<T> out) {
  extern __shared__ uint4 shared[];
  take_turn_early();
  constexpr int kRowsPerPass = kFp8 ? kTransposeRows : kThreadRows;
  ThreadTile tile{0, thread_index() * kPack, out.rows, out.cols, static_cast<int>(blockIdx.z), kWhole};
  const int64_t stride = out.cols * gridDim.z;
  const int64_t col = tile.part * out.cols + tile.col;
  const int64_t first_col = int64_t{blockIdx.x} * blockDim.x * kPack;
  const StagedRows<kTransposeRows> staged(shared,
                                          static_cast<int>(min(int64_t{blockDim.x} * kPack, out.cols - first_col)));
  Floats sums[Body::kSums + 1] = {};
  Quantiser quantise(out.fp8);
  for (int64_t first = int64_t{blockIdx.y} * kRowsPerPass; first < out.rows;
       first += int64_t{gridDim.y} * kRowsPerPass) {
#pragma unroll 1
    for (int group = 0; group < kRowsPerPass / kThreadRows; ++group) {
      tile.row = first + group * kThreadRows;
      tile.ahead = kThreadRows + (group + 1 == kRowsPerPass / kThreadRows ? int64_t{gridDim.y - 1} * kRowsPerPass : 0);
      Floats values[kThreadRows];
      body(tile, values, sums + 1);
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        if (tile.count(i) == 0) continue;
        const Pack<T> stored = cast<T>(values[i]);
        const int64_t at = (tile.row + i) * stride + col;
        if (out.result != nullptr) tile.store_pack(out.result + at, stored, tile.count(i));
        // From the rounded values, so that it makes no difference which kernel the byproducts are fused into.
        const Floats rounded = widen(stored);
#pragma unroll
        for (int j = 0; j < kPack; ++j) sums[0][j] += rounded[j];
        if constexpr (kFp8) {
          const uint2 bytes = quantise(stored);
          if (out.fp8.plain != nullptr) *reinterpret_cast<uint2*>(out.fp8.plain + at) = bytes;
          staged.put(group * kThreadRows + i, static_cast<int>(threadIdx.x) * kPack, bytes);
        }
      }
    }
    if constexpr (kFp8) {
      staged.write_transposed(out.fp8.transposed, first, tile.part * out.cols + first_col, out.rows);
      __syncthreads();
    }
  }
  if constexpr (kFp8) quantise.report_maximum();
  if (out.partials == nullptr) return;
#pragma unroll
  for (int i = 0; i <= Body::kSums; ++i) {
    store(out.partials + (int64_t{i} * gridDim.y + blockIdx.y) * stride + col, sums[i], count_from(tile.col, out.cols));
  }
}

// Launches a Body over a result, and finishes its byproducts. FP8 needs both sides to be multiples of 16.
template <class T, class Body>
class RowTiles {
 public:
  // `whole_rows` asks for blocks as wide as the result, which `spans_rows` may then deny.
  RowTiles(const Context& context, const Tensor& result, const Byproducts& also, bool whole_rows = false, int parts = 1)
      : context_(context), result_(result), also_(also), parts_(parts), packs_(ceil_div(result.cols / parts, kPack)) {
    if constexpr (sizeof(T) == 2) {
      if (result.cols / parts % kPack == 0) kernel_ = row_tile_kernel<T, true, false, Body>;
    }
    if constexpr (std::is_same_v<T, Bf16>) {
      if (also.fp8_scale) kernel_ = row_tile_kernel<T, true, true, Body>;
    }
    const int64_t threads = whole_rows && packs_ <= kWidestRowTile ? packs_ : ceil_div(packs_, ceil_div(packs_, 128));
    fit_ = also.fp8_scale
               ? fit(context, kernel_, std::min<int64_t>(threads, 320), staged_bytes(0), kTransposeRows * kPack)
               : fit(context, kernel_, threads);
  }

  bool spans_rows() const { return fit_.threads >= packs_; }

  // `own_sums` has a total for each of the Body's sums.
  void run(const Body& body, ScratchArena scratch, std::initializer_list<Total> own_sums = {}) const {
    Total totals[Body::kSums + 1] = {also_.column_sums};
    std::copy(own_sums.begin(), own_sums.end(), totals + 1);
    const bool summed = std::any_of(std::begin(totals), std::end(totals), [](const Total& t) { return bool{t}; });

    const int64_t tiles = ceil_div(packs_, fit_.threads);
    const int64_t passes = ceil_div(result_.rows, also_.fp8_scale ? kTransposeRows : kThreadRows);
    int64_t most = std::max<int64_t>(fit_.blocks / (tiles * parts_), 1);
    if (summed) most = std::min(most, partial_rows(context_.abilities, result_));

    const int64_t height = ceil_div(passes, ceil_div(passes, most));
    float* partials = summed ? take_column_sums(scratch, context_.abilities, result_, Body::kSums + 1) : nullptr;
    launch_early(
        context_, kernel_,
        {dim3(tiles, height, parts_), fit_.threads, also_.fp8_scale ? staged_bytes(fit_.threads) : 0}, body,
        RowTileOutput<T>{result_.rows, result_.cols / parts_, result_.data<T>(), partials, Fp8Output::of(also_)});
    if (summed) sum_partials(context_, partials, height, result_.cols, totals, Body::kSums + 1);
  }
  void run(const Body& body) const { run(body, ScratchArena(context_.scratch)); }

 private:
  static constexpr int staged_bytes(int threads) { return StagedRows<kTransposeRows>::bytes(threads * kPack); }

  const Context& context_;
  Tensor result_;
  Byproducts also_;
  int parts_;
  int64_t packs_;
  void (*kernel_)(Body, RowTileOutput<T>) = row_tile_kernel<T, false, false, Body>;
  Fit fit_{};
};

}  // namespace lmsmith::cuda
