// Gradients and weights that are not on the device. The CPU completes a transfer as it starts it, so what a GPU's
// overlap could break is checked on the program itself.
#include "backends/open.h"
#include "ops/collective.h"
#include "ops/transfer.h"
#include "support/testing.h"
#include "train/plan/fit.h"
#include "train/plan/footprint.h"

namespace lmsmith {
namespace {

StepProgram streamed(const char* family, Precision precision, Recompute recompute, const Sharing& sharing,
                     int64_t micro_batch = 1) {
  const StepConfig config{.model = completed({family, 6, 128, 256, 64}),
                          .precision = precision,
                          .seq = 64,
                          .batch = 9 * micro_batch,
                          .sample_capacity = 8,
                          .sharing = sharing};
  return build_step_program(config, {micro_batch, 32 * micro_batch, recompute, Offload::weights},
                            *assumed_cuda_target());
}

// By their places in the arenas, so that two buffers which the planner has laid over each other clash too.
bool share_memory(const StepProgram& step, const Tensor& a, const Tensor& b) {
  const std::vector<Buffer>& buffers = step.program.buffers;
  const auto start = [&](const Tensor& t) {
    return step.memory.offsets[t.buffer] + t.offset - buffers[t.buffer].first;
  };
  return buffers[a.buffer].space == buffers[b.buffer].space && start(a) < start(b) + b.bytes() &&
         start(b) < start(a) + a.bytes();
}

void expect_no_race(const StepProgram& step, const Routine& routine) {
  struct InFlight {
    Tensor awaited, read, written;
  };
  std::vector<InFlight> flights;
  for (const Op& op : routine.ops) {
    if (op.as<Await>() != nullptr || op.as<AwaitTransfer>() != nullptr) {
      const auto found = std::ranges::find(flights, op.inputs().front(), &InFlight::awaited);
      ASSERT_NE(found, flights.end()) << routine.name;
      flights.erase(found);
      continue;
    }
    std::vector<Tensor> outputs = op.outputs();
    if (op.scratch) outputs.push_back(op.scratch);
    for (const InFlight& flight : flights) {
      for (const Tensor& input : op.inputs()) ASSERT_FALSE(share_memory(step, input, flight.written)) << op.name();
      for (const Tensor& output : outputs)
        ASSERT_FALSE(share_memory(step, output, flight.written) || share_memory(step, output, flight.read))
            << op.name();
    }
    if (const auto* transfer = op.as<Transfer>()) flights.push_back({transfer->copy, transfer->from(), transfer->to()});
    if (const auto* collective = op.as<Collective>())
      flights.push_back({collective->tensor, collective->tensor, collective->tensor});
  }
  EXPECT_TRUE(flights.empty()) << routine.name;
}

TEST(Streaming, NothingTouchesWhatIsInFlight) {
  for (const StepProgram& step :
       {streamed("gpt2", Precision::bf16, Recompute::none, {}), streamed("rwkv7", Precision::bf16, Recompute::full, {}),
        streamed("llama", Precision::fp8, Recompute::full, {1, 3, 3}),
        streamed("gpt2", Precision::fp32, Recompute::selective, {0, 2, 1}),
        streamed("gpt2", Precision::bf16, Recompute::full, {}, 96)}) {
    for (const Routine& routine : step.program.routines) expect_no_race(step, routine);
  }
}

TEST(Streaming, EveryProductRunsOnTheDeviceBesideATransfer) {
  const StepProgram step = streamed("llama", Precision::bf16, Recompute::none, {});
  for (const Routine& routine : step.program.routines) {
    int in_flight = 0;
    double beside = 0;
    double all = 0;
    for (const Op& op : routine.ops) {
      in_flight += static_cast<int>(op.as<Transfer>() != nullptr) - static_cast<int>(op.as<AwaitTransfer>() != nullptr);
      if (op.flops() == 0) continue;
      for (const Tensor& input : op.inputs()) EXPECT_EQ(step.program.buffers[input.buffer].space, Space::device);
      beside += in_flight > 0 ? op.flops() : 0;
      all += op.flops();
    }
    EXPECT_GE(beside, 0.8 * all) << routine.name;
  }
}

TEST(Streaming, IsChosenForAModelLargerThanTheCard) {
  const auto plan = [](int64_t mebibytes) {
    const StepConfig config{
        .model = completed(named_model("gpt2-1558m")), .precision = Precision::bf16, .seq = 1024, .batch = 16};
    const Budget budget = Budget::of_another_gpu(mebibytes * kMiB, nullptr);
    const StepProgram step = fit_step(config, {}, budget, *assumed_cuda_target());
    EXPECT_LE(peak_bytes(step, budget), budget.device);
    return step.layout.strategy.offload;
  };
  EXPECT_GE(plan(7680), Offload::gradients);
  EXPECT_EQ(plan(3072), Offload::weights);
}

TEST(Streaming, KeepsOnTheCardTheFrozenWeightsThatItHasRoomFor) {
  StepConfig config{
      .model = completed({"llama", 12, 2048, 32000, 256}), .precision = Precision::bf16, .seq = 256, .batch = 1};
  config.lora = {.rank = 8, .alpha = 8, .modules = target_modules(config.model)};
  const auto host_bytes = [&](int64_t mebibytes, const FitRequest& request) {
    const Budget budget = Budget::of_another_gpu(mebibytes * kMiB, nullptr);
    const StepProgram step = fit_step(config, request, budget, *assumed_cuda_target());
    EXPECT_LE(peak_bytes(step, budget), budget.device);
    EXPECT_EQ(step.layout.strategy.offload, Offload::weights);
    return step.memory.host_bytes;
  };
  const int64_t everything = host_bytes(8192, {.offload = Offload::weights});
  EXPECT_GT(everything, config.parameters().count() * size_of(DType::bf16));
  EXPECT_LT(host_bytes(1800, {}), everything - 500 * kMiB);
}

TEST(Streaming, LeavesTheHostRoomToLoadTheWeights) {
  const StepProgram step = streamed("gpt2", Precision::bf16, Recompute::none, {});
  Budget budget = Budget::of_another_gpu(8 * kGiB, nullptr);
  budget.host = step.memory.host_bytes;
  EXPECT_FALSE(fits(step, budget));
  budget.host += kMiB;
  EXPECT_TRUE(fits(step, budget));
}

TEST(ShardedWeights, HoldSeventyBillionParametersOnSixtyFourCards) {
  const StepConfig config{.model = completed(named_model("llama3-70b")),
                          .precision = Precision::bf16,
                          .seq = 8192,
                          .batch = 64,
                          .sharing = {0, 64, 3}};
  const StepProgram step = fit_step(config, {}, Budget::of_another_gpu(80 * kGiB, nullptr), *assumed_cuda_target());
  EXPECT_EQ(step.layout.strategy.offload, Offload::none);
  EXPECT_NEAR(step.memory.bytes_for(Purpose::weights), 6.0 * step.layout.parameters.count() / 64, kMiB);
}

}  // namespace
}  // namespace lmsmith
