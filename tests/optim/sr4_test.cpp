// SR4 and ternary weights give particular bytes, and the same ones everywhere.
#include "ops/sr4.h"

#include <array>

#include "backends/open.h"
#include "optim/optimizer.h"
#include "runtime/executable.h"
#include "runtime/ternary_weights.h"
#include "support/testing.h"

namespace lmsmith {
namespace {

std::string bytes_of(Executable& executable, const Tensor& tensor) {
  std::string bytes(tensor.bytes(), 0);
  executable.download(tensor, bytes.data());
  return bytes;
}

uint32_t crc32(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0xedb88320U);
  }
  return ~crc;
}

Executable executable_of(Program program, Backend& backend) {
  MemoryPlan plan = plan_memory(program, backend.target());
  return {backend, std::move(program), std::move(plan)};
}

// One block through three steps. A fused multiply-add anywhere changes the weights' checksum.
void expect_known_answers(Backend& backend, bool packed_weights) {
  struct Answer {
    uint32_t first_scale, second_scale, weights, first_codes, second_codes, levels;
  };
  constexpr std::array<Answer, 3> kAnswers{{{0x3b8f5c29, 0x371ec28f, 0x2a29d87d, 0x3e41a9b1, 0x3ead8284, 0x37f3998f},
                                            {0x3b8cb4da, 0x372e58a8, 0x611b0e55, 0x6a25b60b, 0x83ee1956, 0x7cd2462c},
                                            {0x3bd2dfdb, 0x37a5ae72, 0xce0e56bd, 0xa992afd8, 0x365f6efd, 0xeddf485b}}};
  Program program;
  const auto lasting = [&](int64_t size, DType dtype) { return program.allocate(1, size, dtype, Purpose::state); };
  const Sr4 op{.descent = {.master = packed_weights ? Tensor{} : lasting(128, DType::f32),
                           .step = program.allocate_struct<StepInput>(),
                           .result = program.allocate_struct(StepResult{.grad_factor = 0.7F})},
               .gradient = lasting(128, DType::f32),
               .first_moment = lasting(64, DType::u8),
               .second_moment = lasting(64, DType::u8),
               .scales = lasting(2, DType::f32),
               .levels = packed_weights ? lasting(64, DType::u8) : Tensor{},
               .level_size = 1.0F / 64,
               .beta1 = 0.9,
               .beta2 = 0.99,
               .weight_decay = 0.1,
               .epsilon = 1e-8F,
               .seed = 0x0123456789ABCDEF,
               .tensor_id = 7};
  program.add_routine("update", {op});
  Executable executable = executable_of(std::move(program), backend);

  std::array<float, 128> values{};
  std::array<uint8_t, 64> levels{};
  for (int i = 0; i < 128; ++i) values.at(i) = static_cast<float>(37 * i % 101 - 50) / 400;
  sr4::pack_levels(values.data(), 128, op.level_size, op.seed, op.tensor_id, levels.data());
  const Tensor weights = packed_weights ? op.levels : op.descent.master;
  executable.upload(weights, packed_weights ? static_cast<void*>(levels.data()) : values.data());
  EXPECT_EQ(crc32(bytes_of(executable, weights)), packed_weights ? 0x77b080eeU : 0x581bfd77U);

  for (int t = 1; const Answer& answer : kAnswers) {
    for (int i = 0; i < 128; ++i)
      values.at(i) = std::ldexp(static_cast<float>((29 * i + 53 * t) % 97 - 48), -10 - i % 8);
    const StepInput input = optimizer_input({.beta1 = op.beta1, .beta2 = op.beta2}, 0.01, t++ - 1);
    executable.upload(op.descent.step, &input);
    executable.upload(op.gradient, values.data());
    executable.run(0);
    std::array<uint32_t, 2> scales{};
    executable.download(op.scales, scales.data());
    EXPECT_EQ(scales, (std::array{answer.first_scale, answer.second_scale}));
    EXPECT_EQ(crc32(bytes_of(executable, op.first_moment)), answer.first_codes);
    EXPECT_EQ(crc32(bytes_of(executable, op.second_moment)), answer.second_codes);
    EXPECT_EQ(crc32(bytes_of(executable, weights)), packed_weights ? answer.levels : answer.weights);
  }
}

// The weights and the state after 100 steps, one of them skipped. Some gradients are 0, and some have subnormal
// squares.
std::string bytes_after_training(Backend& backend, OptimizerKind kind) {
  Parameters parameters(
      {{.name = "stacked",
        .rows = 129,
        .cols = 257,
        .role = Role::matrix,
        .init = Init::normal(0.03),
        .parts = {65, 64},
        .ternary = true},
       {.name = "small", .rows = 5, .cols = 7, .role = Role::matrix, .init = Init::normal(0.2), .ternary = true},
       {"table", 70, 67, Role::embedding, Init::normal(1)},
       {"gain", 1, 301, Role::vector, Init::constant(1)}});
  Program program{.precision = Precision::bf16};
  parameters.allocate(program, true, kind == OptimizerKind::sr4w ? std::optional(3) : std::nullopt);
  const Pass pass{
      .step = program.allocate_struct<StepInput>(), .result = program.allocate_struct<StepResult>(), .seed = 3};
  const OptimizerConfig config{.kind = kind, .epsilon = 1e-18, .weight_decay = 0.1};
  Recorder recorder(program, parameters, pass);
  const std::vector<OptimizerState> states = record_update(recorder, config);
  program.add_routine("update", recorder.finish());
  Executable executable = executable_of(std::move(program), backend);
  executable.load(parameters, initial_weights(1));

  std::vector<float> gradients(parameters.flat_size());
  for (uint32_t step = 0; step < 100; ++step) {
    for (uint32_t i = 0; i < gradients.size(); ++i) {
      const float noise = uniform(philox(2, i, step, 0, 0).word[0]) - 0.4F;
      gradients[i] = i / 256 % 9 == 4 ? 0 : std::ldexp(noise, -static_cast<int>(i / 256 % 9 * 9 + i % 5));
    }
    const StepInput input = optimizer_input(config, 3e-3, step);
    const StepResult result{.grad_factor = 0.37F, .skip = step == 50 ? 1 : 0};
    executable.upload(parameters.gradients, gradients.data());
    executable.upload(pass.step, &input);
    executable.upload(pass.result, &result);
    executable.run(0);
  }
  std::string bytes = bytes_of(executable, parameters.master) + bytes_of(executable, parameters.working);
  if (parameters.levels) bytes += bytes_of(executable, parameters.levels);
  for (const OptimizerState& state : states) bytes += bytes_of(executable, state.tensor);
  return bytes;
}

void expect_the_bytes_of_the_reference(Backend& backend) {
  for (const OptimizerKind kind : {OptimizerKind::sr4, OptimizerKind::sr4w}) {
    expect_known_answers(backend, kind == OptimizerKind::sr4w);
    EXPECT_TRUE(bytes_after_training(backend, kind) == bytes_after_training(*open_backend("reference"), kind))
        << name_of(kind);
  }
}

TEST(Sr4, GivesTheKnownAnswersOnTheReference) {
  for (const bool packed_weights : {false, true}) expect_known_answers(*open_backend("reference"), packed_weights);
}

TEST(Sr4, GivesTheSameBytesOnTheCpu) {
  for (const int threads : {1, 3}) expect_the_bytes_of_the_reference(*open_backend("cpu", threads));
}

TEST(Sr4, GivesTheSameBytesOnCuda) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU";
  expect_the_bytes_of_the_reference(*open_backend("cuda"));
}

TEST(Ternary, EachStackedMatrixHasItsOwnScaleAndTiesGoToZero) {
  const std::vector<float> latent{0.5F, -1.5F, 2, 0, 0.75F, -0.125F, -0.125F, 0};
  std::vector<float> view(8);
  ternary_view_of([&](const Parameter&, float* values) { std::ranges::copy(latent, values); })(
      {.rows = 2, .cols = 4, .parts = {1, 1}, .ternary = true}, view.data());
  EXPECT_EQ(view, (std::vector<float>{0, -1, 1, 0, 0.25F, 0, 0, 0}));
}

}  // namespace
}  // namespace lmsmith
