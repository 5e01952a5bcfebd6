// What a run from --init takes from its model and tells the user, and the settings that are past a limit.
#include "commands.h"

namespace lmsmith {
namespace {

class Tuning : public Commands {
 protected:
  static constexpr const char* kHere = " --device cpu --precision fp32 --threads 1";

  void write_pairs(const std::string& name, const std::string& word, int count) const {
    std::string lines;
    for (int i = 0; i < count; ++i)
      lines += dump_json({{"prompt", fmt::format("{} {}:", word, i)}, {"completion", " the smith"}}) + "\n";
    folder_.write(name, lines);
  }

  void write_bare_shard(const std::string& name) const {
    const std::array<int32_t, 256 + 300> words{20240520, 1, 600};
    folder_.write(name, {reinterpret_cast<const char*>(words.data()), sizeof words});
  }
};

TEST_F(Tuning, AnotherTokenizerThanTheModelsOwnIsRefusedEverywhere) {
  run("train-tokenizer text.txt --vocab 270 --out own.json");
  train("base", "--steps 1 --tokenizer own.json");
  for (const std::string command :
       {"train --init base --data text.txt --steps 1 --out tuned", "eval base --data text.txt",
        "generate base --max-tokens 1", "export base --format hf --out hf"}) {
    EXPECT_THAT(run(command + " --tokenizer bytes", 2).err, HasSubstr("--tokenizer bytes has other tokens"));
    run(command + " --tokenizer own.json");
  }
  write_bare_shard("bare.bin");
  train("gpt2ish", "--data bare.bin --steps 1 --width 4 --batch 1 --val-fraction 0");
  EXPECT_THAT(run("train --init gpt2ish --data text.txt --steps 1 --out other --tokenizer bytes", 2).err,
              HasSubstr("GPT-2's"));
}

TEST_F(Tuning, AModelWithNoTokenizerNeedsOneForText) {
  train("base", "--steps 1 --vocab 300");
  for (const char* name : {"manifest.json", "tokenizer.json", "tokenizer_config.json"})
    fs::remove(folder_ / "base/best" / name);
  folder_.write("long.txt", made_up_text(900'000));
  for (const char* command : {"train --init base/best --out tuned", "eval base/best"})
    EXPECT_THAT(run(command + std::string(" --data long.txt"), 2).err, HasSubstr("--tokenizer"));
  run("train --init base/best --data text.txt --tokenizer bytes --steps 1 --out tuned");
}

TEST_F(Tuning, TakesThreeEpochsHoweverLongTheyTake) {
  write_pairs("pairs.jsonl", "question", 8000);
  const std::string plan =
      "train --dry-run --data pairs.jsonl --val-fraction 0 --model gpt2-124m --tokenizer bytes --seq 64";
  const Outcome outcome = run(plan + kHere + " --json");
  EXPECT_EQ(parse_json(outcome.out, "the plan").at("steps"), 3 * 8000 / 8);
  EXPECT_THAT(outcome.err, HasSubstr("duration   about"));
}

TEST_F(Tuning, ReportsTheLossItStartsFromAndRepliesToAHeldOutPrompt) {
  train("base", "--steps 2 --tokenizer bytes");
  write_pairs("pairs.jsonl", "seen", 8);
  write_pairs("held.jsonl", "held", 2);
  const double before = run_json(std::string("eval base --data held.jsonl") + kHere).at("loss");
  const Outcome outcome =
      run(std::string("train --init base --data pairs.jsonl --val held.jsonl --steps 2 --out tuned") + kHere);
  EXPECT_THAT(metric("tuned", "initial_val_loss"), testing::ElementsAre(testing::DoubleNear(before, 1e-5)));
  EXPECT_THAT(metric("tuned", "step"), testing::ElementsAre(1, 2));
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("before step 1: validation loss"), HasSubstr("| held 0:")));
  EXPECT_THAT(outcome.out, HasSubstr(fmt::format("training loss {:.4f} on the last step", metric("tuned").back())));
  EXPECT_THAT(read_file(folder_ / "tuned/samples.jsonl"),
              AllOf(HasSubstr(R"("prompt":"held 1:")"), Not(HasSubstr("seen"))));
}

TEST_F(Tuning, EscapeSequencesInASampleAreShownAsText) {
  train("base", "--steps 1");
  write_pairs("pairs.jsonl", "\x1B[2J", 2);
  const Outcome outcome = run(std::string("train --init base --data pairs.jsonl --steps 1 --out tuned") + kHere);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr(R"(| \u001b[2J)"), Not(HasSubstr("\x1B"))));
}

TEST_F(Tuning, EscapeSequencesInAPromptAreShownAsTextOnATerminal) {
  if (!fs::exists("/usr/bin/script")) GTEST_SKIP() << "there is no `script` to make a terminal";
  train("base", "--steps 1");
  folder_.write("terminal.sh", R"(TERM=xterm SHELL=/bin/sh /usr/bin/script -qec "/bin/stty cols 80; $*" /dev/null)");
  const Outcome outcome =
      Process(folder_, "generate base --max-tokens 1 --prompt 'a\x1B[2Jb'", RLIM_INFINITY, "/bin/sh terminal.sh")
          .finish();
  EXPECT_THAT(outcome.out, HasSubstr(R"(a\u001b[2Jb)"));
}

TEST_F(Commands, HugeSettingsAreRefusedInLittleTimeAndMemory) {
  std::string key;
  for (int part = 0; part < 200'000; ++part) key += R"(",".)";
  folder_.write("deep.toml", key + "a = 1\n");
  std::string values;
  for (int value = 0; value < 7'000'000; ++value) values += "1,";
  folder_.write("long.toml", "data = [" + values + "]\n");
  for (const auto& [flags, cause] : {std::pair("--config deep.toml", "nested"),
                                     {"--config long.toml", "values"},
                                     {"--batch 1M --micro-batch 1M", "--micro-batch"},
                                     {"--batch 16M --micro-batch 16M --seq 1 --width 4096", "--micro-batch"},
                                     {"--batch 2K --micro-batch 2K --seq 1024 --width 4096 --head-chunk 1", "--width"},
                                     {"--seq 16M --width 1024", "--seq"},
                                     {"--layers 1024 --width 16M --heads 1", "--width"},
                                     {"--hidden 16M --vocab 16M --width 4096", "--width"}}) {
    const Outcome outcome = run_capped(
        folder_, fmt::format("train --dry-run --device cpu --threads 1 --memory-limit 16GiB {}", flags), 30, 500);
    EXPECT_EQ(outcome.status, 2) << flags;
    EXPECT_THAT(outcome.err, HasSubstr(cause)) << flags;
  }
}

}  // namespace
}  // namespace lmsmith
