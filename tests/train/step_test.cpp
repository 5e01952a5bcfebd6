// The engine's parts, below the command line.
#include <cmath>
#include <numeric>

#include "backends/open.h"
#include "infer/inference.h"
#include "ops/fused/weight_gradients.h"
#include "ops/update.h"
#include "support/testing.h"
#include "train/checkpoint/checkpoint.h"
#include "train/config/saved_settings.h"
#include "train/config/settings.h"
#include "train/log/monitor.h"
#include "train/loop/train_step.h"
#include "train/plan/fit.h"
#include "train/plan/footprint.h"
#include "train/plan/step_cost.h"

namespace lmsmith {
namespace {

using testing::HasSubstr;

ModelConfig tiny(const std::string& family) {
  return completed({.family = family, .layers = 2, .width = 16, .vocab = 50, .context = 40, .heads = 2});
}

// Unlike the initial ones, these leave no layer at zero.
void wavy_weights(const Parameter& parameter, float* values) {
  for (int64_t i = 0; i < parameter.size(); ++i)
    values[i] = 0.4F * std::sin(static_cast<float>(i * i % 1009 + parameter.id));
}

float loss_of(std::span<const float> logits, Token target) {
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit);
  return static_cast<float>(std::log(sum)) - logits[target];
}

void expect_decoding_to_match_scoring(const std::string& name) {
  const Device device = open_device({.device = name, .threads = 1, .precision = "fp32"});
  std::vector<Token> text(62);
  for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<Token>(i * i % 47);
  for (const char* family : {"gpt2", "llama", "speedrun"}) {
    Inference inference(device, tiny(family), wavy_weights, {.length = 40, .sequences = 1, .capacity = 40});
    const auto losses_from = [&](int64_t first) {
      const Batch::Rows rows = inference.scorer().start().add(1);
      std::copy_n(text.begin() + first, 40, rows.tokens.begin());
      std::copy_n(text.begin() + first + 1, 40, rows.targets.begin());
      const std::span<const float> losses = inference.scorer().run();
      return std::vector(losses.begin(), losses.end());
    };
    Decoder& decoder = inference.decoder();
    const auto decoded = [&](size_t from, size_t to) {
      return loss_of(decoder.read(std::span(text).subspan(from, to - from)), text[to]);
    };
    EXPECT_NEAR(decoded(0, 23), losses_from(0)[22], 1e-4) << family;
    for (size_t at = 23; at < 40; ++at) EXPECT_NEAR(decoded(at, at + 1), losses_from(0)[at], 1e-4) << family;
    EXPECT_FALSE(decoder.has_slid());
    EXPECT_NEAR(decoded(40, 41), losses_from(21)[19], 1e-4) << family << " keeps the newer half";
    decoder.reset();
    EXPECT_NEAR(decoded(0, 60), losses_from(20)[39], 1e-4) << family << " reads the end of a long prompt";
  }
}

TEST(Decoder, MatchesScoringOnTheReference) { expect_decoding_to_match_scoring("reference"); }
TEST(Decoder, MatchesScoringOnTheCpu) { expect_decoding_to_match_scoring("cpu"); }
TEST(Decoder, MatchesScoringOnCuda) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU";
  expect_decoding_to_match_scoring("cuda");
}

TEST(TrainStep, AVetoLeavesTheWeightsAndTheCountAlone) {
  const std::unique_ptr<Backend> backend = open_backend("reference");
  TrainStep step(*backend, fit_step({.model = tiny("gpt2"), .seq = 4, .batch = 2}, {}, *backend));
  step.load(wavy_weights);
  const auto loss_with = [&](bool veto) {
    return step
        .run({.rate = 0.01,
              .counted_tokens = 8,
              .fill =
                  [](int64_t, int64_t count, Batch& batch) {
                    const Batch::Rows rows = batch.add(count);
                    std::iota(rows.tokens.begin(), rows.tokens.end(), 0);
                    std::iota(rows.targets.begin(), rows.targets.end(), 1);
                  },
              .veto = [&](const StepOutcome& outcome) { return veto && outcome.grad_norm > 0; }})
        .loss;
  };
  const float first = loss_with(true);
  EXPECT_EQ(step.counters().updates, 0);
  EXPECT_EQ(loss_with(false), first);
  EXPECT_LT(loss_with(false), first);
  EXPECT_EQ(step.counters().updates, 2);
}

StepConfig preset(const char* name, Precision precision, int64_t batch) {
  return {.model = completed(named_model(name)), .precision = precision, .seq = 1024, .batch = batch};
}

TEST(StepCost, CountsSixOperationsAWeightAndCausalAttention) {
  EXPECT_EQ(training_flops_per_token(preset("gpt2-124m", Precision::bf16, 1)),
            6.0 * (12 * 12 * 768 * 768 + 50304 * 768) + 6.0 * 12 * 768 * 1024);
}

TEST(Freezing, LeavesOnlyWorkingWeightsAndEndsTheBackwardPass) {
  StepConfig config = preset("gpt2-124m", Precision::bf16, 8);
  config.frozen = {"*_embd.*", "blk.?.*", "blk.10.*"};
  const StepProgram step = build_step_program(config, {8, 8192}, *assumed_cuda_target());
  const auto all = static_cast<double>(step.layout.parameters.count());
  const double trained = 12 * 768 * 768 + 15 * 768;
  EXPECT_EQ(step.layout.parameters.trainable_count(), trained);
  EXPECT_NEAR(step.memory.bytes_for(Purpose::weights), 2 * all + 4 * trained, kMiB);
  EXPECT_NEAR(step.memory.bytes_for(Purpose::gradients), 4 * trained, kMiB);
  EXPECT_NEAR(step.memory.bytes_for(Purpose::optimizer), 8 * trained, kMiB);

  const Ops& ops = step.program.routines[step.layout.pass_for({}).routine].ops;
  EXPECT_EQ(std::ranges::count(ops, "attention_backward", &Op::name), 1);
  EXPECT_EQ(std::ranges::count(ops, "embed_backward", &Op::name), 0);
  EXPECT_EQ(std::ranges::count(ops, "head_gradient", &Op::name), 1);
}

// The floats of the gradients that the clipping reads, and those whose squares the last pass has summed for it.
std::pair<int64_t, int64_t> read_and_measured(const StepProgram& step) {
  int64_t read = 0;
  int64_t measured = 0;
  for (const Op& op : step.program.routines[step.layout.routines.clip].ops) {
    if (op.reads(step.layout.parameters.gradients)) read += op.as<Reduce>()->in.size();
  }
  for (const Op& op : step.program.routines[step.layout.routines.passes.back().routine].ops) {
    if (op.as<WeightGradients>() == nullptr) continue;
    for (const auto& [product, squares] : op.as<WeightGradients>()->members)
      measured += squares ? product.out.size() : 0;
  }
  return {read, measured};
}

TEST(ShortPasses, GroupWeightGradientsAndCountEachOnceInTheNorm) {
  StepConfig config = preset("gpt2-124m", Precision::bf16, 8);
  config.seq = 64;
  const int64_t all = config.parameters().flat_size();
  const int64_t of_blocks = int64_t{12} * 12 * 768 * 768;
  for (const Strategy& strategy : {Strategy{4, 256}, {4, 256, Recompute::full, Offload::weights}}) {
    const StepProgram step = build_step_program(config, strategy, *assumed_cuda_target());
    const Ops& ops = step.program.routines[step.layout.pass_for({}).routine].ops;
    EXPECT_EQ(std::ranges::count(ops, "weight_gradients", &Op::name), 4);
    EXPECT_EQ(read_and_measured(step), std::pair(all - of_blocks, of_blocks));
  }
  config.sharing = Sharing::of(0, 2, 0);
  EXPECT_EQ(read_and_measured(build_step_program(config, {4, 256}, *assumed_cuda_target())),
            std::pair(all / 2, int64_t{0}));  // each rank reads its share of the sum
  const StepConfig longer = preset("gpt2-124m", Precision::bf16, 8);
  EXPECT_EQ(read_and_measured(build_step_program(longer, {8, 8192}, *assumed_cuda_target())),
            std::pair(all, int64_t{0}));
}

TEST(Fit, SmallCardsHoldThePresets) {
  const std::pair<StepConfig, int64_t> cases[] = {{preset("gpt2-124m", Precision::fp32, 4), 4},
                                                  {preset("gpt2-124m", Precision::bf16, 512), 3},
                                                  {preset("gpt2-774m", Precision::bf16, 256), 7},
                                                  {preset("gpt2-1558m", Precision::bf16, 256), 11}};
  for (const auto& [config, gibibytes] : cases) {
    const Budget budget = Budget::of_another_gpu(gibibytes * kGiB, nullptr);
    const StepProgram step = fit_step(config, {}, budget, *assumed_cuda_target());
    EXPECT_LE(step.memory.device_bytes + budget.reserve, gibibytes * kGiB);
  }
}

// On an H100, 48 such layers took 39 MiB beyond their buffers, and one layer 4.
TEST(Fit, ADeepModelKeepsRoomForItsGraphs) {
  const Budget budget = Budget::of_another_gpu(8 * kGiB, nullptr);
  const auto for_graphs = [&](int64_t layers) {
    const StepConfig config{.model = completed({"rwkvx", layers, 64, 256, 64}), .seq = 64, .batch = 2};
    const StepProgram step = build_step_program(config, {1, 64}, *assumed_cuda_target());
    return peak_bytes(step, budget) - budget.reserve - step.memory.device_bytes;
  };
  EXPECT_LT(for_graphs(2), 4 * kMiB);
  EXPECT_GT(for_graphs(48), 20 * kMiB);
}

TEST(Fit, SavesNothingWhereThereIsRoom) {
  const Budget budget = Budget::of_another_gpu(80 * kGiB, nullptr);
  for (const auto& [batch, micro_batch] : {std::pair(512, 64), {100, 50}, {67, 34}, {3, 3}}) {
    const Strategy chosen = fit_step(preset("gpt2-124m", Precision::bf16, batch), {}, budget, Target()).layout.strategy;
    EXPECT_EQ(chosen.micro_batch, micro_batch);
    EXPECT_EQ(chosen.recompute, Recompute::none);
    EXPECT_EQ(chosen.offload, Offload::none);
  }
}

TEST(Fit, MemoryThatNoLargerPassCanUseGoesToTheHead) {
  const StepConfig config = preset("gpt2-1558m", Precision::bf16, 128);
  const Budget budget = Budget::of_another_gpu(72 * kGiB, nullptr);
  const StepProgram step = fit_step(config, {}, budget, *assumed_cuda_target());
  EXPECT_TRUE(fits(step, budget));
  EXPECT_EQ(step.layout.strategy.micro_batch, 19);
  EXPECT_EQ(step.layout.strategy.head_chunk, 19 * 1024);
}

TEST(Fit, OneLongExampleCostsTheOthersNothing) {
  StepConfig config = preset("gpt2-124m", Precision::bf16, 8);
  config.model = completed({"llama", 8, 1024, 32000, 32768});
  config.seq = 32768;
  for (int64_t i = 0; i < 8 * 32; ++i) config.workload.sample.push_back({100 + i * i % 500, 100, 1});
  config.workload.largest = {32768, 32768, 1};
  const Budget budget = Budget::of_another_gpu(7 * kGiB, nullptr);
  const StepProgram step = fit_step(config, {}, budget, *assumed_cuda_target());
  EXPECT_TRUE(fits(step, budget));
  EXPECT_EQ(step.layout.strategy.recompute, Recompute::none);
  EXPECT_EQ(step.layout.strategy.offload, Offload::none);
  EXPECT_EQ(step.layout.passes(), 1);
  for (const PassRoutine& pass : step.layout.routines.passes) EXPECT_TRUE(pass.per_step == 0 || pass.fill > 0.85);
}

TEST(Fit, RoundsTheRowsOfAPassUpForTheGpusGemms) {
  StepConfig config = preset("gpt2-124m", Precision::bf16, 3);
  config.seq = 1001;
  EXPECT_EQ(build_step_program(config, {3, 4096}, *assumed_cuda_target()).layout.pass_for({}).batch.rows(), 3008);
}

TEST(Fit, TheFirstPassTakesWhatTheOthersLeaveOver) {
  const StepProgram step = build_step_program(preset("gpt2-124m", Precision::bf16, 8), {3, 4096}, Target());
  EXPECT_EQ(step.layout.passes(), 3);
  EXPECT_EQ(step.layout.pass_for({}).batch.rows(), 2 * 1024);
  EXPECT_EQ(step.layout.pass_for({.accumulates = true}).batch.rows(), 3 * 1024);
}

TEST(Fit, EachLevelOfRecomputationKeepsLess) {
  for (const char* family : {"gpt2", "llama", "speedrun"}) {
    const StepConfig config{.model = completed({family, 24, 256, 256, 512}), .seq = 512, .batch = 8};
    const auto bytes = [&](Recompute level) {
      return build_step_program(config, {8, 512, level}, *assumed_cuda_target()).memory.bytes_for(Purpose::activations);
    };
    EXPECT_LT(bytes(Recompute::selective), bytes(Recompute::none) * 3 / 4) << family;
    EXPECT_LT(bytes(Recompute::full), bytes(Recompute::none) / 5) << family;
  }
}

TEST(Fit, AdaptersRepeatOnlyTheProductsThatThereIsNoRoomFor) {
  StepConfig config{
      .model = completed({"llama", 12, 1024, 256, 2048}), .precision = Precision::bf16, .seq = 2048, .batch = 1};
  config.lora = {.rank = 8, .alpha = 8, .modules = target_modules(config.model)};
  const auto target = assumed_cuda_target();
  const auto activations_within = [&](int64_t bytes) {
    const Budget budget = Budget::of_another_gpu(bytes, nullptr);
    const StepProgram step = fit_step(config, {.recompute = Recompute::selective}, budget, *target);
    EXPECT_LE(peak_bytes(step, budget), bytes);
    return std::ranges::count_if(step.program.routines.front().ops, [](const Op& op) {
      return op.as<Matmul>() != nullptr && op.as<Matmul>()->activates();
    });
  };
  EXPECT_EQ(activations_within(8 * kGiB), 24);  // as asked, though there is room for all
  const StepProgram least = build_step_program(config, {1, 2048, Recompute::selective}, *target);
  const int64_t some = activations_within(peak_bytes(least, Budget::of_another_gpu(8 * kGiB, nullptr)) + 200 * kMiB);
  EXPECT_GT(some, 12);
  EXPECT_LT(some, 22);
}

TEST(Fit, ARefusalNamesWhatWouldFit) {
  const StepConfig config = preset("gpt2-124m", Precision::fp32, 4);
  Budget budget = Budget::of_another_gpu(1200 * kMiB, nullptr);
  const auto fit = [&] { fit_step(config, {}, budget, Target()); };
  EXPECT_THAT(fit, Refuses("needs at least", "1.17 GiB", "--precision bf16", "--memory-limit"));
  budget.device = 2200 * kMiB;
  budget.host = 100 * kMiB;
  EXPECT_THAT(fit, Refuses("host has 100", "--opt sr4"));
}

TEST(Defaults, GrowWithTheDataAndTheDevice) {
  const auto width_for = [](bool gpu, int64_t vocab, int64_t tokens) {
    return choose_model({}, {gpu, vocab, tokens}).width;
  };
  EXPECT_LT(width_for(true, 256, 10'000), width_for(true, 256, 1'000'000));
  EXPECT_LT(width_for(true, 256, 1'000'000), width_for(true, 256, 100'000'000));
  EXPECT_LT(width_for(false, 50257, 10'000'000'000), width_for(true, 50257, 10'000'000'000));
}

TEST(Defaults, Gpt2KeepsItsOwnRecipeAndTheOptimizerChangesNoSize) {
  const Situation situation{.gpu = true, .vocab = 50257, .tokens = 100'000'000};
  const auto resolved = [&](const TrainOptions& request) {
    StepConfig step{.model = choose_model(request, situation)};
    step.optimizer = choose_optimizer(request, step.model);
    step.seq = choose_seq(request, step.model, situation);
    step.batch = choose_batch(request, step, situation, situation.tokens / step.seq);
    const Schedule schedule = choose_schedule(request, step, situation, situation.tokens / step.seq);
    return SavedSettings(request, {.schedule = schedule, .step = step}).flags();
  };
  const TrainOptions gpt2 = resolved({.model = "gpt2-124m"});
  EXPECT_EQ(std::tie(gpt2.opt, gpt2.schedule, gpt2.lr, gpt2.weight_decay), std::tuple("adamw", "cosine", 6e-4, 0.1));
  const TrainOptions usual = resolved({});
  EXPECT_EQ(std::tie(usual.opt, usual.schedule, usual.qk_norm), std::tuple("muon", "trapezoid", true));
  EXPECT_EQ(std::tie(usual.beta1, usual.beta2, usual.embedding_lr_scale), std::tuple(0.5, 0.99, 20.0));
  const TrainOptions adamw = resolved({.opt = "adamw"});
  EXPECT_EQ(std::tie(adamw.beta1, adamw.beta2), std::tuple(0.9, 0.95));
  EXPECT_EQ(std::tie(adamw.batch, adamw.seq, adamw.steps), std::tie(usual.batch, usual.seq, usual.steps));
}

TEST(ConfigFile, ReadsWhatItWritesAndWhatEditorsSave) {
  const TempFolder folder;
  const TrainOptions options{
      .data = {"é \"a\"\\\n.txt", "b"}, .raw = true, .steps = 7, .lr = 1e30, .clip = 1e-20, .seed = INT64_MAX};
  const std::string text = config_file_text(options);
  const TrainOptions back = read_config_file(folder.write("a.toml", text));
  EXPECT_EQ(back.data, options.data);
  EXPECT_EQ(config_file_text(back), text);

  const TrainOptions saved = read_config_file(
      folder.write("b.TOML", "\xEF\xBB\xBF# note\r\n\r\ndata = 'x y'\r\nmicro_batch = 2\r\ntokens = 1e9"));
  EXPECT_EQ(saved.data, std::vector<std::string>{"x y"});
  EXPECT_EQ(saved.micro_batch, 2);
  EXPECT_EQ(saved.tokens, 1'000'000'000);
}

TEST(ConfigFile, RefusesFaultsByLine) {
  const TempFolder folder;
  std::string dotted;
  for (int i = 0; i < 100'000; ++i) dotted += "a.";
  const std::pair<std::string, const char*> cases[] = {
      {"steps = 1\nsteps = 2", "line 2"},
      {"\n\nlr = \"fast\"", "line 3: lr takes a number"},
      {"lr = nan", "takes a number"},
      {"steps = 1.5", "whole number"},
      {"batch = -1", "line 1: --batch is -1"},
      {"data = [1]", "data takes text in quotes"},
      {"[train]\nsteps = 1", "in no section"},
      {"val-every = 1\nval_every = 2", "twice"},
      {"[[[steps]]]", "line 1 is nested"},
      {"data = 1[\"é\"]", "line 1 is not TOML"},
      {"out = 2000-01-01 0,", "line 1 is not TOML"},
      {"data = [}", "line 1 is not TOML"},
      {"data = \"\"\"\\\né\"\"\"", "line 1 is not TOML"},
      {"data = 'a.b' # it's\n\"\\\"\".b = 1", "line 2 is nested"},
      {"model = gpt2", "line 1 is not TOML"},
      {"données = 1", "line 1 is not TOML"},
      {"steps = 1é", "line 1 is not TOML"},
      {"\"шаги\" = 1", "шаги is not a setting"},
      {"data = テキスト", "line 1 is not TOML"},
      {std::string("\xFF\xFEx\0=\0\x31\0", 8), "x is not a setting"},
      {"data = " + std::string(100'000, '['), "line 1"},
      {dotted + "a = 1", "nested"},
  };
  for (const auto& [text, cause] : cases) {
    const fs::path path = folder.write("bad.toml", text);
    EXPECT_THAT([&] { read_config_file(path); }, Refuses("bad.toml", cause));
  }
}

TEST(Progress, ComesBackAndRefusesWhatAFieldCannotHold) {
  const TempFolder folder;
  save_progress(folder.path(), {.step = 7, .loss = 0.1, .data_fingerprint = UINT64_MAX});
  const Progress back = load_progress(folder.path());
  EXPECT_EQ(std::tie(back.step, back.loss, back.val_loss, back.data_fingerprint),
            std::tuple(7, 0.1, std::nullopt, UINT64_MAX));
  const std::string text = read_file(folder / "progress.json");
  for (const char* step : {"-7", "7.5", "1e30", "9223372036854775808", "null", "\"7\""}) {
    folder.write("progress.json", std::string(text).replace(text.find("\"step\": 7") + 8, 1, step));
    EXPECT_THAT([&] { load_progress(folder.path()); }, Refuses("progress.json", "\"step\"")) << step;
  }
}

TEST(Monitor, WarnsOnlyOfStepsFarSlowerThanExpected) {
  const StepTimes times{.expected_seconds = 0.5, .gpu = true};
  EXPECT_FALSE(slowness_warning(times, 1.5));
  EXPECT_THAT(slowness_warning(times, 49).value_or(""),
              testing::AllOf(HasSubstr("98 times"), HasSubstr("--memory-limit")));
}

}  // namespace
}  // namespace lmsmith
