#include "train/bench/profiler.h"

#include <fmt/core.h>

#include "core/random.h"
#include "core/stopwatch.h"
#include "ops/fused/logit_gradient.h"
#include "ops/fused/matmul_dots.h"
#include "ops/fused/matmul_norm.h"
#include "ops/fused/matmul_rotary.h"
#include "train/plan/step_cost.h"

namespace lmsmith {
namespace {

constexpr std::array kActivationNames{"", "gelu", "relu2", "swiglu", "tanh", "sigmoid", "exact_gelu", "geglu"};

// BLAS's letters: T for an operand that is stored transposed.
std::string name_of(const Matmul& op) {
  std::string name = fmt::format("matmul {}{} {}x{}x{}", op.transpose_a ? 'T' : 'N', op.transpose_b ? 'T' : 'N', op.m(),
                                 op.n(), op.k());
  if (op.batch > 1) name += fmt::format(" batch {}", op.batch);
  if (op.thin) name += " +thin";
  if (op.bias) name += " +bias";
  if (op.residual && op.residual != op.out) name += " +residual";
  if (op.activation != Activation::none) {
    name += fmt::format(" +{}{}", op.activates() ? "" : "d", kActivationNames.at(static_cast<size_t>(op.activation)));
  }
  if (op.also.column_sums) name += " +sums";
  if (op.also.fp8_scale) name += " +fp8";
  return name;
}

OpTime describe(const Op& op, const Routine& routine, const Ceilings& ceilings, double length) {
  const auto* product = op.as<Matmul>();
  std::string name = product != nullptr ? name_of(*product) : std::string(op.name());
  if (const auto* both = op.as<MatmulNorm>()) name = name_of(*(product = &both->product)) + " +norm";
  if (const auto* both = op.as<MatmulNormBackward>()) name = name_of(*(product = &both->product)) + " +dnorm";
  if (const auto* both = op.as<MatmulRotary>()) name = name_of(*(product = &both->product)) + " +rotary";
  if (const auto* both = op.as<MatmulDots>()) name = name_of(*(product = &both->product)) + " +dots";
  OpTime time{.name = name,
              .routine = routine.name,
              .flops = flops_of(op, length),
              .bytes = static_cast<double>(op.bytes_moved())};
  // The ceiling of an FP8 program is measured in bf16, and its matrix units run FP8 twice as fast.
  const bool in_fp8 = (product != nullptr && is_fp8(product->a.dtype)) || op.as<LogitGradient>() != nullptr;
  const double rate = in_fp8 ? 2 : 1;
  time.floor_seconds = std::max(time.flops / (rate * ceilings.flops), time.bytes / ceilings.bytes);
  return time;
}

double least_seconds(Executable& executable, int routine) {
  double least = INFINITY;
  for (int round = 0; round < 3; ++round) least = std::min(least, std::ranges::min(executable.run_timed(routine)));
  return least;
}

}  // namespace

Ceilings measure_ceilings(Backend& backend, Precision precision) {
  const DeviceKind kind = backend.info().kind;
  const int64_t side = kind == DeviceKind::cuda ? 4096 : (kind == DeviceKind::cpu ? 1024 : 128);
  const int64_t copied = 16 * side * 4096;  // elements: far more than any cache holds
  const DType type = storage_type(precision);
  Program program{.precision = precision};
  const auto matrix = [&](int64_t rows, int64_t cols) { return program.allocate(rows, cols, type, Purpose::state); };
  const Matmul product{
      .a = matrix(side, side), .b = matrix(side, side), .out = matrix(side, side), .transpose_b = true};
  const Convert copy{.in = matrix(1, copied / 2), .out = {matrix(1, copied / 2)}};
  const int multiplying = program.add_routine("product", Ops(3, product));
  const int copying = program.add_routine("copy", Ops(2, copy));
  MemoryPlan plan = plan_memory(program, backend.target());
  Executable executable(backend, std::move(program), std::move(plan));

  // Zeros would draw less power, and so run faster than real weights do; untouched pages would not be read at all.
  std::vector<float> values(side * side);
  for (size_t i = 0; i < values.size(); i += 4) {
    const RandomBits bits = philox(0, static_cast<uint32_t>(i), 0, 0, 0);
    for (int j = 0; j < 4; ++j) values[i + j] = uniform(bits.word[j]) - 0.5F;
  }
  executable.write(product.a, values.data());
  executable.write(product.b, values.data());
  for (int64_t first = 0; first < copy.in.size(); first += side * side) {
    executable.upload(copy.in.slice(first, side * side), values.data());
  }
  return {.flops = product.flops() / least_seconds(executable, multiplying),
          .bytes = static_cast<double>(Op(copy).bytes_moved()) / least_seconds(executable, copying)};
}

std::vector<OpTime> time_ops(Benchmark& benchmark, int64_t steps, const Ceilings& ceilings) {
  const double length = attended_length(benchmark.layout().config);
  std::vector<OpTime> calls;
  std::vector<std::vector<double>> timings;  // of each call
  for (int64_t step = 0; step < steps; ++step) {
    size_t at = 0;
    benchmark.rewind();  // so that each step has the same ops
    benchmark.step([&](const Routine& routine, const std::vector<double>& seconds) {
      if (routine.name == kFirstPassName) at = 0;
      for (size_t i = 0; i < seconds.size(); ++i, ++at) {
        if (at == calls.size()) {
          calls.push_back(describe(routine.ops[i], routine, ceilings, length));
          timings.emplace_back();
        }
        timings[at].push_back(seconds[i]);
      }
    });
  }
  for (size_t at = 0; at < calls.size(); ++at) calls[at].seconds = median(timings[at]);
  return calls;
}

std::vector<OpTime> totals_by_name(const std::vector<OpTime>& calls) {
  std::vector<OpTime> totals;
  for (const OpTime& call : calls) {
    auto total = std::ranges::find(totals, call.name, &OpTime::name);
    if (total == totals.end()) total = totals.insert(total, {.name = call.name, .calls = 0});
    ++total->calls;
    total->seconds += call.seconds;
    total->floor_seconds += call.floor_seconds;
    total->flops += call.flops;
    total->bytes += call.bytes;
  }
  std::ranges::stable_sort(totals, std::greater{}, &OpTime::seconds);
  return totals;
}

}  // namespace lmsmith
