// The adapters' ops on the host.
#include <numeric>

#include "ops/adapter.h"
#include "ops/nf4.h"

namespace lmsmith {
namespace {

std::vector<float> floats_of(const Tensor& tensor) {
  std::vector<float> values(tensor.size());
  convert(tensor.data(), tensor.dtype, values.data(), DType::f32, tensor.size());
  return values;
}

void store_floats(const std::vector<float>& values, const Tensor& tensor) {
  convert(values.data(), DType::f32, tensor.data(), tensor.dtype, tensor.size());
}

// Calls body(dense, stacked) for the slices of each row of the blocks.
template <class Body>
void each_block_row(const Diagonal& diagonal, const Tensor& dense, const Tensor& stacked, Range rows, Body body) {
  for (int64_t row = rows.first; row < rows.end; ++row) {
    for (int64_t col = 0; col < dense.cols; col += diagonal.rank) {
      const int64_t place = diagonal.place_of(row, col);
      if (place >= 0) body(dense.slice(row * dense.cols + col, diagonal.rank), stacked.slice(place, diagonal.rank));
    }
  }
}

// values += scale * factors down. Stretches of a fixed length are vectorised, so `down` and `values` have that to
// spare.
constexpr int64_t kStretch = 32;
void add_thin_product(float* values, int64_t cols, float scale, const std::vector<float>& factors, const float* down) {
  for (int64_t first = 0; first < cols; first += kStretch) {
    std::array<float, kStretch> sums{};
    for (int64_t k = 0; k < std::ssize(factors); ++k) {
      for (int64_t j = 0; j < kStretch; ++j) sums[j] += factors[k] * down[k * cols + first + j];
    }
    for (int64_t j = 0; j < kStretch; ++j) values[first + j] += scale * sums[j];
  }
}

}  // namespace

void run_rows(const MergeWeight& op, Range rows) {
  const int64_t cols = op.out.cols;
  std::vector<float> down = floats_of(op.down), values(cols + kStretch);
  down.resize(down.size() + kStretch);
  for (int64_t row = rows.first; row < rows.end; ++row) {
    const int64_t first = op.first + row * cols;
    if (op.codes) {
      nf4::dequantise(op.codes.data<uint8_t>(), op.scales.data<float>(), first, cols, values.data());
    } else {
      convert(op.weight.slice(first, cols).data(), op.weight.dtype, values.data(), DType::f32, cols);
    }
    if (op.up) {
      add_thin_product(values.data(), cols, op.scale, floats_of(op.up.slice_rows(row, 1)), down.data());
      for (int64_t j = 0; op.out.dtype != DType::f32 && j < cols; ++j)
        values[j] = dithered(values[j], op.parameter, first + j, bits_dropped_by(op.out.dtype));
    }
    store_floats(values, op.out.slice_rows(row, 1));
  }
}

void run_rows(const BlockDiagonal& op, Range rows) {
  const Tensor part = op.dense.slice_rows(rows.first, rows.size());
  std::memset(part.data(), 0, part.bytes());
  each_block_row(op.diagonal, op.dense, op.stacked, rows, [&](const Tensor& to, const Tensor& from) {
    for (int64_t k = 0; k < to.cols; ++k)
      store_element(to.data(), to.dtype, k, op.diagonal.scale * load_element(from.data(), from.dtype, k));
  });
}

void run_rows(const BlockDiagonalBackward& op, Range rows) {
  each_block_row(op.diagonal, op.d_dense, op.d_stacked.tensor, rows, [&](const Tensor& from, const Tensor& to) {
    float* sums = to.data<float>();
    for (int64_t k = 0; k < to.cols; ++k)
      sums[k] = (op.d_stacked.accumulate ? sums[k] : 0) + op.diagonal.scale * from.data<float>()[k];
  });
}

void run_rows(const OneHot& op, Range rows) {
  std::vector<float> matches(op.ids.cols);
  for (int64_t row = rows.first; row < rows.end; ++row) {
    const auto token = static_cast<float>(op.tokens.data<int32_t>()[row]);
    for (int64_t j = 0; j < op.ids.cols; ++j) matches[j] = op.ids.data<float>()[j] == token ? 1 : 0;
    store_floats(matches, op.out.slice_rows(row, 1));
  }
}

void run_rows(const SomeLogitGradients& op, Range rows) {
  const float factor = op.step.data<StepInput>()->inverse_tokens * op.result.data<StepResult>()->loss_scale;
  for (int64_t row = rows.first; row < rows.end; ++row) {
    std::vector<float> slopes(op.ids.cols);
    if (const int32_t target = op.targets.data<int32_t>()[row]; target >= 0) {
      const std::vector<float> hidden = floats_of(op.hidden.slice_rows(row, 1));
      const std::vector<float> wanted = floats_of(op.weight.slice_rows(target, 1));
      const auto logit = static_cast<float>(std::inner_product(hidden.begin(), hidden.end(), wanted.begin(), 0.0));
      for (int64_t j = 0; j < op.ids.cols; ++j) {
        slopes[j] = factor * op.weights.data<float>()[row] *
                    loss_slope(op.soft_cap, op.logits.data<float>()[row * op.ids.cols + j], logit,
                               op.losses.data<float>()[row], op.ids.data<float>()[j] == static_cast<float>(target));
      }
    }
    store_floats(slopes, op.d_logits.slice_rows(row, 1));
  }
}

}  // namespace lmsmith
