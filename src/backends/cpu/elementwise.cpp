// The ops that treat every element alike, and column sums.
#include "backends/cpu/activation.h"
#include "backends/cpu/fp8.h"
#include "backends/cpu/kernels.h"
#include "core/random.h"
#include "ir/step_state.h"
#include "ops/columns.h"

namespace lmsmith::cpu {
namespace {

void activate(const Activate& op, Context& context) {
  context.split(op.out.rows, op.in.cols, [&](Part part) {
    for (int64_t i = part.begin; i < part.end; ++i)
      apply_activation(op.kind, Matrix(op.in)[i], Matrix(op.out)[i], op.out.cols);
  });
}

void activate_backward(const ActivateBackward& op, Context& context) {
  context.split(op.d_out.rows, op.in.cols, [&](Part part) {
    for (int64_t i = part.begin; i < part.end; ++i) {
      apply_slope(op.kind, Matrix(op.in)[i], Matrix(op.d_out)[i], Matrix(op.d_in)[i], op.d_out.cols);
    }
  });
}

void add(const Add& op, Context& context) {
  context.split(op.out.size(), [&](Part part) {
    const Array a = Array(op.a) + part.begin;
    const Array b = Array(op.b) + part.begin;
    const Array out = Array(op.out) + part.begin;
    for_lanes(part.size(), [&](Lanes at) LMSMITH_INLINE { out.set(at, a[at] + b[at]); });
  });
}

void multiply_by_factor(const Scale& op, Context& context) {
  context.split(op.in.rows, op.in.cols, [&](Part part) {
    copy_rows(Matrix(op.in).from(part.begin, 0), Matrix(op.out).from(part.begin, 0), part.size(), op.in.cols,
              op.factor);
  });
}

// Calls body(a part's columns in the whole, the part, rows, columns) for each thread's rows.
template <class ColumnsOp, class Body>
void for_column_parts(const ColumnsOp& op, Context& context, const Body& body) {
  context.split(op.whole.rows, op.whole.cols, [&](Part rows) {
    for (int64_t column = 0; const Tensor& part : op.parts) {
      body(Matrix(op.whole).from(rows.begin, column), Matrix(part).from(rows.begin, 0), rows.size(), part.cols);
      column += part.cols;
    }
  });
}

void split_columns(const SplitColumns& op, Context& context) {
  for_column_parts(op, context, [](Matrix whole, Matrix part, int64_t m, int64_t n) { copy_rows(whole, part, m, n); });
}

void concat_columns(const ConcatColumns& op, Context& context) {
  for_column_parts(op, context, [](Matrix whole, Matrix part, int64_t m, int64_t n) { copy_rows(part, whole, m, n); });
}

void convert(const Convert& op, Context& context) {
  context.split(op.in.size(), [&](Part part) {
    const Array in = Array(op.in) + part.begin;
    const Array out = Array(op.out.tensor) + part.begin;
    if (op.out.accumulate) return add_scaled(out, 1, in, part.size());
    for_lanes(part.size(), [&](Lanes at) LMSMITH_INLINE { out.set(at, in[at]); });
  });
}

void zero(const Zero& op, Context& context) {
  context.split(op.out.bytes(), [&](Part part) { std::memset(op.out.address + part.begin, 0, part.size()); });
}

void dropout(const Dropout& op, Context& context) {
  constexpr int64_t kRun = 256;  // elements whose draws are made together
  const StepInput& step = *op.step.data<StepInput>();
  const int64_t cols = op.in.cols;
  context.split(op.in.rows, cols, [&](Part part) {
    for (int64_t row = part.begin; row < part.end; ++row) {
      const int32_t number = op.numbers.data<int32_t>()[row];
      for (int64_t col = 0; col < cols; col += kRun) {
        const int64_t first = op.positions.data<int32_t>()[row] * cols + col;
        const int64_t count = std::min(kRun, cols - col);
        float draws[kRun + 4] = {};  // from the start of the four that hold the first
        for (int64_t i = 0; i < first % 4 + count; i += 4) {
          const RandomBits bits = philox(op.seed, (first + i) / 4, number, step.step, op.site);
          for (int64_t word = 0; word < 4; ++word) draws[i + word] = uniform(bits.word[word]);
        }
        const Array own = Array(draws) + first % 4;
        const Array in = Matrix(op.in)[row] + col;
        const Array out = Matrix(op.out)[row] + col;
        for_lanes(count, [&](Lanes at) LMSMITH_INLINE {
          out.set(at, hn::IfThenZeroElse(own[at] < splat(op.rate), 1 / (1 - op.rate) * in[at]));
        });
      }
    }
  });
}

void derive(const Derive& op, Context& context) {
  if (op.also.fp8_scale) quantise(op.in, op.also, context);
  if (!op.also.column_sums) return;
  const int64_t parts = context.split(op.in.rows, op.in.cols, [&](Part part) {
    float* sums = context.of_part(part.index);
    std::fill_n(sums, op.in.cols, 0.0F);
    for (int64_t i = part.begin; i < part.end; ++i) add_scaled(sums, 1, Matrix(op.in)[i], op.in.cols);
  });
  context.gather(parts, 0, op.also.column_sums);
}

Scratch derive_scratch(const Derive& op) { return {.per_part = op.in.cols}; }

}  // namespace

void add_elementwise_kernels(Kernels& kernels) {
  kernels.add(activate);
  kernels.add(activate_backward);
  kernels.add(add);
  kernels.add(multiply_by_factor);
  kernels.add(split_columns);
  kernels.add(concat_columns);
  kernels.add(convert);
  kernels.add(zero);
  kernels.add(dropout);
  kernels.add(derive, derive_scratch);
}

}  // namespace lmsmith::cpu
