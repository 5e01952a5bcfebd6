// `--freeze`.
#include "commands.h"
#include "formats/safetensors.h"

namespace lmsmith {
namespace {

class Freezing : public OnDevice {
 protected:
  static constexpr const char* kLowerHalf = "--freeze token_embd.* blk.0.* ";

  static std::string weights(const fs::path& checkpoint, const std::string& name) {
    const SafetensorsReader file(checkpoint / "model.safetensors");
    std::string bytes(file.info(name).bytes(), 0);
    file.read(file.info(name), bytes.data());
    return bytes;
  }
};

TEST_P(Freezing, KeepsEveryBitOfWhatIsFrozenAndTrainsTheRest) {
  const std::pair<std::string, const char*> cases[] = {{"gpt2", ""},
                                                       {"llama", "--opt muon --gpus 2 --zero 2 --device cpu"},
                                                       {"speedrun", "--recompute full"},
                                                       {"rwkv7", "--opt sr4"},
                                                       {"rwkvx", "--ternary --opt sr4w"}};
  for (const auto& [family, extra] : cases) {
    const std::string shape = model_flags(family) + (family == "rwkvx" ? "--ternary " : "");
    const std::string tuned = family + "-tuned";
    train(family, here(shape + "--steps 5"));
    const std::string flags =
        here(fmt::format("{} --init {} --precision bf16 {} {}", shape, family, kLowerHalf, extra));
    train(tuned, flags + " --stop-after 7");
    train(tuned, flags);
    train(tuned + "-unbroken", flags);
    expect_same_bits(tuned, tuned + "-unbroken");

    for (const std::string& name : SafetensorsReader(checkpoint(tuned, 20) / "model.safetensors").names()) {
      const bool frozen = name.starts_with("token_embd.") || name.starts_with("blk.0.");
      const bool same = weights(checkpoint(tuned, 20), name) == weights(checkpoint(family, 5), name);
      EXPECT_EQ(same, frozen) << family << ": " << name;
    }
    for (const std::string& name : SafetensorsReader(checkpoint(tuned, 20) / "optimizer.safetensors").names())
      EXPECT_THAT(name, Not(HasSubstr("blk.0."))) << family;
  }
}

TEST_P(Freezing, LeavesTheOthersFirstUpdateAsItWas) {
  const std::string flags = here("--steps 1 --warmup 0 --clip 0 ");
  train("all", flags);
  train("some", flags + "--freeze token_embd.* blk.0.attn* *_norm.weight");
  for (const char* name : {"position_embd.weight", "blk.0.ffn_up.weight", "blk.1.attn_norm.bias"})
    EXPECT_TRUE(weights(checkpoint("some", 1), name) == weights(checkpoint("all", 1), name)) << name;
  EXPECT_LT(metric("some", "grad_norm"), metric("all", "grad_norm"));
}

LMSMITH_ON_EACH_DEVICE(Freezing);

TEST_F(Commands, FreezingRefusesPatternsThatMatchNothingOrEverything) {
  EXPECT_THAT(train("a", "--freeze model.embed_tokens.*", 2).err,
              AllOf(HasSubstr("model.embed_tokens.*"), HasSubstr("blk.0.attn_qkv.weight")));
  EXPECT_THAT(train("a", "--freeze *", 2).err, HasSubstr("nothing to train"));
  EXPECT_FALSE(fs::exists(folder_ / "a"));
  train("a", "--freeze blk.0.* --stop-after 3");
  EXPECT_THAT(train("a", "--freeze blk.1.*", 2).err, HasSubstr("--freeze blk.0.*, not --freeze blk.1.*"));
}

}  // namespace
}  // namespace lmsmith
