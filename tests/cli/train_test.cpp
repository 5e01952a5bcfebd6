// What `train` computes, and what it refuses.
#include "commands.h"
#include "support/regex.h"

namespace lmsmith {
namespace {

using Training = OnDevice;

bool holds_finite_floats(const fs::path& safetensors) {
  const std::string bytes = read_file(safetensors);
  size_t header = 0;
  std::memcpy(&header, bytes.data(), sizeof header);
  std::vector<float> values((bytes.size() - sizeof header - header) / sizeof(float));
  std::memcpy(values.data(), &bytes[sizeof header + header], values.size() * sizeof(float));
  return !values.empty() && std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

TEST_P(Training, GivesTheReferencesLossesAtEveryMicroBatch) {
  for (const std::string family : kFamilies) {
    const std::string flags = model_flags(family) + "--batch 5 --seq 16 --dropout 0.1 ";
    train(family, flags + "--device reference");
    EXPECT_LT(metric(family).back(), metric(family).front() - 0.3);
    for (const int micro_batch : {1, 2, 5}) {
      const std::string out = fmt::format("{}-{}", family, micro_batch);
      train(out, here(flags + fmt::format("--micro-batch {} --head-chunk 24", micro_batch)));
      expect_close(out, family, 1e-4);
      EXPECT_EQ(metric(out, "tokens").back(), 20 * 5 * 16);
    }
  }
}

TEST_P(Training, MatchesTheReferenceOnOddShapes) {
  for (const std::string family : kFamilies) {
    for (const int seq : {1, 7, 33, 257}) {
      const std::string flags = fmt::format(
          "--width 30 --heads 3 {} --seq {} --batch 3 --vocab 259 --steps 2 --val-tokens 1 ", model_flags(family), seq);
      const std::string out = family + std::to_string(seq);
      train(out + "-wanted", flags + "--device reference");
      train(out, here(flags));
      expect_close(out, out + "-wanted", 1e-4);
    }
  }
}

TEST_P(Training, RecomputationAndOffloadChangeNoBit) {
  int count = 0;
  for (const std::string flags : {"--precision fp32", "--precision bf16 --dropout 0.1 --width 128",
                                  "--precision bf16 --model llama --qk-norm", "--precision bf16 --model speedrun"}) {
    const std::string common = here(flags + " --micro-batch 2 --steps 4 ");
    const std::string plain = std::to_string(count++);
    train(plain, common);
    for (const char* saving : {"--recompute selective --offload optimizer", "--recompute full --offload all",
                               "--offload gradients", "--recompute full --offload weights"}) {
      const std::string out = std::to_string(count++);
      train(out, common + saving);
      expect_same_bits(out, plain, 4);
    }
  }
}

TEST_P(Training, AveragesOverTheCountedTokensOfTheWholeStep) {
  folder_.write("pairs.jsonl", R"({"prompt": "a long, long prompt", "completion": "x"})"
                               "\n"
                               R"({"prompt": "b", "completion": "nineteen characters"})");
  train("1", here("--data pairs.jsonl --val-fraction 0 --batch 2 --steps 3 --micro-batch 1"));
  train("2", here("--data pairs.jsonl --val-fraction 0 --batch 2 --steps 3 --micro-batch 2"));
  expect_close("1", "2", 1e-5);
  EXPECT_THAT(metric("1", "grad_norm"), testing::Pointwise(testing::DoubleNear(1e-4), metric("2", "grad_norm")));
  EXPECT_EQ(metric("1", "tokens").front(), 20 + 20);
  EXPECT_NEAR(metric("1").front(), std::log(256), 0.2);
}

TEST_P(Training, StopsWhenItDivergesAndSavesNoBadWeights) {
  for (const std::string steps : {"2", "50"}) {
    const Outcome outcome =
        train(steps, here("--lr 1e30 --clip 0 --warmup 0 --save-every 1 --keep 0 --steps " + steps), 1);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("error:"), HasSubstr("from step 2"), HasSubstr("--lr")));
    EXPECT_EQ(names_in(steps + "/checkpoints"), std::vector<std::string>{"step-00000001"});
    EXPECT_LE(metric(steps).size(), 11);
  }
}

TEST_P(Training, NoFamilySavesAWeightThatIsNotFinite) {
  for (const std::string family : kFamilies) {
    for (const std::string optimizer : {"adamw", "muon", "sr4"}) {
      const std::string out = family + optimizer;
      // A soft cap can hide a smaller rate, since it passes no gradient once it saturates.
      const std::string flags = "--lr 1e38 --clip 0 --warmup 0 --save-every 1 --keep 0 --steps 50 --opt " + optimizer;
      EXPECT_THAT(train(out, here(model_flags(family) + flags), 1).err, ContainsRegex("error: .*step [0-9]")) << out;
      for (const std::string& name : names_in(out + "/checkpoints"))
        EXPECT_TRUE(holds_finite_floats(folder_ / out / "checkpoints" / name / "model.safetensors")) << out << name;
    }
  }
}

TEST_P(Training, BenchAndProfileReportAStep) {
  const std::string flags = here("--model gpt2 --layers 2 --width 64 --seq 32 --batch 4 --micro-batch 2 --steps 2");
  const Json bench = run_json("bench " + flags);
  for (const char* key : {"tok_per_s", "ms_per_step", "mfu", "setup_s", "peak_device_bytes", "peak_host_bytes"}) {
    EXPECT_GT(bench.at(key).get<double>(), 0) << key;
  }
  EXPECT_NEAR(bench["tok_per_s"].get<double>() * bench["ms_per_step"].get<double>(), 1000 * 4 * 32, 1);

  const Json profile = run_json("profile --trace trace.json " + flags);
  std::map<std::string, size_t> calls;
  size_t total = 0;
  for (const Json& op : profile.at("ops")) {
    total += calls[op.at("name")] = op.at("calls");
    EXPECT_GT(op.at("floor_ms").get<double>(), 0) << op;
  }
  EXPECT_EQ(calls["attention"], 2 * 2);
  EXPECT_EQ(calls["clip"], 1);
  EXPECT_EQ(read_json(folder_ / "trace.json").at("traceEvents").size(), total);
}

LMSMITH_ON_EACH_DEVICE(Training);

TEST_F(Commands, TrainRefusesBadInputBeforeWritingAnything) {
  folder_.write("empty.txt", "");
  folder_.write("ten.txt", made_up_text(10));
  folder_.write("window.txt", made_up_text(32));
  folder_.write("typo.toml", "steps = 3\nlayer = 2\n");
  const std::vector<std::pair<const char*, std::vector<const char*>>> cases = {
      {"--data missing.txt", {"missing.txt"}},
      {"--data empty.txt", {"empty.txt"}},
      {"--data ten.txt --val-fraction 0", {"10", "33"}},
      {"--data window.txt --val-fraction 0", {"32", "33"}},
      {"--vocab 100", {"text.txt has the id 114 at token offset 0,", "100 ids"}},
      {"--width 30 --heads 4", {"--heads 4", "--width 30"}},
      {"--stesp 3", {"--stesp", "--steps"}},
      {"--steps 0", {"--steps", "1 or more"}},
      {"--steps ten", {"--steps", "ten"}},
      {"--lr nan", {"--lr", "nan"}},
      {"--lr", {"--lr"}},
      {"--dropout 1", {"--dropout"}},
      {"--epochs 2", {"--steps", "--epochs"}},
      {"--opt sgd", {"sgd", "adamw"}},
      {"--model bert", {"bert", "gpt2-124m"}},
      {"--precision fp4", {"fp4", "bf16"}},
      {"--precision fp16", {"cannot compute in fp16", "bf16"}},
      {"--device tpu", {"tpu", "cpu"}},
      {"--memory-limit 1MiB", {"1.0 MiB", "--memory-limit"}},
      {"--width 1000000 --heads 1000", {"needs at least", "--width"}},
      {"--config typo.toml", {"typo.toml line 2", "layer"}},
      {"--init nowhere", {"nowhere"}},
      {"--out text.txt/run", {"text.txt", "is a file"}},
  };
  for (const auto& [flags, parts] : cases) {
    const Outcome outcome = train("run", flags, 2);
    EXPECT_THAT(outcome.err, HasSubstr("error: ")) << flags;
    for (const char* part : parts) EXPECT_THAT(outcome.err, HasSubstr(part)) << flags;
    EXPECT_EQ(outcome.out, "") << flags;
    EXPECT_FALSE(fs::exists(folder_ / "run")) << flags;
  }
  EXPECT_THAT(run("train --out run", 2).err, HasSubstr("--data"));
  EXPECT_THAT(run("train --data text.txt", 2).err, HasSubstr("--out"));
  EXPECT_THAT(run("trian", 2).err, HasSubstr("trian"));
  if (!has_gpu()) {
    for (const char* flags : {"--device cuda", "--device auto --gpus 8"})
      EXPECT_THAT(train("run", flags, 2).err, HasSubstr("--device cpu")) << flags;
    EXPECT_FALSE(fs::exists(folder_ / "run"));
  }
}

TEST_F(Commands, ABadTokenDeepInALargeShardCostsNoEarlierStep) {
  constexpr int32_t kTokens = 70'000'000;  // too many to check at the start, though the file is mostly a hole
  std::array<int32_t, 256 + 300> start{20240520, 1, kTokens};
  start.back() = 50257;  // token 598, which step 5 is the first to read
  const fs::path shard = folder_.write("big.bin", {reinterpret_cast<const char*>(start.data()), sizeof start});
  fs::resize_file(shard, 1024 + int64_t{2} * kTokens);
  const Outcome outcome = train("run", "--data big.bin --no-shuffle --val-fraction 0 --width 4", 2);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("big.bin"), HasSubstr("50257"), HasSubstr("598")));
  EXPECT_EQ(metric("run").size(), 4);
  EXPECT_TRUE(fs::exists(checkpoint("run", 4)));
}

TEST_F(Commands, OnePassOfOverTwoBillionLogitsMatchesFourOnCuda) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU";
  folder_.write("long.txt", made_up_text(60000));
  const std::string flags =
      "--data long.txt --device cuda --precision bf16 --layers 1 --vocab 50257 --seq 1024 --batch 48 --steps 3 ";
  const std::string whole = training("one", flags + "--micro-batch 48 --head-chunk 49152");
  if (Process(folder_, whole + " --dry-run").finish().status == 2) GTEST_SKIP() << "the GPU is too small";
  run(whole);
  train("four", flags + "--micro-batch 12");
  expect_close("one", "four", 2e-3);
  EXPECT_THAT(metric("one", "grad_norm"), testing::Pointwise(testing::DoubleNear(0.02), metric("four", "grad_norm")));
}

class BlocksSharingSums : public Commands {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "there is no GPU";
  }

  void expect_tf32s_steps_and_the_same_bits_twice(const std::string& shape) {
    folder_.write("long.txt", made_up_text(60000));
    const std::string flags = fmt::format("--data long.txt --device cuda --layers 2 {} --steps 3 --precision ", shape);
    train("wanted", flags + "tf32");
    train("first", flags + "bf16");
    train("second", flags + "bf16");
    expect_same_bits("second", "first", 3);
    expect_close("first", "wanted", 5e-3);
    const std::vector<double> norms = metric("wanted", "grad_norm");
    EXPECT_THAT(metric("first", "grad_norm"), testing::Pointwise(testing::DoubleNear(0.01 * norms.at(0)), norms));
  }
};

// Many blocks add to each query's gradient here, and every one of them takes many jobs.
TEST_F(BlocksSharingSums, OfLongAttentionOnCuda) {
  expect_tf32s_steps_and_the_same_bits_twice("--model llama --width 256 --heads 4 --kv-heads 2 --seq 2112 --batch 24");
}

// On Hopper, the norms are in GEMMs whose clusters take each column in turn.
TEST_F(BlocksSharingSums, OfWideNormsOnCuda) {
  expect_tf32s_steps_and_the_same_bits_twice("--model gpt2 --width 1600 --heads 25 --seq 1024 --batch 14 --lr 1e-5");
}

TEST_F(Commands, OneWindowOfDataRepeatsAndIsNeverPadded) {
  folder_.write("window.txt", made_up_text(33));
  EXPECT_THAT(train("run", "--data window.txt --val-fraction 0 --steps 2").err, HasSubstr("repeats"));
  EXPECT_EQ(metric("run", "tokens").back(), 2 * 4 * 32);
}

TEST_F(Commands, EveryRateIsWithinThePeak) {
  for (const auto& [steps, warmup] : {std::pair(10, 0), {10, 10}, {10, 20}, {1, 0}}) {
    const std::string out = fmt::format("{}-{}", steps, warmup);
    const Outcome outcome = train(out, fmt::format("--lr 0.001 --steps {} --warmup {}", steps, warmup));
    EXPECT_THAT(metric(out, "lr"), testing::Each(AllOf(testing::Gt(0), testing::Le(0.001))));
    EXPECT_EQ(outcome.err.find("warning: --warmup") != std::string::npos, warmup > steps);
  }
}

TEST_F(Commands, TrainNeedsOnlyDataAndAFolder) {
  const Json result = run_json("train --data text.txt --out run --device cpu --tensorboard");
  EXPECT_TRUE(result.at("finished"));
  EXPECT_LT(result.at("best_val_loss").get<double>(), 1);
  EXPECT_EQ(result.at("best_val_loss"), std::ranges::min(metric("run", "val_loss")));
  EXPECT_THAT(names_in("run"), testing::ElementsAre("best", "checkpoints", "config.toml", "metrics.jsonl",
                                                    "samples.jsonl", "tensorboard"));
  // Which of the text's words a sample holds is chance.
  EXPECT_THAT(read_file(folder_ / "run/samples.jsonl"), ContainsRegex("(smith|forges|small|model) "));
}

TEST_F(Commands, TheNextCommandCanBePastedIntoAShell) {
  EXPECT_THAT(train("\"Zoë's run\"", "--stop-after 1").err, HasSubstr(R"(lmsmith train --out 'Zoë'\''s run')"));
  EXPECT_THAT(train("runs/plain").err, HasSubstr("lmsmith generate runs/plain --prompt TEXT\n"));
}

TEST_F(Commands, ARunsConfigRepeatsItAndTheCommandLineWins) {
  train("run", "--lr 0.002 --dropout 0.1");
  run("train --config run/config.toml --out again");
  expect_same_bits("again", "run");
  run("train --config run/config.toml --out short --tokens 384");
  EXPECT_EQ(metric("short").size(), 3);
}

TEST_F(Commands, ADryRunPlansForAnotherMachineAndWritesNothing) {
  const std::string plan = "train --dry-run --device cuda --model gpt2-124m --seq 1024 --batch 512 --out run ";
  const Json json = run_json(plan + "--memory-limit 3GiB");
  EXPECT_EQ(json.at("parameters"), 124439808);
  EXPECT_LE(json.at("device_bytes"), int64_t{3} << 30);
  EXPECT_GE(json.at("optimizer_bytes"), 8 * 124439808);
  EXPECT_FALSE(json.at("strategies").empty());
  EXPECT_THAT(run(plan + "--memory-limit 3GiB --micro-batch 64", 2).err,
              AllOf(HasSubstr("3.00 GiB"), HasSubstr("use --micro-batch")));
  EXPECT_THAT(names_in("."), testing::ElementsAre("text.txt"));
}

TEST_F(Commands, ThePlanNamesEachSlowKernelAndItsCause) {
  if (has_gpu()) GTEST_SKIP() << "the plan would be for this machine's GPU";
  const auto plan = [&](const std::string& flags) {
    return run("train --dry-run --device cuda --memory-limit 8GiB --layers 1 --seq 64 --batch 4 " + flags).out;
  };
  EXPECT_THAT(plan("--model llama --width 128"), testing::Not(HasSubstr("\nslow ")));
  EXPECT_THAT(plan("--model llama --width 128 --precision fp32"),
              AllOf(HasSubstr("slow       attention runs on the portable kernel"), HasSubstr("off the tensor cores")));
  EXPECT_THAT(plan("--model llama --width 512 --heads 1"), HasSubstr("heads of at most 256"));
  EXPECT_THAT(plan("--model gpt2 --width 100 --heads 1"),
              AllOf(HasSubstr("a head of 100"), HasSubstr("a side of 100")));
  EXPECT_THAT(plan("--model llama --width 128 --hidden 200 --precision fp8"), HasSubstr("200 stay in bf16"));
  EXPECT_THAT(plan("--model rwkv7 --width 64 --precision fp16"), HasSubstr("recurrence is off the tensor cores"));
}

TEST_F(Commands, HelpHasAnExampleForEachCommand) {
  for (const std::string command : {"train", "llmc", "report", "generate", "chat", "serve", "eval", "export", "prepare",
                                    "tokenize", "train-tokenizer", "bench", "profile", "doctor"}) {
    EXPECT_THAT(run("--help").out, HasSubstr("  " + command));
    EXPECT_THAT(run(command + " --help").out, HasSubstr("Example:\n  lmsmith " + command));
  }
}

}  // namespace
}  // namespace lmsmith
