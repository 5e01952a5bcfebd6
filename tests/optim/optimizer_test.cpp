#include "optim/optimizer.h"

#include <cmath>

#include "backends/open.h"
#include "optim/schedule.h"
#include "runtime/executable.h"
#include "support/testing.h"

namespace lmsmith {
namespace {

TEST(Schedule, HasTheValuesOfLlmC) {
  const std::map<std::string, std::array<double, 4>> rates{{"cosine", {6e-5, 4.65e-4, 7.6283e-5, 6.0164e-5}},
                                                           {"linear", {6e-5, 4.2e-4, 1.2e-4, 6.6e-5}},
                                                           {"constant", {6e-5, 6e-4, 6e-4, 6e-4}},
                                                           {"wsd", {6e-5, 6e-4, 2.1816e-4, 7.3673e-5}},
                                                           {"trapezoid", {6e-5, 6e-4, 1.68e-4, 7.08e-5}}};
  for (const auto& [name, wanted] : rates) {
    const Schedule schedule{parse_schedule(name), 6e-4, 0.1, 10, 100};
    for (size_t i = 0; const int step : {0, 40, 90, 99}) EXPECT_NEAR(schedule.rate(step), wanted[i++], 5e-9) << name;
    for (const auto& [warmup, steps] : {std::pair{0, 10}, {10, 10}, {20, 10}, {0, 1}}) {
      for (int step = 0; step < steps; ++step) {
        const double rate = Schedule{schedule.kind, 1, 0, warmup, steps}.rate(step);
        EXPECT_TRUE(rate > 0 && rate <= 1) << name << " at step " << step << " of " << steps;
      }
    }
  }
  EXPECT_THAT([] { parse_schedule("step"); }, Refuses("--schedule step", "cosine"));
}

// The weights, all 1 at first, after one update at a rate of 0.1.
std::vector<float> updated(const Parameter& parameter, const OptimizerConfig& config,
                           const std::vector<float>& gradient) {
  Program program;
  Parameters parameters({parameter});
  parameters.allocate(program, true);
  Recorder r(program, parameters,
             {.step = program.allocate_struct(optimizer_input(config, 0.1, 0)),
              .result = program.allocate_struct<StepResult>()});
  record_clip(r, config);
  record_update(r, config);
  program.add_routine("update", r.finish());
  const auto backend = open_backend("reference");
  const MemoryPlan plan = plan_memory(program, backend->target());
  Executable executable(*backend, program, plan);
  executable.load(parameters, [](const Parameter& p, float* values) { std::fill_n(values, p.size(), 1); });
  executable.write(parameters.list()[0].gradient, gradient.data());
  executable.run(0);
  return executable.read(parameters.list()[0].master);
}

auto Near(const std::vector<float>& wanted) { return testing::Pointwise(testing::FloatNear(1e-5F), wanted); }

TEST(AdamW, FirstMovesByTheRateAndDecaysOnlyMatrices) {
  EXPECT_THAT(updated({"w", 1, 2, Role::matrix}, {.weight_decay = 0.5}, {3, -4}), Near({0.85F, 1.05F}));
  EXPECT_THAT(updated({"b", 1, 2, Role::vector}, {.weight_decay = 0.5}, {3, -4}), Near({0.9F, 1.1F}));
}

TEST(AdamW, ClipsByTheGlobalNorm) {
  // With an epsilon of 1, the step is g / (|g| + 1).
  EXPECT_THAT(updated({"w", 1, 2}, {.epsilon = 1}, {3, -4}), Near({1 - 0.06F / 1.6F, 1 + 0.08F / 1.8F}));
  EXPECT_THAT(updated({"w", 1, 2}, {.epsilon = 1, .clip = 0}, {3, -4}), Near({1 - 0.3F / 4, 1 + 0.4F / 5}));
}

TEST(Optimizers, SkipAGradientThatIsNotFinite) {
  for (const OptimizerKind kind : {OptimizerKind::adamw, OptimizerKind::muon}) {
    EXPECT_THAT(updated({"w", 1, 2, Role::matrix}, {.kind = kind, .weight_decay = 0.5}, {NAN, 1}), Near({1, 1}));
  }
}

// The iteration acts on each singular value alone.
float iterated(float x) {
  for (int i = 0; i < 5; ++i) x *= 3.4445F - 4.7750F * x * x + 2.0315F * x * x * x * x;
  return x;
}

TEST(Muon, IteratesOnSingularValuesAndTreatsStackedMatricesApart) {
  const OptimizerConfig muon{.kind = OptimizerKind::muon};
  const float a = 0.1F * iterated(0.6F);
  const float b = 0.1F * iterated(0.8F);
  EXPECT_THAT(updated({"wide", 2, 3, Role::matrix}, muon, {3, 0, 0, 0, 0, -4}), Near({1 - a, 1, 1, 1, 1, 1 + b}));
  const float tall = std::sqrt(1.5F);
  EXPECT_THAT(updated({"tall", 3, 2, Role::matrix}, muon, {3, 0, 0, 0, 0, -4}),
              Near({1 - tall * a, 1, 1, 1, 1, 1 + tall * b}));
  EXPECT_THAT(updated({"stacked", 4, 2, Role::matrix, {}, {2, 2}}, muon, {3, 0, 0, 4, 40, 0, 0, 30}),
              Near({1 - a, 1, 1, 1 - b, 1 - b, 1, 1, 1 - a}));
}

}  // namespace
}  // namespace lmsmith
