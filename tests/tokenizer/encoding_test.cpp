// Splitting, merging and learning. tests/interop compares the ids with Hugging Face's.
#include <map>

#include "support/testing.h"
#include "support/tokenizers.h"
#include "tokenizer/encoder.h"
#include "tokenizer/state.h"
#include "tokenizer/utf8.h"

namespace lmsmith {
namespace {

using Kind = Splitter::Kind;
using Digits = Splitter::Digits;
using testing::ElementsAre;

constexpr Splitter kGpt2{};
constexpr Splitter kSmolLm{Kind::gpt2, Digits::each};
constexpr Splitter kDigitRuns{Kind::gpt2, Digits::runs};
constexpr Splitter kLlama3{Kind::llama3};
constexpr Splitter kQwen2{Kind::qwen2};

std::string pieces_of(const Splitter& splitter, std::string_view text) {
  std::string joined;
  splitter.split(text, [&](std::string_view piece) { (joined += piece) += '|'; });
  return joined;
}

TEST(Splitter, FollowsItsPattern) {
  const std::tuple<Splitter, const char*, const char*> cases[] = {
      {kGpt2, "I'm  DON'T\n\nx", "I|'m| | DON|'|T|\n|\n|x|"},
      {kGpt2, "a  12345 ?! \n", "a| | 12345| ?!| \n|"},
      {kGpt2, "é\u2003\u2003語\u180E", "é|\u2003|\u2003|語|\u180E|"},
      {kGpt2, "a\xFF.\xE8z", "a|\xFF.\xE8|z|"},
      {kSmolLm, "a  12 b", "a|  |1|2| b|"},
      {kDigitRuns, "a  12 b", "a|  |12| b|"},
      {kLlama3, "DON'T (go) 12345", "DON|'T| (|go|)| |123|45|"},
      {kLlama3, "a.\n\n \n  b(c", "a|.\n\n| \n| | b|(c|"},
  };
  for (const auto& [splitter, text, expected] : cases) EXPECT_EQ(pieces_of(splitter, text), expected);
}

TEST(Splitter, AgreesWithPcre2) {
  std::string text = random_text(5, 30'000) + "'ſ";
  for (int32_t code = 0; code < 0x33000; ++code) {
    text += code % 2 == 0 ? "s" : " 1";
    append_utf8(text, code);  // surrogates too, which are not UTF-8
  }
  for (const std::string_view source : {kGpt2Pattern, kLlama3Pattern, kQwen2Pattern}) {
    std::string theirs;
    for (const auto [begin, end] : Pattern::regex(std::string(source)).find_all(text))
      theirs.append(text, begin, end - begin) += '|';
    const std::string ours = pieces_of(Splitter::of(source).value_or(kSmolLm), text);
    const auto same = static_cast<size_t>(std::ranges::mismatch(ours, theirs).in1 - ours.begin());
    EXPECT_EQ(ours.substr(same, 20), theirs.substr(same, 20)) << source;
  }
}

TEST(Splitter, GivesTheSamePiecesAcrossASafeCut) {
  int cuts = 0;
  for (uint32_t seed = 0; seed < 200; ++seed) {
    const std::string text = random_text(seed, 60);
    for (size_t at = 1; at + 4 <= text.size(); ++at) {
      if (!always_splits_at(text, at)) continue;
      ++cuts;
      for (const Splitter& s : {kGpt2, kSmolLm, kDigitRuns, kLlama3, kQwen2})
        ASSERT_EQ(pieces_of(s, text.substr(0, at)) + pieces_of(s, text.substr(at)), pieces_of(s, text)) << at;
    }
  }
  EXPECT_GT(cuts, 1000);
}

TEST(Encoder, NeverCutsInsideAnAddedToken) {
  const std::string text = "one two<|endoftext|>" + std::string(12, ' ');
  EXPECT_EQ(last_safe_cut(small_bpe(), text), 7U);
  EXPECT_EQ(last_safe_cut(small_bpe(), std::string(100, 'a')), 0U);
}

// The definition, taken literally.
std::vector<Token> merge_slowly(const Bpe& bpe, std::vector<Token> ids) {
  std::map<std::pair<Token, Token>, size_t> ranks;
  for (size_t rank = 0; rank < bpe.merges().size(); ++rank)
    ranks[{bpe.merges()[rank].left, bpe.merges()[rank].right}] = rank;
  for (;;) {
    std::pair<size_t, ptrdiff_t> best{SIZE_MAX, 0};
    for (ptrdiff_t i = 0; i + 1 < std::ssize(ids); ++i) {
      if (const auto found = ranks.find({ids[i], ids[i + 1]}); found != ranks.end())
        best = std::min(best, {found->second, i});
    }
    if (best.first == SIZE_MAX) return ids;
    ids[best.second] = bpe.merges()[best.first].result;
    ids.erase(ids.begin() + best.second + 1);
  }
}

TEST(Bpe, MatchesTheDefinitionAtAnyLength) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  const auto letters = [&](size_t count) {
    std::string text;
    while (text.size() < count) text += "aab"[random() % 3];
    return text;
  };
  const Tokenizer tokenizer = trained_on(letters(3000), 270);
  const Bpe& bpe = tokenizer.state().vocabulary->model.bpe;
  for (const size_t length : {1, 2, 3, 15, 64, 65, 300, 4200}) {
    const std::vector<Token> piece = Tokenizer::bytes().encode(letters(length));
    std::vector<Token> ids = piece;
    bpe.merge(ids, 0);
    EXPECT_EQ(ids, merge_slowly(bpe, piece)) << length;
  }
}

TEST(Bpe, FollowsAMergeThatReachesAcrossWindows) {
  // The last byte swallows the letters before it one by one, from the far end.
  constexpr Token kLetters = 9000;
  std::vector<Merge> merges;
  for (Token id = 1; id <= kLetters; ++id) merges.push_back({0, id, id + 1});
  std::vector<Token> ids(kLetters, 0);
  ids.push_back(1);
  Bpe(merges).merge(ids, 0);
  EXPECT_THAT(ids, ElementsAre(kLetters + 1));
}

TEST(Tokenizer, DecodesToAnyInput) {
  std::string every_byte;
  for (int byte = 0; byte < 256; ++byte) every_byte += static_cast<char>(byte);
  const Tokenizer ascii = trained_on("the cat sat on the mat, and then the cat sat on a hat", 270);
  for (const Tokenizer& tokenizer : {Tokenizer::bytes(), ascii, small_bpe()}) {
    for (const std::string& text :
         {every_byte, std::string("ß語🙂"), random_text(2, 20000), std::string(100'001, 'a')})
      EXPECT_EQ(tokenizer.decode(tokenizer.encode(text)), text);
  }
  EXPECT_THAT(Tokenizer::bytes().encode("a\xFF"), ElementsAre(97, 255));
}

TEST(Tokenizer, TakesTheSpellingOfASpecialTokenAsTextUnlessAllowed) {
  EXPECT_THAT(small_bpe().encode("<|endoftext|>"), testing::Not(testing::Contains(299)));
  EXPECT_THAT(small_bpe().encode("x<|endoftext|>y", Special::allowed), ElementsAre('x', 299, 'y'));
  EXPECT_EQ(small_bpe().text_length(299), 0);
  EXPECT_EQ(small_bpe().bytes_of(300), "");
}

TEST(Trainer, MergesTheCommonestPairFirst) {
  const Tokenizer tokenizer = trained_on("aaaa\naaaa\naaaa\nab\nab\nbc\nca", 261, {"<|x|>"});
  EXPECT_THAT(tokenizer.merges(), ElementsAre("a a", "aa aa", "a b"));
  EXPECT_EQ(tokenizer.size(), 261);
  EXPECT_EQ(tokenizer.end_of_text(), 259);
  EXPECT_EQ(tokenizer.spelling(260), "<|x|>");
  EXPECT_EQ(trained_on("ab", 1000).size(), 258);
  EXPECT_THAT([] { trained_on("ab", 256); }, Refuses("--vocab", "257"));
  EXPECT_THAT([] { trained_on("ab", 300, {"the"}); }, Refuses("--special", "the"));
}

TEST(Utf8Stream, HoldsBackHalfACharacter) {
  Utf8Stream stream;
  EXPECT_EQ(stream.push("a\xF0\x9F"), "a");
  EXPECT_EQ(stream.push("\x99\x82\xFF\xE8"), "🙂\xFF");
  EXPECT_EQ(stream.finish(), "\xE8");
}

}  // namespace
}  // namespace lmsmith
