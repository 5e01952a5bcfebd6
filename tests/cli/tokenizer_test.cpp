// What a model's tokenizer files and chat template mean to the commands.
#include "commands.h"
#include "formats/model_file.h"

namespace lmsmith {
namespace {

class ModelTokenizer : public Commands {
 protected:
  static constexpr const char* kOnCpu = " --device cpu --precision fp32 --threads 1";

  // A Hugging Face folder, hf, with 280 ids in 290 rows. The last ids are <|endoftext|>, <|a|> and <|b|>.
  ModelTokenizer() {
    run("train-tokenizer text.txt --vocab 280 --special <|a|> <|b|> --out own.json");
    train("base", "--steps 1 --tokenizer own.json --vocab 290 --seq 64");
    run("export base --format hf --dtype fp32 --out hf");
    folder_.write("chat.jsonl",
                  R"({"messages": [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]})");
  }

  void edit(const std::string& file, const Json& changes) const {
    Json json = read_json(folder_ / file);
    json.update(changes);
    folder_.write(file, dump_json(json));
  }

  Json generated(const std::string& flags = "") const {
    return run_json(fmt::format("generate hf --prompt x --max-tokens 5 --seed 1 {} {}", kOnCpu, flags));
  }

  static std::string tuning(const std::string& out, const std::string& flags) {
    return fmt::format("train --init hf --data chat.jsonl --val-fraction 0 --sample-every 0 --out {} {} {}", out,
                       kOnCpu, flags);
  }
};

TEST_F(ModelTokenizer, StopsAtEachIdThatTheConfigLists) {
  const Json ids = generated().at("ids");
  ASSERT_EQ(ids.size(), 5U);
  edit("hf/config.json", {{"eos_token_id", {277, ids[2]}}});
  EXPECT_EQ(generated().at("ids"), Json({ids[0], ids[1]}));
}

TEST_F(ModelTokenizer, FollowsAndKeepsTheStandardKeys) {
  const Json keys{{"eos_token", "<|a|>"},
                  {"bos_token", "<|b|>"},
                  {"pad_token", "<|b|>"},
                  {"unk_token", "<|a|>"},
                  {"model_max_length", 64}};
  edit("hf/tokenizer_config.json", keys);
  run(tuning("tuned", "--steps 1"));
  run("export tuned --format hf --out again");
  const Json exported = read_json(folder_ / "again/tokenizer_config.json");
  for (const auto& item : keys.items()) EXPECT_EQ(exported.value(item.key(), Json()), item.value()) << item.key();
  EXPECT_EQ(read_json(folder_ / "again/generation_config.json").at("eos_token_id").at(0), 278);

  edit("hf/tokenizer_config.json",
       {{"chat_template", "{{ bos_token + messages[0].content + eos_token }}{{ tools is none }}"}});
  EXPECT_EQ(generated("--chat").at("prompt_ids"), Json({279, 'x', 278, 'T', 'r', 'u', 'e'}));
}

TEST_F(ModelTokenizer, ReadsTheFilesBesideTheVocabulary) {
  edit("hf/tokenizer_config.json", {{"added_tokens_decoder", {{"280", {{"content", "<c>"}, {"special", true}}}}}});
  folder_.write("c.txt", "<c>");
  EXPECT_EQ(run("tokenize c.txt --tokenizer hf --allow-special").out, "280\n");

  folder_.write("qwen/vocab.json", R"({"1": 0, "11": 1})");
  folder_.write("qwen/merges.txt", "1 1");
  folder_.write("qwen/tokenizer_config.json", R"({"tokenizer_class": "Qwen2Tokenizer"})");
  folder_.write("c.txt", "11");
  EXPECT_EQ(run("tokenize c.txt --tokenizer qwen").out, "0 0\n");
}

TEST_F(ModelTokenizer, RefusesARunawayTemplateInLittleMemory) {
  std::string doubling = "{% set s = '" + std::string(900'000, 'x') + "' %}";
  for (int i = 0; i < 11; ++i) doubling += "{% set s = s + s %}";
  const std::pair<std::string, const char*> cases[] = {{doubling + "{{ s }}", "output passes the limit of 16"},
                                                       {"{% set ns = namespace(all=[]) %}{% for i in range(9999) %}{% "
                                                        "set ns.all = ns.all + ['x' * 99 * 99 * 99] %}{% endfor %}",
                                                        "steps"}};
  for (const auto& [source, cause] : cases) {
    edit("hf/tokenizer_config.json",
         {{"chat_template", source + "<|im_end|>"}, {"added_tokens_decoder", {{"280", {{"content", "<|im_end|>"}}}}}});
    const Outcome outcome = run_capped(folder_, fmt::format("generate hf --chat --prompt x {}", kOnCpu), 10, 400);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }
}

TEST_F(ModelTokenizer, TakesATemplateAndKeepsItWithTheRun) {
  folder_.write("t.jinja", "{% for m in messages %}{{ m.content }}[END]{% endfor %}");
  EXPECT_THAT(run(tuning("a", "--steps 2 --chat-template t.jinja"), 2).err, HasSubstr("--add-tokens"));
  const std::string flags = "--chat-template t.jinja --add-tokens [END]";
  EXPECT_EQ(run_json("inspect chat.jsonl --tokenizer hf " + flags).at("examples").at(0),
            Json({{"ids", {'x', 280, 'y', 280}}, {"counted", {0, 0, 1, 1}}}));
  run(tuning("a", "--steps 2 --stop-after 1 " + flags));

  folder_.write("t.jinja", "{{ messages }}");
  EXPECT_THAT(run(tuning("a", "--steps 2 " + flags), 2).err, HasSubstr("another chat template"));
  fs::remove(folder_ / "t.jinja");
  run("train --out a");
  EXPECT_EQ(metric("a").size(), 2U);
  EXPECT_EQ(run_json(fmt::format("generate a --chat --prompt x --max-tokens 1 {}", kOnCpu)).at("prompt_ids"),
            Json({'x', 280}));
}

TEST_F(ModelTokenizer, GivesNewTokensTheMeanRowAndNeverShrinks) {
  const auto table = [&](const char* name) {
    const Model model = load_model((folder_ / name).string());
    const Parameter parameter = parameters_of(model.config).find("token_embd.weight");
    std::vector<float> values(parameter.size());
    model.weights(parameter, values.data());
    return values;
  };
  const std::vector<float> before = table("hf");
  EXPECT_THAT(run(tuning("a", "--add-tokens <0> --freeze token_embd.*"), 2).err, HasSubstr("would never train"));
  for (const int count : {3, 30}) {
    std::string flags = "--steps 1 --lr 0 --add-tokens";
    for (int i = 0; i < count; ++i) flags += fmt::format(" <{}>", i);
    fs::remove_all(folder_ / "a");
    run(tuning("a", flags));
    std::vector<float> expected = before;
    expected.resize(std::max(290, 280 + count) * 32);
    for (int i = 280 * 32; i < (280 + count) * 32; ++i) {
      expected[i] = 0;
      for (int row = 0; row < 280; ++row) expected[i] += before[row * 32 + i % 32] / 280;
    }
    EXPECT_THAT(table("a"), testing::Pointwise(testing::FloatNear(1e-7F), expected));
    EXPECT_EQ(Tokenizer::load((folder_ / "a").string()).size(), 280 + count);
  }
}

}  // namespace
}  // namespace lmsmith
