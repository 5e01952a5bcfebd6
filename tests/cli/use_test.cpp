// Using a trained model: generate, eval and fine-tuning.
#include "commands.h"

namespace lmsmith {
namespace {

class Using : public OnDevice {
 protected:
  static std::string exact(const std::string& arguments) {
    return arguments + " --precision fp32 --threads 1 " + here();
  }
  Json generated(const std::string& flags) const { return run_json(exact("generate run " + flags)); }
};

TEST_P(Using, SamplingLimitsMeanWhatTheySay) {
  train("run");
  const auto ids = [&](const std::string& flags) {
    return generated("--prompt the --max-tokens 20 " + flags).at("ids");
  };
  const Json greedy = ids("--temperature 0 --seed 1");
  EXPECT_EQ(greedy.size(), 20);
  for (const char* flags : {"--temperature 0 --seed 2", "--temperature 1e-30", "--top-k 1", "--top-p 1e-9"}) {
    EXPECT_EQ(ids(flags), greedy) << flags;
  }
  EXPECT_EQ(ids("--seed 3 --top-k 100000"), ids("--seed 3 --top-k 0"));
  EXPECT_NE(ids("--seed 3"), ids("--seed 4"));
  EXPECT_THAT(run("generate run --temperature -1", 2).err, HasSubstr("--temperature"));
}

TEST_P(Using, TheWindowSlidesAndTheStreamIsTheIds) {
  train("run", "--steps 1");  // so that its bytes are seldom valid UTF-8
  for (const size_t length : {0, 31, 32, 33, 500}) {
    const std::string flags = fmt::format("--max-tokens 50 --seed 1 --prompt \"{}\"", made_up_text(length));
    const Json json = generated(flags);
    EXPECT_EQ(json.at("prompt_ids").size(), length);
    std::string bytes;
    for (const int id : json.at("ids")) bytes += static_cast<char>(id);
    const Outcome streamed = run(exact("generate run " + flags));
    EXPECT_EQ(bytes.size(), 50);
    EXPECT_EQ(streamed.out, bytes);
    EXPECT_THAT(streamed.err, HasSubstr("window slid"));
  }
  EXPECT_THAT(run(exact("generate run --prompt ab --max-tokens 31")).err, Not(HasSubstr("slid")));
}

TEST_P(Using, EvalCountsEveryTokenButTheFirstAndAgreesWithValidation) {
  folder_.write("held.txt", made_up_text(333));
  train("run", here("--val held.txt"));
  for (const char* flags : {"", "--batch 1", "--batch 4"}) {
    const Json json = run_json(exact(fmt::format("eval run --data held.txt {}", flags)));
    const double loss = json.at("loss");
    EXPECT_EQ(json.at("tokens"), 332);
    EXPECT_NEAR(loss, metric("run", "val_loss").back(), 1e-5);
    EXPECT_NEAR(json.at("bpb"), loss / std::log(2), 1e-9);
    EXPECT_NEAR(json.at("perplexity"), std::exp(loss), 1e-9);
  }
  EXPECT_THAT(run("eval run --data held.txt --seq 64", 2).err, HasSubstr("--seq 32"));
}

TEST_P(Using, MultipleChoiceIsTheSameAtAnyBatch) {
  train("run", "--steps 40");
  std::string items;
  for (int item = 0; item < 5; ++item) {
    std::vector<std::string> endings{"QZ", "JQXJ", "ZZZZZZ", "XQJ"};
    endings[item % 4] = "the small model";
    items +=
        dump_json({{"ctx", made_up_text(5 + 9 * item)}, {"endings", endings}, {"label", item < 3 ? item : 1}}) + "\n";
  }
  folder_.write("items.jsonl", items);
  for (const int batch : {1, 3, 4, 7}) {
    const Json json = run_json(exact(fmt::format("eval run --hellaswag items.jsonl --batch {}", batch)));
    EXPECT_EQ(json.at("items"), 5);
    EXPECT_EQ(json.at("accuracy"), 0.6);
  }
}

TEST_P(Using, ATunedModelGivesItsReplyAndStops) {
  train("base", "--model llama --seq 96 --steps 2");
  std::string chats;
  for (const auto& [question, reply] : {std::pair("ping", "pong!"), {"tick", "tock"}}) {
    const Json messages{{{"role", "user"}, {"content", question}}, {{"role", "assistant"}, {"content", reply}}};
    chats += dump_json({{"messages", messages}}) + "\n";
  }
  folder_.write("chats.jsonl", chats);
  const std::string tuning =
      exact("train --init base --data chats.jsonl --val-fraction 0 --out run --lr 0.005 --steps 250");
  run(tuning + " --stop-after 10");
  fs::remove_all(folder_ / "base");
  EXPECT_THAT(run(tuning).err, HasSubstr("add --chat"));
  EXPECT_EQ(generated("--chat --prompt ping --temperature 0").at("text"), "pong!");
  EXPECT_EQ(generated("--chat --prompt tick --temperature 0").at("text"), "tock");
}

LMSMITH_ON_EACH_DEVICE(Using);

TEST_F(Commands, TuningStartsFromTheWeightsAtALowerRate) {
  train("base");
  run("train --init base --data text.txt --out tuned --device cpu --precision fp32");
  EXPECT_LT(metric("tuned").front(), metric("base").front() - 0.5);
  EXPECT_LT(std::ranges::max(metric("tuned", "lr")), std::ranges::max(metric("base", "lr")) / 2);
  EXPECT_THAT(run("train --init base --data text.txt --out bad --width 64", 2).err,
              HasSubstr("--width 32, not --width 64"));
  EXPECT_THAT(run("train --init base --data text.txt --out bad --seq 64", 2).err, HasSubstr("--seq 32"));
}

}  // namespace
}  // namespace lmsmith
