// The passes and the planner, on real models.
#include <set>

#include "backends/cuda_target/target.h"
#include "ir/step_state.h"
#include "models/model.h"
#include "ops/fused/matmul_rotary.h"
#include "ops/ternary.h"
#include "passes/fp8.h"
#include "passes/fuse.h"
#include "passes/planner.h"
#include "passes/recompute.h"
#include "support/testing.h"

namespace lmsmith {
namespace {

const cuda::CudaTarget kHopper({});
const cuda::CudaTarget kTuring({.capability = 75, .multiprocessors = 36, .hopper_kernels = false});

struct Step {
  Program program;
  Parameters parameters;

  Step(const ModelConfig& config, Precision precision, int64_t sequences, int64_t chunk)
      : program{.precision = precision}, parameters(parameters_of(config)) {
    parameters.allocate(program, true);
    Recorder r(program, parameters,
               {.mode = Mode::train,
                .batch = BatchTensors::allocate(program, sequences, config.context),
                .step = program.allocate_struct<StepInput>(),
                .result = program.allocate_struct<StepResult>()});
    head_loss(r, forward(r, config), chunk, r.batch().weights);
    program.add_routine("step", r.finish());
  }

  const Ops& ops() const { return program.routines[0].ops; }
  int64_t count(std::string_view name) const { return std::ranges::count(ops(), name, &Op::name); }
};

ModelConfig gpt2_124m() { return completed(named_model("gpt2-124m")); }

TEST(Planner, NeverOverlapsBuffersThatAreAliveTogether) {
  for (const char* family : {"gpt2", "llama", "speedrun"}) {
    Step step(completed({.family = family, .layers = 3, .width = 128, .vocab = 300, .context = 64}), Precision::bf16, 3,
              80);
    fuse(step.program, kHopper);
    const MemoryPlan plan = plan_memory(step.program, kHopper);
    std::map<int32_t, std::pair<size_t, size_t>> lives;
    for (size_t at = 0; at < step.ops().size(); ++at) {
      const Op& op = step.ops()[at];
      for (const auto& tensors : {op.inputs(), op.outputs(), std::vector{op.scratch}}) {
        for (const Tensor& t : tensors) {
          if (t) lives.try_emplace(t.buffer, step.program.is_temporary(t) ? at : 0, 0);
          if (t) lives[t.buffer].second = step.program.is_temporary(t) ? at : SIZE_MAX;
        }
      }
    }
    int64_t unshared = 0;
    for (const auto& [a, life] : lives) {
      const int64_t end = plan.offsets[a] + step.program.buffers[a].bytes;
      unshared += step.program.buffers[a].bytes;
      ASSERT_EQ(plan.offsets[a] % kBufferAlignment, 0);
      ASSERT_LE(end, plan.device_bytes);
      for (const auto& [b, other] : lives) {
        if (a == b || life.second < other.first || other.second < life.first) continue;
        ASSERT_FALSE(plan.offsets[a] <= plan.offsets[b] && plan.offsets[b] < end)
            << family << ": " << a << " and " << b;
      }
    }
    EXPECT_LT(plan.device_bytes, unshared / 2);
  }
}

TEST(Planner, NeverHoldsAllLogits) {
  Step step(gpt2_124m(), Precision::bf16, 64, 8192);
  const int64_t all_logits = int64_t{65536} * 50304 * 2;
  for (const Buffer& buffer : step.program.buffers) EXPECT_LE(buffer.bytes, all_logits / 8);
  fuse(step.program, kHopper);
  EXPECT_LT(plan_memory(step.program, kHopper).bytes_for(Purpose::activations), 20 * kGiB);
}

TEST(Fusion, LeavesOnlyProductsNormsAndAttentionOnHopper) {
  Step step(gpt2_124m(), Precision::bf16, 8, 4096);
  fuse(step.program, kHopper);
  for (const char* name : {"add", "activate", "activate_backward", "derive", "cross_entropy"})
    EXPECT_EQ(step.count(name), 0) << name;
  EXPECT_EQ(step.count("head_gradient"), 2);
}

TEST(Fusion, MovesNormsIntoProductsThatFillTheGpu) {
  for (const Precision precision : {Precision::bf16, Precision::fp8}) {
    Step step(gpt2_124m(), precision, 64, 8192);
    if (precision == Precision::fp8) use_fp8(step.program, step.parameters);
    fuse(step.program, kHopper);
    // All but the one after the embedding, and backward the one after the head.
    EXPECT_EQ(step.count("matmul_norm"), 24);
    EXPECT_EQ(step.count("matmul_norm_backward"), 24);
    const int64_t whole = plan_memory(step.program, kHopper).bytes_for(Purpose::activations);
    recompute(step.program, step.program.routines[0].ops, Recompute::full);
    EXPECT_EQ(step.count("matmul_norm"), 24);
    EXPECT_EQ(step.count("norm_again"), precision == Precision::fp8 ? 24 : 23);  // the head's transposed input too
    EXPECT_LT(plan_memory(step.program, kHopper).bytes_for(Purpose::activations), whole / 3);
  }
}

ModelConfig two_layers_of(const char* preset) {
  ModelConfig config = named_model(preset);
  config.layers = 2;
  config.context = 2048;
  return completed(config);
}

// Whether each temporary is written before it is read, or else by the op that reads it.
bool reads_only_what_was_written(const Step& step) {
  std::set<int32_t> written;
  return std::ranges::all_of(step.ops(), [&](const Op& op) {
    for (const Tensor& output : op.outputs()) written.insert(output.buffer);
    return std::ranges::all_of(
        op.inputs(), [&](const Tensor& t) { return !step.program.is_temporary(t) || written.contains(t.buffer); });
  });
}

TEST(Fusion, MovesRopeIntoTheProductBeforeIt) {
  for (const Precision precision : {Precision::bf16, Precision::fp8}) {
    for (const bool qk_norm : {false, true}) {
      ModelConfig config = two_layers_of("qwen3-0.6b");
      config.qk_norm = qk_norm;
      Step step(config, precision, 8, 8192);
      if (precision == Precision::fp8) use_fp8(step.program, step.parameters);
      fuse(step.program, kHopper);
      EXPECT_EQ(step.count("rotary"), 0);
      EXPECT_EQ(step.count("matmul_rotary"), 2);
      for (const Op& op : step.ops()) {
        const auto* both = op.as<MatmulRotary>();
        EXPECT_TRUE(both == nullptr || static_cast<bool>(both->product.out) == qk_norm) << "only the norm reads it";
      }
    }
  }
}

TEST(Fusion, TakesAttentionsDotsInTheProductBeforeIt) {
  for (const Precision precision : {Precision::bf16, Precision::fp8}) {
    for (const char* preset : {"gpt2-1558m", "qwen3-0.6b"}) {
      SCOPED_TRACE(preset);
      Step step(two_layers_of(preset), precision, 19, 8192);
      if (precision == Precision::fp8) use_fp8(step.program, step.parameters);
      fuse(step.program, kHopper);
      EXPECT_EQ(step.count("matmul_dots"), 2);
      recompute(step.program, step.program.routines[0].ops, Recompute::full);
      EXPECT_TRUE(reads_only_what_was_written(step));
    }
  }
}

TEST(Recomputation, RepeatsRopeAloneUnlessItIsFull) {
  for (const Recompute level : {Recompute::selective, Recompute::full}) {
    Step step(two_layers_of("qwen3-0.6b"), Precision::bf16, 8, 8192);
    fuse(step.program, kHopper);
    recompute(step.program, step.program.routines[0].ops, level);
    EXPECT_EQ(step.count("matmul_rotary"), level == Recompute::full ? 4 : 2);
    EXPECT_EQ(step.count("rotary"), level == Recompute::full ? 0 : 2);
    EXPECT_TRUE(reads_only_what_was_written(step));
  }
}

TEST(Recomputation, RepeatsAProductWithTheNormThatFollowsIt) {
  Step step(completed({.family = "gemma3", .layers = 2, .width = 768, .vocab = 256, .context = 2048, .heads = 6}),
            Precision::bf16, 16, 8192);
  fuse(step.program, kHopper);
  const int64_t forward = step.count("matmul_norm");
  ASSERT_GT(forward, 0);
  recompute(step.program, step.program.routines[0].ops, Recompute::full);
  EXPECT_EQ(step.count("matmul_norm"), 2 * forward);
  EXPECT_TRUE(reads_only_what_was_written(step));
}

TEST(SlowPaths, AreNamedForEachKindOfGpu) {
  using testing::ElementsAre, testing::HasSubstr, testing::IsEmpty;
  const auto reasons = [](const cuda::Abilities& gpu, Precision precision, int64_t head_size = 64) {
    const Step step(
        completed({.family = "llama", .layers = 1, .width = 4 * head_size, .vocab = 256, .context = 64, .heads = 4}),
        precision, 1, 64);
    std::set<std::string> found;
    for (const Op& op : step.ops()) found.insert(cuda::CudaTarget(gpu).why_slow(op, precision));
    found.erase("");
    return found;
  };
  const auto without_wgmma = [](int capability) { return cuda::Abilities{capability, 100, false}; };
  EXPECT_THAT(reasons({}, Precision::bf16), IsEmpty());
  EXPECT_THAT(reasons({}, Precision::bf16, 96), IsEmpty());
  EXPECT_THAT(reasons({}, Precision::bf16, 80), ElementsAre(HasSubstr("pads heads of 80 to 128")));
  EXPECT_THAT(reasons({}, Precision::bf16, 120), ElementsAre(HasSubstr("RoPE loads one element at a time")));
  EXPECT_THAT(reasons({}, Precision::tf32), ElementsAre(HasSubstr("need --precision bf16 or fp16")));
  EXPECT_THAT(reasons(without_wgmma(90), Precision::bf16), ElementsAre(HasSubstr("no code for sm_90a")));
  EXPECT_THAT(reasons(without_wgmma(86), Precision::bf16), IsEmpty());
  EXPECT_THAT(reasons(without_wgmma(86), Precision::bf16, 32), ElementsAre(HasSubstr("pads heads of 32 to 64")));
  EXPECT_THAT(reasons(without_wgmma(75), Precision::fp32),
              ElementsAre(HasSubstr("which need --precision fp16"), HasSubstr("need an Ampere or later GPU")));
  EXPECT_THAT(reasons(without_wgmma(61), Precision::fp32), ElementsAre(HasSubstr("need an Ampere or later GPU")));
}

TEST(Fusion, AsksTheTarget) {
  Step step(gpt2_124m(), Precision::fp16, 8, 4096);
  const size_t recorded = step.ops().size();
  fuse(step.program, Target{});
  EXPECT_EQ(step.ops().size(), recorded);
  fuse(step.program, kTuring);
  EXPECT_EQ(step.count("add"), 0);
  EXPECT_EQ(step.count("activate"), 12);
  EXPECT_EQ(step.count("cross_entropy"), 2);
}

TEST(Fusion, LeavesOnlyTheRoundingOfHeadsInATernaryModel) {
  const ModelConfig config =
      completed({.family = "rwkvx", .layers = 3, .width = 128, .vocab = 256, .context = 64, .ternary = true});
  Step step(config, Precision::bf16, 2, 128);
  fuse(step.program, kHopper);
  EXPECT_EQ(step.count("quantise_rows"), 4);
  EXPECT_EQ(step.count("matmul_quantise"), 4);
  EXPECT_EQ(step.count("matmul_quantise_backward"), 4);

  Step older(config, Precision::fp16, 2, 128);
  fuse(older.program, kTuring);
  std::map<Activation, int> roundings;
  for (const Op& op : older.ops()) {
    if (const auto* quantise = op.as<QuantiseRows>()) ++roundings[quantise->activation];
  }
  EXPECT_THAT(roundings, testing::ElementsAre(testing::Pair(Activation::none, 4), testing::Pair(Activation::relu2, 4)));
}

TEST(Fp8, TakesEveryProductAndLeavesQuantisingToTheProducers) {
  Step step(gpt2_124m(), Precision::fp8, 8, 8192);
  use_fp8(step.program, step.parameters);
  fuse(step.program, kHopper);
  std::set<int32_t> written;
  for (const Op& op : step.ops()) {
    if (const auto* product = op.as<Matmul>()) {
      EXPECT_TRUE(is_fp8(product->a.dtype) && is_fp8(product->b.dtype) && product->transpose_b &&
                  !product->transpose_a);
      EXPECT_TRUE(written.contains(product->a.buffer) && written.contains(product->b.buffer));
    }
    if (const auto* derive = op.as<Derive>()) {
      EXPECT_NE(step.parameters.owner(derive->in), nullptr) << "an activation has a pass of its own";
    }
    for (const Tensor& output : op.outputs()) written.insert(output.buffer);
  }
  EXPECT_EQ(step.count("logit_gradient"), 1);
}

TEST(Fp8, KeepsItsUnitWhenNothingUsefulWasMeasured) {
  for (const float maximum : {0.0F, INFINITY, NAN}) {
    Fp8Scale scale{3, maximum};
    rescale(scale, Fp8Operand::input);
    EXPECT_EQ(scale.unit, 3);
    EXPECT_EQ(scale.maximum, 0);
  }
  Fp8Scale scale{3, 896};
  rescale(scale, Fp8Operand::weight);
  EXPECT_EQ(scale.unit, 2);
}

TEST(StepResult, ClipsSkipsAndAdaptsTheLossScale) {
  StepResult result{.loss_sum = 1, .square_sum = 64 * 25, .loss_scale = 8};
  settle_step(result, 2, true);
  EXPECT_EQ(result.grad_norm, 5);
  EXPECT_FLOAT_EQ(result.grad_factor, 0.05F);
  EXPECT_EQ(result.skip, 0);
  for (int i = 1; i < kStepsBeforeLossScaleGrows; ++i) settle_step(result, 0, true);
  EXPECT_EQ(result.grad_factor, 0.125F);
  EXPECT_EQ(result.loss_scale, 16);
  result.square_sum = NAN;
  settle_step(result, 2, true);
  EXPECT_EQ(result.skip, 1);
  EXPECT_EQ(result.loss_scale, 8);
}

}  // namespace
}  // namespace lmsmith
