#include "optim/muon.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "ops/matmul.h"

namespace lmsmith {
namespace {

constexpr int kIterations = 5;
constexpr float kA = 3.4445F;
constexpr float kB = -4.7750F;
constexpr float kC = 2.0315F;
// Enough to fill a GPU, while a batch's temporaries stay far below a micro-batch's.
constexpr int64_t kElementsPerBatch = int64_t{1} << 25;

// x <- a x + (b G + c G^2) x, where G = x x^T. For a tall x, G = x^T x goes on the right instead, and stays small.
Tensor orthogonalised(Recorder& r, Tensor x, int64_t batch) {
  const bool tall = x.rows / batch > x.cols;
  const int64_t side = std::min(x.rows / batch, x.cols);
  const auto emit = [&](Matmul product) {
    product.batch = batch;
    product.full_precision = true;
    r.emit(product);
    return product.out;
  };
  for (int i = 0; i < kIterations; ++i) {
    const Tensor gram =
        emit({.a = x, .b = x, .out = r.temporary(batch * side, side), .transpose_a = tall, .transpose_b = !tall});
    const Tensor factor =
        emit({.a = gram, .b = gram, .out = r.like(gram), .residual = gram, .scale = kC, .residual_scale = kB});
    x = emit({.a = tall ? x : factor, .b = tall ? factor : x, .out = r.like(x), .residual = x, .residual_scale = kA});
  }
  return x;
}

// `firsts` are the places in the flat buffers of matrices of one shape.
void record_batch(Recorder& r, const Group& group, const Tensor& momentum, std::span<const int64_t> firsts,
                  int64_t rows, int64_t cols) {
  const int64_t batch = std::ssize(firsts);
  const Tensor stacked = r.temporary(batch * rows, cols);
  for (int64_t i = 0; i < batch; ++i) {
    r.emit(MuonMomentum{r.parameters().gradients.view(firsts[i], rows, cols),
                        momentum.view(firsts[i] - group.first(), rows, cols), stacked.slice_rows(i * rows, rows),
                        r.pass().step, r.pass().result});
  }
  const Tensor directions = orthogonalised(r, stacked, batch);
  const float scale = std::sqrt(std::max(1.0F, static_cast<float>(rows) / static_cast<float>(cols)));
  for (int64_t i = 0; i < batch; ++i) {
    r.emit(Descend{descent_of(r, group.training, firsts[i], rows, cols), directions.slice_rows(i * rows, rows), scale});
  }
}

}  // namespace

void record_muon(Recorder& recorder, const Group& group, const Tensor& momentum) {
  std::map<std::pair<int64_t, int64_t>, std::vector<int64_t>> by_shape;
  for (const Parameter* parameter : group.members) {
    int64_t first = parameter->offset;
    if (!recorder.pass().owned.holds(first)) continue;
    for (const int64_t rows : parameter->parts.empty() ? std::vector{parameter->rows} : parameter->parts) {
      by_shape[{rows, parameter->cols}].push_back(first);
      first += rows * parameter->cols;
    }
  }
  for (const auto& [shape, firsts] : by_shape) {
    const size_t batch = std::max<int64_t>(kElementsPerBatch / (shape.first * shape.second), 1);
    for (size_t i = 0; i < firsts.size(); i += batch) {
      record_batch(recorder, group, momentum, std::span(firsts).subspan(i, std::min(batch, firsts.size() - i)),
                   shape.first, shape.second);
    }
  }
}

}  // namespace lmsmith
