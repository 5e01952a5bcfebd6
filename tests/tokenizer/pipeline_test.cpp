// Each stage of a tokenizer.json. tests/interop compares whole pipelines with Hugging Face's.
#include <nlohmann/json.hpp>

#include "support/testing.h"
#include "support/tokenizers.h"
#include "tokenizer/encoder.h"
#include "tokenizer/hf_json.h"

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

// `small_bpe()` with other stages.
Tokenizer with_stages(std::string_view patch) {
  return make_tokenizer(parse_tokenizer_json(small_bpe().state().vocabulary->json, "patched.json", [&](Json& root) {
    root.update(Json::parse(patch));
    return true;
  }));
}

Tokenizer sentencepiece(std::string_view stages) {
  Json root = Json::parse(R"({"added_tokens": [{"id": 0, "content": "<s>", "special": true}],
    "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
      {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "byte_fallback": true, "fuse_unk": true, "unk_token": "<unk>", "merges": ["▁ a", "b ▁"],
      "vocab": {"<s>": 0, "<unk>": 1, "▁": 2, "a": 3, "b": 4, "▁a": 5, "b▁": 6, "<0xC3>": 7, "<0xA9>": 8}}})");
  root.update(Json::parse(stages));
  return make_tokenizer(parse_tokenizer_json(root.dump(), "sentencepiece.json"));
}

constexpr std::string_view kMetaspaceFirst =
    R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false}})";
constexpr std::string_view kPrependAndReplace = R"({"normalizer": {"type": "Sequence", "normalizers": [
    {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]}})";

TEST(Pipeline, HonoursTheModelsOptions) {
  EXPECT_THAT(parse_tiny().encode("ba ab b"), ElementsAre(1, 0, 2, 0, 6));
  EXPECT_THAT(parse_tiny(R"("a b")", R"(["b", "a"])").encode("aba"), ElementsAre(0, 4));
  EXPECT_THAT(parse_tiny(R"("BPE")", R"("BPE", "ignore_merges": true)").encode("ba"), ElementsAre(4));
  EXPECT_THAT(parse_tiny(R"("BPE")", R"("BPE", "unk_token": "ba")").encode("axb"), ElementsAre(0, 4, 1));
  EXPECT_THAT(parse_tiny("false", "true").encode("a"), ElementsAre(2, 0));
}

TEST(Pipeline, PutsThePostProcessorsTokensAroundDocuments) {
  const Tokenizer tokenizer =
      parse_tiny(R"("post_processor": null)", R"("post_processor": {"type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "b b"}}]})");
  EXPECT_THAT(tokenizer.encode_prompt("a"), ElementsAre(5, 0));
  EXPECT_EQ(tokenizer.after_text(), 6);
}

TEST(Pipeline, FollowsTheFlagsOfAddedTokens) {
  const auto encode = [](const std::string& flag, std::string_view text) {
    return parse_tiny(R"("special")", '"' + flag + '"').encode(text);
  };
  EXPECT_THAT(encode("lstrip", "a  <s> a"), ElementsAre(0, 5, 2, 0));
  EXPECT_THAT(encode("rstrip", "a <s>  a"), ElementsAre(0, 2, 5, 0));
  EXPECT_THAT(encode("single_word", "<s> a<s>"), ElementsAre(5, 2, 0));
}

TEST(Pipeline, Normalizes) {
  const std::array<const char*, 3> cases[] = {
      {R"({"type": "NFC"})", "e\u0301\xFF\u0301\u1100\u1161\u212B", "é\xFF\u0301가Å"},
      {R"({"type": "NFD"})", "é가", "e\u0301\u1100\u1161"},
      {R"({"type": "NFKC"})", "ﬁ²\u32FF", "fi2\u32FF"},
      {R"({"type": "Lowercase"})", "AÉİ", "aéi\u0307"},
      {R"({"type": "Strip", "strip_left": true, "strip_right": true})", "\u2003 a b\n", "a b"},
      {R"({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})", "a   b", "a b"},
  };
  for (const auto& [normalizer, text, expected] : cases) {
    const Tokenizer tokenizer = with_stages(std::string(R"({"normalizer": )") + normalizer + "}");
    EXPECT_EQ(tokenizer.decode(tokenizer.encode(text)), expected);
  }
}

TEST(Pipeline, SplitsWithEachBehavior) {
  using enum PreTokenizer::Behavior;
  const auto split = [](const Pattern& pattern, PreTokenizer::Behavior behavior, std::string_view text = "a-b--c") {
    const TextPieces pieces =
        PreTokenizer{{{PreTokenizer::Step::Kind::split, pattern, behavior}}}.apply_steps(text, {});
    std::string joined;
    for (size_t i = 0; i < pieces.ends.size(); ++i) (joined += pieces[i]) += '|';
    return joined;
  };
  const Pattern dash = Pattern::literal("-");
  EXPECT_EQ(split(dash, removed), "a|b|c|");
  EXPECT_EQ(split(dash, isolated), "a|-|b|-|-|c|");
  EXPECT_EQ(split(dash, merged_with_previous), "a-|b-|-|c|");
  EXPECT_EQ(split(dash, merged_with_next), "a|-b|-|-c|");
  EXPECT_EQ(split(dash, contiguous), "a|-|b|--|c|");
  // Where Oniguruma and PCRE2 differ.
  EXPECT_EQ(split(Pattern::regex(R"(\p{N}{1,2}+)"), isolated, "a12345"), "a|12345|");
  EXPECT_EQ(split(Pattern::regex(R"([a[bc]]+|\w+)"), isolated, "abcde\u0301."), "abc|de\u0301|.|");
  EXPECT_EQ(split(Pattern::regex(R"(\p{Han}+)"), isolated, "語。"), "語|。|");
}

TEST(Pipeline, EncodesAsSentencePieceDoes) {
  const Tokenizer first = sentencepiece(kMetaspaceFirst);
  EXPECT_THAT(first.encode("a ab b<s>aé語語", Special::allowed), ElementsAre(5, 5, 6, 4, 0, 3, 7, 8, 1));
  EXPECT_THAT(first.encode(" a"), ElementsAre(5));
  EXPECT_THAT(sentencepiece(kPrependAndReplace).encode(" a<s>a", Special::allowed), ElementsAre(2, 5, 0, 5));
  EXPECT_EQ(first.decode(first.encode("a é")), " a é");
  EXPECT_EQ(first.decode_text(first.encode("a é")), "a é");
}

TEST(Pipeline, GivesTheSameIdsAcrossASafeCut) {
  const Tokenizer tokenizers[] = {
      sentencepiece(kMetaspaceFirst), sentencepiece(kPrependAndReplace),
      with_stages(R"({"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": true},
        "added_tokens": [{"id": 299, "content": "<|endoftext|>", "lstrip": true, "rstrip": true}]})")};
  for (const Tokenizer& tokenizer : tokenizers) {
    Encoder encoder(tokenizer, 0);
    for (uint32_t seed = 0; seed < 12; ++seed) {
      const std::string text = random_text(seed, 1500);
      const size_t cut = last_safe_cut(tokenizer, text);
      ASSERT_GT(cut, 0U);
      std::vector<Token> whole;
      std::vector<Token> halves;
      encoder.encode(text, Special::allowed, whole);
      encoder.encode(text.substr(0, cut), Special::allowed, halves);
      encoder.encode(text.substr(cut), Special::allowed, halves, Place::continued);
      ASSERT_EQ(halves, whole);
    }
  }
}

TEST(Pipeline, CountsTheBytesThatItLacks) {
  testing::internal::CaptureStderr();
  EXPECT_THAT(parse_tiny().encode("axyb"), ElementsAre(3));
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("no token for 2 bytes"));
}

TEST(Pipeline, RefusesTheRestByName) {
  const std::array<const char*, 3> cases[] = {
      {"BPE", "Unigram", "Unigram"},
      {R"("normalizer": null)", R"("normalizer": {"type": "Precompiled"})", "Precompiled"},
      {R"("normalizer": null)", R"("decoder": {"type": "WordPiece"})", "WordPiece"},
      {R"("post_processor": null)", R"("post_processor": {"type": "Other"})", "Other"},
      {"ByteLevel", "UnicodeScripts", "UnicodeScripts"},
      {R"("ByteLevel")", R"("Split", "behavior": "Isolated", "pattern": {"Regex": "(x"})", "(x"},
      {R"("ByteLevel")", R"("Split", "behavior": "Isolated", "pattern": {"Regex": "[a&&b]"})", "&&"},
      {R"("BPE")", R"("BPE", "byte_fallback": true)", "byte_fallback"},
      {R"("BPE")", R"("BPE", "dropout": 0.1)", "dropout"},
      {R"("a b")", R"("a a")", "merge 1"},
      {R"("ba": 4)", R"("ba": 3)", "two tokens"},
      {R"("ba": 4)", R"("ba": 2000000000)", "2000000000"},
      {R"("ba": 4)", R"("ba": -1)", "-1"},
      {R"(["a b"])", "7", "well-formed"},
      {R"("model")", R"("other")", "not a tokenizer.json"},
  };
  for (const auto& c : cases) EXPECT_THAT([&] { parse_tiny(c[0], c[1]); }, Refuses("tiny.json", c[2]));
}

TEST(Pipeline, AddsTokensAfterTheLastId) {
  const Tokenizer grown = small_bpe().with_added_tokens({"<a>", "<|endoftext|>", "<b>"});
  EXPECT_THAT(grown.encode("<a><b><|endoftext|>", Special::allowed), ElementsAre(300, 301, 299));
  EXPECT_EQ(grown.encode(random_text(3, 500)), small_bpe().encode(random_text(3, 500)));
  EXPECT_THAT(Tokenizer::bytes().with_added_tokens({"<a>"}).encode("x<a>", Special::allowed), ElementsAre('x', 256));
}

}  // namespace
}  // namespace lmsmith
