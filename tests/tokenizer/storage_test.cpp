// Tokenizers in files, and what Transformers keeps beside them.
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "support/testing.h"
#include "support/tokenizers.h"
#include "tokenizer/hf_json.h"
#include "tokenizer/llmc_bin.h"

namespace lmsmith {
namespace {

using testing::ElementsAre;

TEST(TokenizerFiles, KeepEverythingThroughASave) {
  const TempFolder folder;
  small_bpe().save_llmc(folder / "llmc.bin");
  const Tokenizer decoder = Tokenizer::load((folder / "llmc.bin").string());
  EXPECT_EQ(decoder.fingerprint(), small_bpe().fingerprint());
  EXPECT_THAT([&] { decoder.encode("a"); }, Refuses("llmc.bin", "no merges"));

  int run = 0;
  for (const Tokenizer& saved : {Tokenizer::bytes(), Tokenizer::bytes().for_chat(), small_bpe(), small_bpe().for_chat(),
                                 decoder, Tokenizer::gpt2_ids(), Tokenizer::ids_only(70000, 5)}) {
    const fs::path root = folder / std::to_string(run++);
    Tokenizer::ids_only(1).save(root / "checkpoints/step-00000009");
    saved.save(root / "checkpoints/step-00000010");
    const Tokenizer loaded = Tokenizer::load(root.string());
    const auto facts = [](const Tokenizer& t) {
      return std::tuple(t.size(), t.fingerprint(), t.is_bytes(), t.can_encode(), t.can_decode(), t.end_of_text(),
                        t.stop_ids(), t.chat_template());
    };
    EXPECT_EQ(facts(loaded), facts(saved)) << run;
  }
}

TEST(TokenizerFiles, ReadVocabAndMerges) {
  const TempFolder folder;
  folder.write("vocab.json", R"({"#": 0, "a": 1, "##": 2, "##a": 3, "<|endoftext|>": 4})");
  folder.write("merges.txt", "\xEF\xBB\xBF#version: 0.2\r\n# #\r\n## a");
  folder.write("tokenizer_config.json", R"({"eos_token": {"content": "<e>"},
    "added_tokens_decoder": {"5": {"content": "<e>", "special": true}}})");
  const Tokenizer tokenizer = Tokenizer::load(folder.path().string());
  EXPECT_THAT(tokenizer.encode("###"), ElementsAre(2, 0));
  EXPECT_EQ(tokenizer.end_of_text(), 4);
  EXPECT_THAT(tokenizer.stop_ids(), ElementsAre(5, 4));
}

TEST(TokenizerFiles, SplitVocabAndMergesAsTheirClassDoes) {
  const TempFolder folder;
  folder.write("vocab.json", R"({"1": 0, "11": 1, "Ã": 2, "©": 3, "<|endoftext|>": 4})");
  folder.write("merges.txt", "1 1");
  const auto load = [&] { return Tokenizer::load(folder.path().string()); };
  EXPECT_THAT(load().encode("11"), ElementsAre(1));
  folder.write("config.json", R"({"model_type": "qwen3"})");
  EXPECT_THAT(load().encode("11e\u0301"), ElementsAre(0, 0, 2, 3));
  folder.write("tokenizer_config.json", R"({"tokenizer_class": "GPT2TokenizerFast", "add_bos_token": true})");
  EXPECT_THAT(load().encode_prompt("11"), ElementsAre(4, 1));
  folder.write("tokenizer_config.json", R"({"tokenizer_class": "Qwen2Tokenizer"})");
  EXPECT_THAT(load().encode("11"), ElementsAre(0, 0));
  folder.write("tokenizer_config.json", R"({"tokenizer_class": "CLIPTokenizer"})");
  EXPECT_THAT(load, Refuses("CLIPTokenizer", "tokenizer.json"));
}

// A folder with `small_bpe()`, whose 300 ids end with <|endoftext|>.
class TokenizerConfig : public testing::Test {
 protected:
  Tokenizer load(std::string_view config = {}) const {
    small_bpe().save_json(folder_ / "tokenizer.json");
    if (!config.empty()) folder_.write("tokenizer_config.json", config);
    return Tokenizer::load(folder_.path().string());
  }

  TempFolder folder_;
};

TEST_F(TokenizerConfig, StopsAtEveryListedId) {
  folder_.write("config.json", R"({"eos_token_id": [7, 8, 70000]})");
  EXPECT_THAT(load().stop_ids(), ElementsAre(299, 7, 8));
  folder_.write("generation_config.json", R"({"eos_token_id": 9})");
  EXPECT_THAT(load().stop_ids(), ElementsAre(299, 9, 7, 8));
  folder_.write("config.json", "[\"of another program\"]");
  EXPECT_THAT(load().stop_ids(), ElementsAre(299, 9));
  folder_.write("config.json", R"({"eos_token_id": ["</s>"]})");
  EXPECT_THAT([&] { load(); }, Refuses("config.json", "</s>"));
}

TEST_F(TokenizerConfig, AddsTokensThatAreListedOnlyBesideTheVocabulary) {
  const Tokenizer listed = load(R"({"additional_special_tokens": ["<c>"], "pad_token": "<p>", "added_tokens_decoder":
    {"300": {"content": "<a>", "special": true}, "301": {"content": "<b>", "special": false, "rstrip": true}}})");
  EXPECT_THAT(listed.encode("<a><b> <p><c>", Special::allowed), ElementsAre(300, 301, 302, 303));
  EXPECT_EQ(listed.type_of(301), TokenType::user_defined);
  listed.save(folder_ / "saved");
  EXPECT_EQ(Tokenizer::load((folder_ / "saved").string()).encoding_hash(), listed.encoding_hash());

  folder_.write("added_tokens.json", R"({"<old>": 300})");
  folder_.write("special_tokens_map.json", R"({"eos_token": {"content": "<old>"}})");
  EXPECT_THAT(load("{}").stop_ids(), ElementsAre(300, 299));
  EXPECT_THAT([&] { load(R"({"added_tokens_decoder": {"5": {"content": "<a>"}}})"); }, Refuses("two tokens"));
}

TEST_F(TokenizerConfig, KeepsItsKeysThroughSaves) {
  const Json given = Json::parse(R"({"pad_token": "<p>", "bos_token": "<b>", "unk_token": {"content": "<u>"},
    "eos_token": "<|endoftext|>", "model_max_length": 4096, "padding_side": "left",
    "chat_template": [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]})");
  load(given.dump()).save(folder_ / "a");
  Tokenizer::load((folder_ / "a").string()).save(folder_ / "b");
  const Json saved = read_json(folder_ / "b/tokenizer_config.json");
  for (const auto& item : given.items()) EXPECT_EQ(saved.value(item.key(), Json()), item.value()) << item.key();
}

TEST_F(TokenizerConfig, LetsEditsOfTheStandardKeysRule) {
  const Tokenizer original = load(R"({"eos_token": "<e>", "additional_special_tokens": ["<f>"]})");
  original.with_stop_ids({{7}}).save(folder_ / "out");
  const auto stops = [&] { return Tokenizer::load((folder_ / "out").string()).stop_ids(); };
  EXPECT_THAT(stops(), ElementsAre(300, 299, 7));

  folder_.write("out/generation_config.json", R"({"eos_token_id": [300, 8]})");
  EXPECT_THAT(stops(), ElementsAre(300, 299, 8));
  fs::remove(folder_ / "out/generation_config.json");
  Json config = read_json(folder_ / "out/tokenizer_config.json");
  config["eos_token"] = "<f>";
  folder_.write("out/tokenizer_config.json", config.dump());
  EXPECT_THAT(stops(), ElementsAre(301, 299));
  config["lmsmith"].erase("eos_id");  // as version 0.1 wrote it
  folder_.write("out/tokenizer_config.json", config.dump());
  EXPECT_THAT(stops(), ElementsAre(301, 299));
}

TEST_F(TokenizerConfig, RefusesWhatItCannotHonour) {
  EXPECT_THAT([&] { load(R"({"chat_template": [{"name": "rag", "template": "a"}]})"); }, Refuses("default"));
  EXPECT_THAT([&] { load(R"({"chat_template": "a", "split_special_tokens": true})"); },
              Refuses("split_special_tokens"));
  folder_.write("chat_template.jinja", std::string("\xFF\xFE"
                                                   "a\0",
                                                   4));
  EXPECT_EQ(load("{}").chat_template(), "a");
  folder_.write("chat_template.jinja", "caf\xE9");
  EXPECT_THAT([&] { load("{}"); }, Refuses("chat_template.jinja", "UTF-8"));
  folder_.write("chat_template.jinja",
                "\xEF\xBB\xBF"
                "a");
  EXPECT_EQ(load().chat_template(), "a");
  folder_.write("spm/tokenizer.model", "");
  EXPECT_THAT([&] { Tokenizer::load((folder_ / "spm").string()); }, Refuses("tokenizer.model", "tokenizer.json"));
}

TEST(TokenizerFiles, ReadRwkvsWorldVocabulary) {
  const TempFolder folder;
  std::string lines;
  for (int byte = 0; byte < 256; ++byte) lines += fmt::format("{} b'\\x{:02x}' 1\r\n", byte + 1, byte);
  lines += "257 'a b' 3\n258 \"a b'\\xe9\" 6\n259 ' b' 2\n";
  Tokenizer::load(folder.write("world.txt", lines).string()).save(folder / "saved");
  const Tokenizer world = Tokenizer::load((folder / "saved").string());
  EXPECT_THAT(world.encode("a b'éa b' b"), ElementsAre(258, 257, '\'' + 1, 259));
  EXPECT_EQ(world.end_of_text(), 0);
  EXPECT_THAT([&] { Tokenizer::load(folder.write("bad.txt", lines + "260 'ab' 3").string()); }, Refuses("line 260"));
}

TEST(TokenizerFiles, RefuseEveryTruncation) {
  const std::string llmc = write_llmc_tokenizer(small_bpe());
  for (size_t size = 0; size < llmc.size(); ++size)
    ASSERT_THAT([&] { parse_llmc_tokenizer(llmc.substr(0, size), "cut.bin"); }, Refuses("cut.bin", "truncated"));
  const std::string json = dump_json(empty_tokenizer_json());
  for (size_t size = 0; size < json.size(); ++size)
    ASSERT_THAT([&] { parse_tokenizer_json(json.substr(0, size), "cut.json"); }, Refuses("cut.json", "JSON"));
  const TempFolder folder;
  EXPECT_THAT([&] { Tokenizer::load(folder.path().string()); }, Refuses("holds no tokenizer"));
  EXPECT_THAT([&] { Tokenizer::load(folder.write("a.bin", "<html>").string()); }, Refuses("a.bin", "magic"));
  EXPECT_THAT([] { Tokenizer::load("gtp2"); }, Refuses("gtp2", "bytes, gpt2"));
}

}  // namespace
}  // namespace lmsmith
