#include "backends/conformance.h"

#include <cmath>
#include <set>

#include "backends/conformance/trial.h"
#include "backends/cuda_target/target.h"
#include "backends/open.h"
#include "core/random.h"
#include "core/text.h"
#include "ops/matmul.h"
#include "ops/norm.h"
#include "runtime/host_backend.h"
#include "support/testing.h"

namespace lmsmith {
namespace {

void expect_conformance(Backend& backend) {
  int checked = 0;
  check_conformance(backend, "", [&](const Verdict& verdict) {
    ++checked;
    EXPECT_TRUE(verdict.passed) << verdict.name << ": error " << verdict.error << " in " << verdict.detail;
  });
  EXPECT_GT(checked, 100);
}

TEST(Conformance, Cpu) { expect_conformance(*open_backend("cpu")); }

TEST(Conformance, Cuda) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU";
  expect_conformance(*open_backend("cuda"));
}

// Takes the ops that a Hopper GPU would be given, and runs none.
class Listener final : public HostBackend {
 public:
  const DeviceInfo& info() const override { return info_; }
  const Target& target() const override { return hopper_; }
  double peak_flops(Precision) const override { return 1; }

  std::set<std::string> heard;

 private:
  std::function<void()> prepare(const Op& op) override {
    heard.emplace(op.name());
    return [] {};
  }

  DeviceInfo info_;
  cuda::CudaTarget hopper_{{}};
};

// Fusion looks at sizes, so a case can stop testing a kernel and still pass.
TEST(Conformance, CasesAreLargeEnoughForHoppersEpilogues) {
  const std::pair<std::string, std::vector<std::string>> wanted[] = {
      {"5408x1600 between", {"matmul_norm", "matmul_norm_backward"}},
      {"projected rotary 3x1040", {"matmul_rotary"}},
      {"layer of attention 8x208", {"matmul_dots"}},
      {"layer of attention 3x176", {"matmul_dots"}},
      {"layer of attention 3x99", {"matmul_dots"}}};
  for (const auto& [name, ops] : wanted) {
    int runs = 0;
    for (const Case& test : conformance_cases()) {
      if (test.name.find(name) == std::string::npos) continue;
      for (const Precision precision : {Precision::bf16, Precision::fp8}) {
        if (precision == Precision::fp8 && test.adapted) continue;  // FP8 leaves its thin products apart
        Listener listener;
        run_case(test, listener, precision,
                 [](const Parameter& p, float* values) { std::fill_n(values, p.size(), 0); });
        EXPECT_THAT(listener.heard, testing::IsSupersetOf(ops)) << test.name << ", " << name_of(precision);
        ++runs;
      }
    }
    EXPECT_GT(runs, 0) << name;
  }
}

// The reference, with a fault after each op of one kind.
template <class Kind>
class Faulty final : public HostBackend {
 public:
  Faulty(Precision precision, std::function<void(const Kind&)> fault)
      : info_{.precisions = {precision}}, fault_(std::move(fault)) {}
  const DeviceInfo& info() const override { return info_; }
  const Target& target() const override { return sound_->target(); }
  double peak_flops(Precision) const override { return 1; }

 private:
  std::function<void()> prepare(const Op& op) override {
    return [this, &op] {
      sound_->compile({op}, info_.precisions[0], {})->run();
      if (const auto* faulty = op.as<Kind>()) fault_(*faulty);
    };
  }

  std::unique_ptr<Backend> sound_ = open_backend("reference");
  DeviceInfo info_;
  std::function<void(const Kind&)> fault_;
};

template <class Kind>
bool passes(const std::string& name, Precision precision, const std::function<void(const Kind&)>& fault) {
  Faulty<Kind> backend(precision, fault);
  std::vector<bool> verdicts;
  check_conformance(backend, name, [&](const Verdict& verdict) { verdicts.push_back(verdict.passed); });
  return verdicts.at(0);
}

void scale_elements(const Tensor& tensor, float factor) {
  for (int64_t i = 0; i < tensor.size(); ++i)
    store_element(tensor.data(), tensor.dtype, i, factor * load_element(tensor.data(), tensor.dtype, i));
}

TEST(Conformance, CatchesWrongValuesNanAndOverruns) {
  const auto tanh_passes = [](auto fault) { return passes<Activate>("tanh 5x7", Precision::fp32, fault); };
  EXPECT_TRUE(tanh_passes([](const Activate&) {}));
  EXPECT_FALSE(tanh_passes([](const Activate& op) { op.out.data<float>()[3] += 0.01F; }));
  EXPECT_FALSE(tanh_passes([](const Activate& op) { op.out.data<float>()[3] = NAN; }));
  EXPECT_FALSE(tanh_passes([](const Activate& op) { op.out.data<float>()[op.out.size()] = 0; }));
}

TEST(Conformance, CatchesOneWrongBlockOfRows) {
  // The error of the whole result is 1.4%, which bf16 allows.
  EXPECT_FALSE(passes<Norm>("layer norm 37x768", Precision::bf16,
                            [](const Norm& op) { scale_elements(op.out.slice(2048, 1024), 1.075F); }));
}

TEST(Conformance, CatchesFaultsThatAreSmallerThanFp8sRounding) {
  const std::string name = "feed-forward relu2 48x32";
  const auto products_pass = [&](auto fault) { return passes<Matmul>(name, Precision::fp8, fault); };
  const auto copies_pass = [&](auto fault) { return passes<Derive>(name, Precision::fp8, fault); };
  EXPECT_TRUE(products_pass([](const Matmul&) {}));
  EXPECT_FALSE(products_pass([](const Matmul& op) {  // a scale that is 3% off, in the weights' gradients alone
    if (op.out.dtype == DType::f32 && !op.residual) scale_elements(op.out, 1.06F);
  }));
  EXPECT_FALSE(copies_pass([](const Derive& op) {  // a lost bit
    const Tensor& copy = op.also.fp8;
    for (int64_t i = 0; i < copy.size(); ++i) copy.data<uint8_t>()[i] &= 0xfe;
  }));
  EXPECT_FALSE(copies_pass([](const Derive& op) {  // one row of a transposed copy
    if (op.also.fp8_transposed) scale_elements(op.also.fp8_transposed.slice_rows(3, 1), 2);
  }));
  EXPECT_FALSE(copies_pass([](const Derive& op) {  // a maximum that misses the largest value
    if (op.also.fp8_scale) op.also.fp8_scale.data<Fp8Scale>()->maximum *= 0.9F;
  }));
}

double objective(const Results& results) {
  double sum = 0;
  for (const float term : results.at("objective")) sum += term;
  return sum;
}

// Along each parameter's gradient with random weights on its elements, so that every element counts and the slope is
// far from zero.
void expect_finite_differences(const Case& test) {
  const auto reference = open_backend("reference");
  std::vector<Parameter> parameters;
  const Results base = run_case(test, *reference, Precision::fp32, [&](const Parameter& parameter, float* values) {
    if (!parameter.frozen) parameters.push_back(parameter);
    initial_weights(1)(parameter, values);
  });
  for (const Parameter& moved : parameters) {
    const std::vector<float>& gradient = base.at("gradient of " + moved.name);
    std::vector<double> direction(moved.size());
    double slope = 0;
    for (int64_t i = 0; i < moved.size(); ++i) {
      const double spread = moved.init.kind == Init::Kind::normal ? moved.init.scale : 0.2;
      direction[i] = std::copysign(spread * uniform(philox(2, i, 0, 0, 0).word[0]), gradient[i]);
      slope += direction[i] * gradient[i];
    }
    const auto objective_at = [&](double distance) {
      return objective(run_case(test, *reference, Precision::fp32, [&](const Parameter& parameter, float* values) {
        initial_weights(1)(parameter, values);
        for (int64_t i = 0; parameter.id == moved.id && i < moved.size(); ++i) {
          values[i] += static_cast<float>(distance * direction[i]);
        }
      }));
    };
    const double step = 4e-3;
    EXPECT_NEAR((objective_at(step) - objective_at(-step)) / (2 * step), slope, 2e-3 * slope + 1e-3)
        << test.name << ", " << moved.name;
  }
}

TEST(BackwardRules, MatchFiniteDifferences) {
  int checked = 0;
  for (const Case& test : conformance_cases()) {
    // The penalty is in the gradient but by design not in the loss: see the next test.
    if (test.mode != Mode::train || test.for_gpu || test.update || test.name.ends_with("penalised")) continue;
    if (contains(test.name, "model rwkv")) continue;                  // whose head has that penalty
    if (test.name.ends_with("stepwise")) continue;                    // its gradient by design ignores the steps
    if (test.name.starts_with("model") && test.length > 1) continue;  // nothing new, and slow
    expect_finite_differences(test);
    ++checked;
  }
  EXPECT_GT(checked, 30);
}

// Finite differences need fp32, where a merged layer records other ops.
TEST(BackwardRules, PairProductsGiveTheGradientsOfFp32) {
  const auto reference = open_backend("reference");
  int checked = 0;
  for (const Case& test : conformance_cases()) {
    if (!test.adapted || !test.name.starts_with("linear") || test.for_gpu) continue;
    const Results exact = run_case(test, *reference, Precision::fp32, initial_weights(1));
    for (const auto& [precision, tolerance] : {std::pair(Precision::bf16, 0.02), std::pair(Precision::fp8, 0.1)}) {
      const Results rounded = run_case(test, *reference, precision, initial_weights(1));
      for (const auto& [name, wanted] : exact) {
        if (name.find(".lora_") == std::string::npos) continue;
        double error = 0, size = 0;
        for (size_t i = 0; i < wanted.size(); ++i) {
          error = std::hypot(error, rounded.at(name)[i] - wanted[i]);
          size = std::hypot(size, wanted[i]);
        }
        EXPECT_LT(error, tolerance * size) << test.name << ", " << name;
        ++checked;
      }
    }
  }
  EXPECT_GT(checked, 8);
}

TEST(BackwardRules, MaxLogitPenaltyPullsOnTheLargestLogit) {
  const auto gradient = [](float penalty) {
    const auto record = [=](Trial& t) {
      const Tensor hidden = t.input(1);
      t.loss({hidden, t.weight(2, 1), {.vocab = 2, .max_logit_penalty = penalty}}, 1);
    };
    const auto weights = [](const Parameter& parameter, float* values) {
      for (int i = 0; i < parameter.size(); ++i) values[i] = parameter.id == 0 ? 1.0F : 3.0F - static_cast<float>(i);
    };
    return run_case({"", 1, 1, record, 2}, *open_backend("reference"), Precision::fp32, weights)
        .at("gradient of parameter 1 [2 x 1]");
  };
  // The logits are 3 and 2, and two micro-batches count a quarter each.
  EXPECT_NEAR(gradient(0.1F)[0] - gradient(0)[0], 0.5 * 0.1 * 3, 1e-6);
  EXPECT_EQ(gradient(0.1F)[1], gradient(0)[1]);
}

TEST(OpenBackend, RefusesWhatItCannotName) {
  for (const char* device : {"gpu", "cuda:", "cuda:-1", "cuda:1x"}) {
    EXPECT_THAT([&] { open_backend(device); }, Refuses(device, "auto, cpu, cuda"));
  }
}

}  // namespace
}  // namespace lmsmith
