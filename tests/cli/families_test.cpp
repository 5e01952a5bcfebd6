// The published families and presets, from the command line. Whether they compute the right thing is for tests/interop.
#include "commands.h"

namespace lmsmith {
namespace {

using PublishedFamilies = OnDevice;
LMSMITH_ON_EACH_DEVICE(PublishedFamilies);

TEST_P(PublishedFamilies, LearnResumeAndExport) {
  for (const std::string family : {"qwen2", "mistral", "phi3", "smollm3", "olmo2", "gptneox", "gemma3"}) {
    SCOPED_TRACE(family);
    const std::string flags = here(model_flags(family) + "--layers 4 --recompute full");
    train(family, flags);
    train(family + "-resumed", flags + " --stop-after 7");
    train(family + "-resumed", flags);
    expect_same_bits(family + "-resumed", family);
    EXPECT_LT(metric(family).back(), metric(family).front() - 0.5);

    run(fmt::format("export {0} --format hf --out {0}-hf", family));
    const auto loss = [&](const std::string& model) {
      return run_json(fmt::format("eval {} --data text.txt --precision fp32 {}", model, here()))["loss"].get<double>();
    };
    EXPECT_NEAR(loss(family + "-hf"), loss(family), 1e-5);
  }
}

TEST_F(Commands, APresetHasItsPublishedSizeWithoutAnyFile) {
  EXPECT_EQ(run_json("train --dry-run --model qwen3-0.6b --seq 32 --device cpu --memory-limit 64GiB")["parameters"],
            596'049'920);
}

}  // namespace
}  // namespace lmsmith
