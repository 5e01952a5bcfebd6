// A small network's weights, targets, losses and gradients in FP8, as JSON, for comparing with an emulation.
//
//   interop_fp8 DEVICE
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "backends/conformance/trial.h"
#include "backends/open.h"
#include "io/json.h"
#include "ops/matmul.h"

int main(int argc, char** argv) try {
  using namespace lmsmith;
  const auto record = [](Trial& t) {
    const Tensor x = t.input(32, 3);
    const Tensor up = t.weight(80, 32);
    const Tensor active = activate(t, Activation::relu2, linear(t, x, up, t.vector(80)));
    const Tensor hidden = linear(t, active, t.parameter(48, 80, Role::matrix, Init::normal(0.01)));
    t.loss({hidden, t.weight(128, 48), {.vocab = 128}}, 32);
  };
  const Case network{.length = 96, .record = record, .vocab = 128};
  Results weights;
  Results results = run_case(network, *open_backend(argc > 1 ? argv[1] : "reference"), Precision::fp8,
                             [&](const Parameter& parameter, float* values) {
                               initial_weights(1)(parameter, values);
                               weights[parameter.name].assign(values, values + parameter.size());
                             });
  results.merge(weights);
  for (int64_t row = 0; row < network.length; ++row) {
    results["targets"].push_back(static_cast<float>(token_target(network, row)));
    results["token weights"].push_back(token_weight(row));
  }
  fmt::print("{}\n", Json(results).dump());
} catch (const std::exception& error) {
  fmt::print(stderr, "error: {}\n", error.what());
  return 1;
}
