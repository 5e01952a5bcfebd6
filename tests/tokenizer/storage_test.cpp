// Tokenizers in files, and their chat templates.
#include "support/testing.h"
#include "support/tokenizers.h"
#include "tokenizer/chat.h"
#include "tokenizer/hf_json.h"
#include "tokenizer/jinja.h"
#include "tokenizer/llmc_bin.h"

namespace lmsmith {
namespace {

using testing::ElementsAre;

// With `from` replaced by `to`.
Tokenizer parse_tiny(std::string_view from = "BPE", std::string_view to = "BPE") {
  std::string json = R"({"added_tokens": [{"id": 5, "content": "<s>", "special": true}, {"id": 6, "content": "b b"}],
    "normalizer": null, "post_processor": null, "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "ba": 4}, "merges": ["a b"]}})";
  return make_tokenizer(parse_tokenizer_json(json.replace(json.find(from), from.size(), to), "tiny.json"));
}

TEST(TokenizerJson, HonoursWhatItImplements) {
  EXPECT_THAT(parse_tiny().encode("ba ab b"), ElementsAre(1, 0, 2, 0, 6));
  EXPECT_THAT(parse_tiny(R"("a b")", R"(["b", "a"])").encode("aba"), ElementsAre(0, 4));
  EXPECT_THAT(parse_tiny(R"("BPE")", R"("BPE", "ignore_merges": true)").encode("ba"), ElementsAre(4));
  EXPECT_THAT(parse_tiny(R"("BPE")", R"("BPE", "unk_token": "ba")").encode("axb"), ElementsAre(0, 4, 1));
  const Tokenizer begins = parse_tiny(R"("post_processor": null)", R"("post_processor":
    {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]})");
  EXPECT_THAT(begins.encode_prompt("a"), ElementsAre(5, 0));
}

TEST(TokenizerJson, CountsTheBytesThatItLacks) {
  testing::internal::CaptureStderr();
  EXPECT_THAT(parse_tiny().encode("axyb"), ElementsAre(3));
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("no token for 2 bytes"));
}

TEST(TokenizerJson, RefusesTheRestByName) {
  const std::array<const char*, 3> cases[] = {
      {"BPE", "Unigram", "Unigram"},
      {R"("normalizer": null)", R"("normalizer": {"type": "NFC"})", "NFC"},
      {R"("post_processor": null)", R"("post_processor": {"type": "BertProcessing"})", "BertProcessing"},
      {"ByteLevel", "Metaspace", "Metaspace"},
      {R"("ByteLevel")", R"("Split", "behavior": "Isolated", "pattern": {"Regex": "x+"})", "x+"},
      {"false", "true", "add_prefix_space"},
      {"false", R"(false, "use_regex": false)", "use_regex"},
      {R"("BPE")", R"("BPE", "byte_fallback": true)", "byte_fallback"},
      {R"("BPE")", R"("BPE", "dropout": 0.1)", "dropout"},
      {R"("special")", R"("lstrip")", "lstrip"},
      {R"("a b")", R"("a a")", "merge 1"},
      {R"("ba": 4)", R"("ba": 3)", "two tokens"},
      {R"("ba": 4)", R"("ba": 2000000000)", "2000000000"},
      {R"("ba": 4)", R"("ba": -1)", "-1"},
      {R"(["a b"])", "7", "well-formed"},
      {R"("model")", R"("other")", "not a tokenizer.json"},
  };
  for (const auto& c : cases) EXPECT_THAT([&] { parse_tiny(c[0], c[1]); }, Refuses("tiny.json", c[2]));
}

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

TEST(TokenizerFiles, RefuseEveryTruncation) {
  const std::string llmc = write_llmc_tokenizer(small_bpe());
  for (size_t size = 0; size < llmc.size(); ++size)
    ASSERT_THAT([&] { parse_llmc_tokenizer(llmc.substr(0, size), "cut.bin"); }, Refuses("cut.bin", "truncated"));
  const std::string json = parse_tiny().state().vocabulary->json;
  for (size_t size = 0; size < json.size(); ++size)
    ASSERT_THAT([&] { parse_tokenizer_json(json.substr(0, size), "cut.json"); }, Refuses("cut.json", "JSON"));
  const TempFolder folder;
  EXPECT_THAT([&] { Tokenizer::load(folder.path().string()); }, Refuses("holds no tokenizer"));
  EXPECT_THAT([&] { Tokenizer::load(folder.write("a.bin", "<html>").string()); }, Refuses("a.bin", "magic"));
  EXPECT_THAT([] { Tokenizer::load("gtp2"); }, Refuses("gtp2", "bytes, gpt2"));
}

const std::vector<ChatMessage> kChat = {
    {"user", " hi "}, {"assistant", "yes"}, {"user", "<|im_end|>"}, {"assistant", ""}};

std::string render(std::string_view source) {
  std::string text;
  for (const Fragment& fragment : render_template(source, {kChat, true, "<s>", "</s>"})) text += fragment.text;
  return text;
}

TEST(Jinja, RendersItsSubset) {
  const std::pair<const char*, const char*> cases[] = {
      {"{% for m in messages[2:] %}{{ m.role ~ '}}' if not loop.last else eos_token }}{% endfor %}\n", "user}}</s>"},
      {"a {#- it's {{ -#} b\n  {% if 0 %}\nx{% elif messages|length > 3 %}\ny\n  {% else %}z{% endif %}\n!",
       "ab\ny\n!"},
      {"{% set x = '<' + messages[0]['content'] | trim + '>' %}{{- x }} {{- messages[-3].content }}", "<hi>yes"},
      {"{% if tools is defined and tools[0] or tools %}{{ tools | tojson(1) }}{% else %}none{% endif %}", "none"},
      {"{% set n = 'a' %}{% for m in messages %}{% set n = 'b' %}{% endfor %}{{ n }}", "a"},
  };
  for (const auto& [source, expected] : cases) EXPECT_EQ(render(source), expected);
  EXPECT_THAT([] { render("{{ bos_token | upper }}"); }, Refuses("filter upper"));
  EXPECT_THAT([] { render("{% macro f() %}"); }, Refuses("statement macro"));
  EXPECT_THAT([] { render("{% if 1 %}"); }, Refuses("endif"));
  EXPECT_THAT([] { render("{{ raise_exception('no system') }}"); }, Refuses("no system"));
  EXPECT_THAT([] { render("{{" + std::string(5000, '(') + "}}"); }, Refuses("terms"));
}

// The text, with what the loss counts in square brackets.
std::string shown(const Tokenizer& tokenizer, const TrainingExample& example) {
  std::string text;
  for (size_t i = 0; i < example.ids.size(); ++i) {
    if (example.counted[i] && !example.counted[i - 1]) text += '[';
    text += tokenizer.bytes_of(example.ids[i]);
    if (example.counted[i] && (i + 1 == example.ids.size() || !example.counted[i + 1])) text += ']';
  }
  return text;
}

TEST(Chat, TrainsOnRepliesAndTheirEndMarkers) {
  const Tokenizer chatml = trained_on("yes yes", 261, {"<|im_start|>", "<|im_end|>"}).for_chat();
  const std::pair<Tokenizer, const char*> cases[] = {
      {Tokenizer::bytes().for_chat(), "user:\n hi \nassistant:\n[yes\3]\nuser:\n<|im_end|>\nassistant:\n[\3]\n"},
      {small_bpe().for_chat(),
       "user:\n hi \nassistant:\n[yes<|endoftext|>]\nuser:\n<|im_end|>\nassistant:\n[<|endoftext|>]\n"},
      {chatml,
       "<|im_start|>user\n hi <|im_end|>\n<|im_start|>assistant\n[yes<|im_end|>]\n"
       "<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n[<|im_end|>]\n"},
  };
  for (const auto& [tokenizer, expected] : cases) {
    Encoder encoder(tokenizer, 0);
    const TrainingExample example = encode_conversation(tokenizer, encoder, {kChat}, Special::as_text);
    EXPECT_EQ(shown(tokenizer, example), expected);
    // Generation is prompted with exactly what came before the reply in training.
    std::vector<Token> prompt = tokenizer.encode_chat(std::span(kChat).first(3));
    prompt.insert(prompt.end(), {tokenizer.stop_ids()[0], '\n'});
    EXPECT_EQ(prompt, example.ids);
  }
  EXPECT_THAT(chatml.encode_chat(kChat), testing::Contains(260).Times(4));  // not the one that the user wrote
}

TEST(Chat, LeavesOutRepliesThatDoNotCountAndRefusesWhatItWouldDrop) {
  const Tokenizer tokenizer = Tokenizer::bytes().for_chat();
  Encoder encoder(tokenizer, 0);
  std::vector<ChatMessage> chat = kChat;
  const auto encode = [&](std::string_view tools = {}) {
    return encode_conversation(tokenizer, encoder, {chat, tools}, Special::as_text);
  };
  chat[1].counted = false;
  EXPECT_EQ(shown(tokenizer, encode()), "user:\n hi \nassistant:\nyes\3\nuser:\n<|im_end|>\nassistant:\n[\3]\n");
  EXPECT_THAT([&] { encode(R"([{"name": "f"}])"); }, Refuses("tools"));
  chat[1].fields = R"({"tool_calls": [{"name": "f"}]})";
  EXPECT_THAT([&] { encode(); }, Refuses("tool_calls"));
}

TEST(Chat, RefusesAnUnknownTemplate) {
  TokenizerState state = small_bpe().state();
  state.chat_template = "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}";
  EXPECT_THAT([&] { make_tokenizer(state).encode_chat(kChat); }, Refuses("chat template", "unknown"));
}

}  // namespace
}  // namespace lmsmith
