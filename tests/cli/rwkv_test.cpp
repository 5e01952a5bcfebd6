// RWKV, ternary layers and SR4, from the command line.
#include "commands.h"

namespace lmsmith {
namespace {

constexpr const char* kRwkv7 = "--model rwkv7 --width 64 --heads 1 ";
constexpr const char* kRwkvx = "--model rwkvx --width 64 --heads 1 ";

using LowBit = OnDevice;
LMSMITH_ON_EACH_DEVICE(LowBit);

TEST_P(LowBit, LearnsAndResumesBitForBit) {
  for (int run = 0;
       const std::string& flags : {kRwkv7 + std::string("--opt sr4"), std::string("--ternary --opt muon"),
                                   kRwkvx + std::string("--ternary --opt sr4w --precision bf16 --save-every 3")}) {
    const std::string whole = fmt::format("whole{}", run);
    const std::string broken = fmt::format("broken{}", run++);
    train(whole, here(flags));
    train(broken, here(flags + " --stop-after 7"));
    train(broken, here(flags));
    expect_same_bits(broken, whole);
    EXPECT_LT(metric(whole).back(), metric(whole).front() - 1) << flags;
  }
}

TEST_F(Commands, Sr4StateIsPackedInMemoryAndInCheckpoints) {
  const Json plan = run_json("train --dry-run --model rwkv7 --layers 12 --width 256 --opt sr4");
  EXPECT_LT(plan["optimizer_bytes"].get<double>(), 1.2 * plan["parameters"].get<double>());

  const std::string flags = "--model llama --width 256 --ternary --opt sr4w --steps 1";
  train("run", flags);
  const auto parameters = run_json(training("other", flags + " --dry-run"))["parameters"].get<double>();
  EXPECT_LT(fs::file_size(checkpoint("run", 1) / "optimizer.safetensors"), 1.2 * parameters);
  EXPECT_LT(fs::file_size(checkpoint("run", 1) / "model.safetensors"), parameters);
}

TEST_F(Commands, AddingSparseBlocksChangesNoOutput) {
  train("plain", kRwkv7);
  EXPECT_THAT(train("sparse", kRwkvx + std::string("--init plain --lr 0 --steps 1")).err,
              HasSubstr("attention is dense"));
  EXPECT_THAT(read_file(checkpoint("sparse", 1) / "model.safetensors"), HasSubstr("blk.1.sparse_qkv"));
  EXPECT_EQ(run_json("eval sparse --data text.txt --seq 400 --device cpu")["loss"],
            run_json("eval plain --data text.txt --seq 400 --device cpu")["loss"]);
}

TEST_F(Commands, RwkvReadsALongPromptWhole) {
  train("run", kRwkvx);
  for (const char* flags : {"", "--cache 64"}) {
    const Outcome outcome =
        run(fmt::format("generate run --max-tokens 50 --json {} --prompt {}", flags, std::string(500, 'a')));
    EXPECT_EQ(parse_json(outcome.out, "generate")["ids"].size(), 50);
    EXPECT_THAT(outcome.err, Not(HasSubstr("slid")));
  }
}

TEST_F(Commands, RwkvTrainsOnAnyAmountOfDataAtAnyLength) {
  for (const int tokens : {5000, 5003}) {
    folder_.write("sized.txt", made_up_text(tokens));
    for (const int seq : {32, 4096}) {
      const std::string out = fmt::format("{}-{}", tokens, seq);
      train(out, kRwkv7 + fmt::format("--data sized.txt --seq {} --batch 1 --steps 2", seq));
      EXPECT_EQ(metric(out, "tokens").back(), 2 * seq);
      EXPECT_LT(metric(out).back(), metric(out).front());
    }
  }
}

TEST_F(Commands, RwkvAndSr4RefuseWhatCannotBe) {
  EXPECT_THAT(train("run", "--model rwkv7 --width 100", 2).err,
              AllOf(HasSubstr("--width 100"), HasSubstr("--width 128")));
  EXPECT_THAT(train("run", "--model rwkv7 --width 64 --heads 2", 2).err, HasSubstr("leave out --heads"));
  EXPECT_THAT(train("run", "--opt sr4w", 2).err, HasSubstr("add --ternary"));
  EXPECT_FALSE(fs::exists(folder_ / "run"));
}

}  // namespace
}  // namespace lmsmith
