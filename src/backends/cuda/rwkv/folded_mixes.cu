// The kernels around the one product that stands for a time-mix layer's thin ones: see passes/fold_mixes.h.
// Floor   65,536 rows with ranks of 288 in all, in bf16 at 3 TB/s: 38 us to join, and 50 us on the way back.
#include "backends/cuda/kernels/activation.cuh"
#include "backends/cuda/rwkv/join_gradient.cuh"

namespace lmsmith::cuda {
namespace {

// One of the thin products, which has the ranks from `first` up to `end`.
template <class T>
struct Thin {
  int first, end, mix;
  const T* weight;
  float* d_weight;
  bool accumulates;
};

template <class T>
struct Fold {
  const T* mixes;
  Thin<T> thin[kMostFolded] = {};
  int kept_as[kMostMixes];
  int count, cols, ranks = 0;

  explicit Fold(const FoldMixes& op)
      : mixes(op.mixes.data<T>()), count(static_cast<int>(op.mixes.rows)), cols(static_cast<int>(op.mixes.cols)) {
    for (int i = 0; i < kMostFolded; ++i) {
      const int first = std::exchange(ranks, ranks + static_cast<int>(op.weights[i].rows));
      thin[i] = {first, ranks, op.mix_of[i], op.weights[i].data<T>()};
    }
    std::copy(op.kept_as.begin(), op.kept_as.end(), kept_as);
  }

  int64_t threads() const { return int64_t{count} * cols / kPack * kWarp; }
};

// In both directions, a warp takes eight columns of one mix, and its lanes share the rows of that mix's weights.
template <class T>
struct Strip {
  __device__ explicit Strip(const Fold<T>& fold)
      : mix(static_cast<int>(thread_index() / kWarp * kPack / fold.cols)),
        col(static_cast<int>(thread_index() / kWarp * kPack % fold.cols)) {
#pragma unroll
    for (int m = 0; m < kMostMixes; ++m) kept_as = m == mix ? fold.kept_as[m] : kept_as;
  }

  // Calls body(product, offset in its weight, offset in the folded weights).
  template <class Body>
  __device__ void for_each_row(const Fold<T>& fold, Body body) const {
#pragma unroll
    for (const Thin<T>& thin : fold.thin) {
      for (int rank = thin.first + lane(); thin.mix == mix && rank < thin.end; rank += kWarp)
        body(thin, (rank - thin.first) * fold.cols + col, rank * fold.cols + col);
    }
  }

  int mix, col, kept_as = -1;
};

template <class T>
__global__ void fold_kernel(Fold<T> fold, T* folded, T* kept, int last_kept) {
  const Strip<T> strip(fold);
  if (strip.mix >= fold.count) return;
  const Pack<T> shares = read_pack(fold.mixes + strip.mix * fold.cols + strip.col);
  if (lane() == 0 && strip.kept_as >= 0) write_pack(kept + strip.kept_as * fold.cols + strip.col, shares);
  if (lane() == 0 && strip.mix == 0) write_pack(kept + last_kept * fold.cols + strip.col, cast<T>(Floats{}));
  strip.for_each_row(fold, [&](const Thin<T>& thin, int from, int to) {
    Floats now = widen(read_pack(thin.weight + from));
    const Floats before = times(now, widen(shares));
#pragma unroll
    for (int j = 0; j < kPack; ++j) now[j] -= before[j];
    write_pack(folded + to, cast<T>(now));
    write_pack(folded + fold.ranks * fold.cols + to, cast<T>(before));
  });
}

__device__ void write_total(float* to, Floats values, bool accumulates) {
  const Floats earlier = accumulates ? read_pack(to) : Floats{};
#pragma unroll
  for (int j = 0; j < kPack; ++j) values[j] += earlier[j];
  write_pack(to, values);
}

template <class T>
__global__ void fold_backward_kernel(Fold<T> fold, const float* d_folded, const float* d_kept, float* d_mixes,
                                     bool accumulates) {
  const Strip<T> strip(fold);
  if (strip.mix >= fold.count) return;
  const int place = strip.mix * fold.cols + strip.col;
  const Floats shares = widen(read_pack(fold.mixes + place));
  Floats sums =
      lane() == 0 && strip.kept_as >= 0 ? read_pack(d_kept + strip.kept_as * fold.cols + strip.col) : Floats{};
  strip.for_each_row(fold, [&](const Thin<T>& thin, int own, int at) {
    const Floats weights = widen(read_pack(thin.weight + own));
    const Floats before = read_pack(d_folded + fold.ranks * fold.cols + at);
    Floats d = read_pack(d_folded + at);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      sums[j] += weights[j] * (before[j] - d[j]);
      d[j] += shares[j] * (before[j] - d[j]);
    }
    write_total(thin.d_weight + own, d, thin.accumulates);
  });
#pragma unroll
  for (float& sum : sums.at) sum = warp_reduce(sum);
  if (lane() == 0) write_total(d_mixes + place, sums, accumulates);
}

// A thread's pack of one of the joined results.
template <class T>
struct Piece {
  T* out;
  const T* d_out;
  int first, cols;
  Activation activation;
};

template <class T>
struct Join {
  const int32_t* positions;
  Piece<T> pieces[kMostFolded];
  int64_t rows;
  int ranks = 0;

  template <class JoinOp>
  Join(const JoinOp& op, const Folded& d_out) : positions(op.positions.template data<int32_t>()), rows(op.out[0].rows) {
    for (int i = 0; i < kMostFolded; ++i) {
      const auto cols = static_cast<int>(op.out[i].cols);
      pieces[i] = {op.out[i].template data<T>(), d_out[i].data<T>(), ranks, cols, op.activations[i]};
      ranks += cols;
    }
  }

  int64_t threads() const { return rows * ranks / kPack; }
  __device__ int64_t row() const { return thread_index() / (ranks / kPack); }
  __device__ int rank() const { return static_cast<int>(thread_index() - row() * (ranks / kPack)) * kPack; }
  __device__ bool starts() const { return row() == 0 || positions[row()] == 0; }
  __device__ int64_t offset_in(const Piece<T>& piece) const { return row() * piece.cols + (rank() - piece.first); }
  __device__ Piece<T> piece() const {
    Piece<T> found = pieces[0];
#pragma unroll
    for (int i = 1; i < kMostFolded; ++i) {
      if (rank() >= pieces[i].first) found = pieces[i];
    }
    return found;
  }
};

template <class T>
__global__ void join_shifted_kernel(Join<T> join, const T* in) {
  if (join.row() >= join.rows) return;
  const T* own = in + join.row() * 2 * join.ranks + join.rank();
  Floats sum = widen(read_pack(own));
  const Floats before = widen(read_pack(join.row() == 0 ? own : own - join.ranks));
  const bool starts = join.starts();
#pragma unroll
  for (int j = 0; j < kPack; ++j) sum[j] += starts ? 0 : before[j];
  const Piece<T> piece = join.piece();
  if (piece.activation == Activation::tanh) sum = activated<T, Activation::tanh>(sum);
  if (piece.activation == Activation::sigmoid) sum = activated<T, Activation::sigmoid>(sum);
  write_pack(piece.out + join.offset_in(piece), cast<T>(sum));
}

template <class T>
__global__ void join_shifted_backward_kernel(Join<T> join, JoinGradient<T> d_in) {
  if (join.row() >= join.rows) return;
  const Piece<T> piece = join.piece();
  d_in.write(join.row(), join.rank(), join.starts(), piece.activation, read_pack(piece.out + join.offset_in(piece)),
             read_pack(piece.d_out + join.offset_in(piece)));
}

void fold(const FoldMixes& op, Context& context) {
  with_type(op.mixes.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Fold<T> fold(op);
    launch_each(context, fold_kernel<T>, fold.threads(), fold, op.folded.data<T>(), op.kept.data<T>(),
                static_cast<int>(op.kept.rows - 1));
  });
}

void fold_backward(const FoldMixesBackward& op, Context& context) {
  with_type(op.fold.mixes.dtype, [&](auto zero) {
    using T = decltype(zero);
    Fold<T> fold(op.fold);
    for (int i = 0; i < kMostFolded; ++i) {
      fold.thin[i].d_weight = op.d_weights[i].tensor.data<float>();
      fold.thin[i].accumulates = op.d_weights[i].accumulate;
    }
    launch_each(context, fold_backward_kernel<T>, fold.threads(), fold, op.d_folded.data<float>(),
                op.d_kept.data<float>(), op.d_mixes.tensor.data<float>(), op.d_mixes.accumulate);
  });
}

void join_shifted(const JoinShifted& op, Context& context) {
  with_type(op.in.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Join<T> join(op, {});
    launch_each(context, join_shifted_kernel<T>, join.threads(), join, op.in.data<T>());
  });
}

void join_shifted_backward(const JoinShiftedBackward& op, Context& context) {
  with_type(op.d_in.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Join<T> join(op, op.d_out);
    launch_each(context, join_shifted_backward_kernel<T>, join.threads(), join, JoinGradient<T>(op));
  });
}

}  // namespace

void add_folded_mixes_kernels(Kernels& kernels) {
  kernels.add(fold);
  kernels.add(fold_backward);
  kernels.add(join_shifted);
  kernels.add(join_shifted_backward);
}

}  // namespace lmsmith::cuda
