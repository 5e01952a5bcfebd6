// The library as its users see it: through the public header and the shared library.
#include <cmath>

#include "lmsmith/lmsmith.h"
#include "support/testing.h"

namespace lmsmith {
namespace {

class Library : public testing::Test {
 protected:
  Library() {
    std::string lines;
    // Nine bytes, so that windows of 16 start at every letter, as prompts do.
    for (int line = 0; line < 100; ++line) lines += "abcdefgh\n";
    text_ = folder_.write("text.txt", lines);
    setenv("LMSMITH_CACHE", (folder_ / "cache").c_str(), 1);
    set_quiet(true);
  }

  TrainOptions options() const {
    return {.data = {text_},
            .layers = 1,
            .width = 32,
            .heads = 1,
            .seq = 16,
            .batch = 4,
            .steps = 150,
            .lr = 0.01,
            .out = folder_ / "run",
            .device = "cpu"};
  }

  TempFolder folder_;
  std::string text_;
};

TEST_F(Library, WorkThatIsGivenUpAtAnyPointLeavesNothingAndCanBeDoneAgain) {
  struct GivenUp {};
  int points_left = 0;
  set_interruption_check([&] {
    if (points_left-- == 0) throw GivenUp();
  });
  const auto times_given_up = [&](const std::function<void()>& work, const fs::path& result) {
    for (int times = 0;; ++times) {
      points_left = times;
      try {
        work();
        points_left = -1;
        return times;
      } catch (const GivenUp&) {
        EXPECT_FALSE(fs::exists(result)) << times;
      }
    }
  };
  EXPECT_GT(times_given_up([&] { EXPECT_EQ(train(options()).step, 150); }, folder_ / "run"), 2);
  LanguageModel model(folder_ / "run");
  EXPECT_GT(times_given_up([&] { EXPECT_LT(model.evaluate({text_}).perplexity, 2); }, {}), 2);
  EXPECT_GT(times_given_up([&] { model.export_to(folder_ / "copy", {.format = "hf"}); }, folder_ / "copy"), 2);
  set_interruption_check({});
}

TEST_F(Library, TheCallbackSeesEachStepOnceAcrossAStopAndAResume) {
  int64_t seen = 0;
  const TrainHooks hooks{.on_step = [&](const StepMetrics& metrics) {
    EXPECT_EQ(metrics.step, ++seen);
    return metrics.step != 7;
  }};
  const TrainResult stopped = train(options(), hooks);
  EXPECT_EQ(stopped.ending, Ending::stopped);
  EXPECT_EQ(stopped.step, 7);
  EXPECT_EQ(train(options(), hooks).ending, Ending::finished);
  EXPECT_EQ(seen, 150);
}

TEST_F(Library, ATrainedModelScoresAndContinuesItsText) {
  train(options());
  LanguageModel model(folder_ / "run", {.device = "cpu"});
  EXPECT_THAT(model.tokenize("ab"), testing::ElementsAre('a', 'b'));
  EXPECT_EQ(model.detokenize(model.tokenize("ß語")), "ß語");

  EXPECT_EQ(model.generate("a", {.max_tokens = 2, .temperature = 0}), "bc");
  EXPECT_EQ(model.generate("def", {.max_tokens = 20, .temperature = 0}), "gh\nabcdefgh\nabcdefgh");
  EXPECT_EQ(model.generate("a", {.temperature = 0}, [](std::string_view text) { return text != "d"; }), "bcd");
  EXPECT_EQ(model.generate("a", {.temperature = 0, .stop = {"ef"}}), "bcd");

  // The default template lays a conversation out as plain text.
  const Sampling greedy{.max_tokens = 5, .temperature = 0};
  EXPECT_EQ(model.chat({{"user", "ab"}}, greedy), model.generate("user:\nab\nassistant:\n", greedy));
  EXPECT_THAT([&] { model.chat({{"robot", "ab"}}); }, Refuses("robot"));
  EXPECT_EQ(model.default_sampling().top_p, Sampling().top_p);

  const Evaluation result = model.evaluate({text_});
  EXPECT_EQ(result.tokens, 899);
  EXPECT_LT(result.loss, 0.2);
  EXPECT_NEAR(result.bits_per_byte.value(), result.loss / std::log(2), 1e-9);

  EXPECT_THAT([&] { model.evaluate({text_}, 17); }, Refuses("17", "16"));
  EXPECT_THAT([&] { model.evaluate({}); }, Refuses("data"));
  EXPECT_THAT([&] { model.generate("a", {.temperature = -1}); }, Refuses("temperature"));
}

TEST_F(Library, BadInputCrossesTheBoundaryAsAnInputError) {
  EXPECT_THAT([&] { train({.data = {folder_ / "gone.txt"}, .out = folder_ / "run", .device = "cpu"}); },
              Refuses("gone.txt"));
  EXPECT_THAT([&] { LanguageModel(folder_ / "gone", {.device = "cpu"}); }, Refuses("gone"));
}

}  // namespace
}  // namespace lmsmith
