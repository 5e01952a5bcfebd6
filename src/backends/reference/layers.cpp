// Embeddings, products, norms and the loss.
#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.h"
#include "ir/step_state.h"
#include "ops/embed.h"
#include "ops/loss.h"
#include "ops/matmul.h"
#include "ops/norm.h"
#include "ops/preference.h"

namespace lmsmith::reference {
namespace {

void embed(const Embed& op) {
  for (int64_t i = 0; i < op.out.rows; ++i) {
    Matrix row(op.table.slice_rows(op.tokens.data<int32_t>()[i], 1));
    const Matrix position(op.position_table.slice_rows(op.positions.data<int32_t>()[i], 1), 1, row.cols(), 0);
    for (int64_t j = 0; j < row.cols(); ++j) row[j] += position[j];
    row.store(op.out.slice_rows(i, 1));
  }
}

void embed_backward(const EmbedBackward& op) {
  const Matrix d_out(op.d_out);
  Matrix d_table(op.d_table);
  for (int64_t i = 0; i < d_out.rows(); ++i) {
    for (int64_t j = 0; j < d_out.cols(); ++j) d_table(op.ids.data<int32_t>()[i], j) += d_out(i, j);
  }
  d_table.store(op.d_table);
}

void gather_rows(const GatherRows& op) {
  for (int64_t i = 0; i < op.out.rows; ++i) {
    const int32_t row = op.rows.data<int32_t>()[i];
    Matrix(row < 0 ? Tensor{} : op.in.slice_rows(row, 1), 1, op.out.cols, 0).store(op.out.slice_rows(i, 1));
  }
}

double unit_of(const Tensor& scale) { return scale ? scale.data<Fp8Scale>()->unit : 1; }

void matmul(const Matmul& op) {
  const int64_t m = op.m();
  const int64_t n = op.n();
  const int64_t k = op.k();
  const Matrix a(op.a);
  const Matrix b(op.b);
  const Matrix bias(op.bias, 1, n, 0);
  Matrix out(op.residual, op.out.rows, n, 0);
  const double scale = op.scale * unit_of(op.a_scale) * unit_of(op.b_scale);
  const Matrix thin_a(op.thin.a);
  const Matrix thin_b(op.thin.b);
  for (int64_t row = 0; row < out.rows(); ++row) {
    const int64_t product = row / m;
    for (int64_t j = 0; j < n; ++j) {
      double sum = 0;
      for (int64_t p = 0; p < k; ++p) {
        sum += (op.transpose_a ? a(product * k + p, row % m) : a(row, p)) *
               (op.transpose_b ? b(product * n + j, p) : b(product * k + p, j));
      }
      double thin = 0;
      for (int64_t p = 0; p < thin_a.cols(); ++p)
        thin += thin_a(row, p) * (op.thin.transpose_b ? thin_b(j, p) : thin_b(p, j));
      out(row, j) = scale * sum + op.scale * thin + bias[j] + op.residual_scale * out(row, j);
    }
  }
  out.store(op.out);
}

void norm(const Norm& op) {
  Matrix x(op.in);
  const auto width = static_cast<double>(x.cols());
  const Matrix gain(op.gain, 1, x.cols(), 1);
  const Matrix bias(op.bias, 1, x.cols(), 0);
  Matrix statistics(x.rows(), 2);
  for (int64_t i = 0; i < x.rows(); ++i) {
    double mean = 0;
    double variance = 0;
    for (int64_t j = 0; op.centred && j < x.cols(); ++j) mean += x(i, j) / width;
    for (int64_t j = 0; j < x.cols(); ++j) variance += (x(i, j) - mean) * (x(i, j) - mean) / width;
    statistics(i, 0) = mean;
    statistics(i, 1) = 1 / std::sqrt(variance + op.epsilon);
    for (int64_t j = 0; j < x.cols(); ++j) x(i, j) = (x(i, j) - mean) * statistics(i, 1) * gain[j] + bias[j];
  }
  x.store(op.out);
  statistics.store(op.statistics);
}

void norm_backward(const NormBackward& op) {
  const Matrix x(op.in);
  const auto width = static_cast<double>(x.cols());
  const Matrix gain(op.gain, 1, x.cols(), 1);
  const Matrix statistics(op.statistics);
  const Matrix d_out(op.d_out);
  Matrix d_in(x.rows(), x.cols());
  Matrix d_gain(1, x.cols());
  Matrix d_bias(1, x.cols());
  for (int64_t i = 0; i < x.rows(); ++i) {
    const auto normal = [&](int64_t j) { return (x(i, j) - statistics(i, 0)) * statistics(i, 1); };
    double mean = 0;
    double along = 0;
    for (int64_t j = 0; j < x.cols(); ++j) {
      if (op.centred) mean += d_out(i, j) * gain[j] / width;
      along += d_out(i, j) * gain[j] * normal(j) / width;
      d_gain[j] += d_out(i, j) * normal(j);
      d_bias[j] += d_out(i, j);
    }
    for (int64_t j = 0; j < x.cols(); ++j) {
      d_in(i, j) = (d_out(i, j) * gain[j] - mean - normal(j) * along) * statistics(i, 1);
    }
  }
  d_in.store(op.d_in);
  d_gain.store(op.d_gain);
  d_bias.store(op.d_bias);
}

void cross_entropy(const CrossEntropy& op) {
  const auto [vocab, cap, penalty] = op.shape;
  const double scale =
      op.d_logits ? double{op.step.data<StepInput>()->inverse_tokens} * op.result.data<StepResult>()->loss_scale : 0;
  const Matrix weights(op.weights, op.logits.rows, 1, 0);
  Matrix losses(op.logits.rows, 1);
  for (int64_t i = 0; i < op.logits.rows; ++i) {
    const int32_t target = op.targets.data<int32_t>()[i];
    Matrix z(op.logits.slice_rows(i, 1));
    Matrix d_logits(1, z.cols());
    for (int64_t j = 0; cap > 0 && j < vocab; ++j) z[j] = cap * std::tanh(z[j] / cap);
    const int64_t top = std::max_element(&z[0], &z[0] + vocab) - &z[0];
    double sum = 0;
    for (int64_t j = 0; j < vocab; ++j) sum += std::exp(z[j] - z[top]);
    if (target >= 0) losses[i] = std::log(sum) + z[top] - z[target];
    for (int64_t j = 0; target >= 0 && j < vocab; ++j) {
      const double d_z = std::exp(z[j] - z[top]) / sum - (j == target ? 1 : 0) + (j == top ? penalty * z[top] : 0);
      d_logits[j] = weights[i] * scale * d_z * (cap > 0 ? 1 - z[j] * z[j] / cap / cap : 1);
    }
    d_logits.store(op.d_logits.slice_rows(i, 1));
  }
  losses.store(op.losses);
}

void preference(const Preference& op) {
  const Matrix losses(op.losses);
  const Matrix reference_gaps(op.reference_gaps);
  Matrix weights = Matrix::zeros_like(op.weights);
  Matrix terms = Matrix::zeros_like(op.terms);
  for (int64_t pair = 0; pair < terms.cols(); ++pair) {
    const Range chosen = op.rows_of(2 * pair);
    const int64_t end = op.rows_of(2 * pair + 1).end;
    const auto sign = [&](int64_t row) { return row < chosen.end ? 1.0 : -1.0; };
    const int32_t* targets = op.targets.data<int32_t>();
    if (std::all_of(targets + chosen.first, targets + end, [](int32_t target) { return target < 0; })) continue;
    double margin = op.beta * reference_gaps[pair];
    for (int64_t row = chosen.first; row < end; ++row) margin -= op.beta * sign(row) * losses[row];
    for (int64_t row = chosen.first; row < end; ++row) weights[row] = sign(row) * op.beta / (1 + std::exp(margin));
    terms(0, pair) = std::log1p(std::exp(-margin));
    terms(1, pair) = margin;
    terms(2, pair) = margin > 0 ? 1 : 0;
  }
  weights.store(op.weights);
  terms.store(op.terms);
}

}  // namespace

void add_layer_kernels(Kernels& kernels) {
  kernels.add(embed);
  kernels.add(embed_backward);
  kernels.add(gather_rows);
  kernels.add(matmul);
  kernels.add(norm);
  kernels.add(norm_backward);
  kernels.add(cross_entropy);
  kernels.add(preference);
}

}  // namespace lmsmith::reference
