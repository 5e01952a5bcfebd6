#include "tokenizer/trainer.h"

#include <algorithm>
#include <optional>
#include <queue>
#include <utility>

#include "core/fail.h"
#include "io/log.h"
#include "tokenizer/hf_json.h"
#include "tokenizer/state.h"
#include "tokenizer/utf8.h"

namespace lmsmith {
namespace {

constexpr size_t kMaxWordBytes = 128;  // and so the longest token
constexpr size_t kMaxWords = 4'000'000;

using Pair = uint64_t;

Pair pair_of(Token left, Token right) { return static_cast<Pair>(left) << 32 | static_cast<Pair>(right); }

// The words as tokens, with the count of every pair kept up to date as merges rewrite them.
class PairCounts {
 public:
  explicit PairCounts(const WordCounts& counts) {
    for (const auto& [text, count] : counts.counts()) {
      const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
      words_.push_back({{bytes, bytes + text.size()}, count});
      for (size_t i = 1; i < text.size(); ++i) count_pair(bytes[i - 1], bytes[i], count, words_.size() - 1);
    }
  }

  std::optional<Pair> commonest() {
    std::ranges::sort(risen_);
    risen_.erase(std::unique(risen_.begin(), risen_.end()), risen_.end());
    for (const Pair pair : risen_) queue_.emplace(pairs_[pair].count, ~pair);
    risen_.clear();
    // A count that has fallen is corrected only when it comes to the top.
    while (!queue_.empty()) {
      const auto [queued, inverted] = queue_.top();
      queue_.pop();
      const int64_t count = pairs_[~inverted].count;
      if (count > 0 && count == queued) return ~inverted;
      if (count > 0) queue_.emplace(count, inverted);
    }
    return std::nullopt;
  }

  void apply(const Merge& merge) {
    for (const uint32_t index : std::exchange(pairs_[pair_of(merge.left, merge.right)].words, {})) {
      auto& [ids, count] = words_[index];
      size_t kept = 0;
      for (size_t i = 0; i < ids.size(); ++i) {
        if (i + 1 == ids.size() || ids[i] != merge.left || ids[i + 1] != merge.right) {
          ids[kept++] = ids[i];
          continue;
        }
        count_pair(merge.left, merge.right, -count, index);
        if (kept > 0) {
          count_pair(ids[kept - 1], merge.left, -count, index);
          count_pair(ids[kept - 1], merge.result, count, index);
        }
        if (i + 2 < ids.size()) {
          count_pair(merge.right, ids[i + 2], -count, index);
          count_pair(merge.result, ids[i + 2], count, index);
        }
        ids[kept++] = merge.result;
        ++i;
      }
      ids.resize(kept);
    }
  }

 private:
  struct Word {
    std::vector<Token> ids;
    int64_t count;
  };
  struct Occurrences {
    int64_t count = 0;
    std::vector<uint32_t> words;  // that have the pair, or once had
  };

  void count_pair(Token left, Token right, int64_t change, size_t word) {
    Occurrences& pair = pairs_[pair_of(left, right)];
    if (change > 0 && (pair.count == 0 || !queue_.empty())) risen_.push_back(pair_of(left, right));
    if (change > 0 && (pair.words.empty() || pair.words.back() != word)) pair.words.push_back(word);
    pair.count += change;
  }

  std::vector<Word> words_;
  std::unordered_map<Pair, Occurrences> pairs_;
  std::vector<Pair> risen_;                              // since the queue was last told
  std::priority_queue<std::pair<int64_t, Pair>> queue_;  // a count, and the pair inverted so that low ids win ties
};

}  // namespace

void WordCounts::add_text(std::string_view text) {
  Splitter().split(text, [&](std::string_view piece) {
    for (size_t at = 0; at + 1 < piece.size(); at += kMaxWordBytes)
      ++counts_[std::string(piece.substr(at, kMaxWordBytes))];
  });
}

void WordCounts::absorb(WordCounts& other) {
  for (const auto& [word, count] : other.counts_) counts_[word] += count;
  other.counts_.clear();
  if (counts_.size() <= kMaxWords) return;
  for (int64_t rare = 1; counts_.size() > kMaxWords * 3 / 4; rare *= 2)
    std::erase_if(counts_, [&](const auto& entry) { return entry.second <= rare; });
}

BpeTrainer::BpeTrainer(int64_t size, const std::vector<std::string>& more_specials)
    : size_(size), specials_{std::string(kEndOfText)} {
  for (const std::string& special : more_specials) {
    // A single piece could also be learnt as an ordinary token, and the file cannot hold both.
    int pieces = 0;
    Splitter().split(unspell(special).value_or(special), [&](std::string_view) { ++pieces; });
    if (pieces < 2 || !is_utf8(special))
      refuse("--special '{}' could be taken for ordinary text; write it in UTF-8 between marks, as in <|name|>",
             special);
    if (std::ranges::count(specials_, special) == 0) specials_.push_back(special);
  }
  const int64_t least = 256 + std::ssize(specials_);
  if (size < least || size > kMaxVocabulary)
    refuse("--vocab is {}; it must be from {} (the bytes and the special tokens) to {}", size, least, kMaxVocabulary);
}

Tokenizer BpeTrainer::untrained() const { return BpeTrainer(256 + std::ssize(specials_), specials_).train({}); }

Tokenizer BpeTrainer::train(const WordCounts& words) const {
  std::vector<std::string> pieces(256);
  for (int byte = 0; byte < 256; ++byte) pieces[byte] = static_cast<char>(byte);
  std::unordered_map<std::string, Token> learnt;  // two merges may spell the same token
  std::vector<Merge> merges;

  PairCounts pairs(words);
  const int64_t wanted = size_ - std::ssize(specials_);
  ProgressBar bar("merging", static_cast<double>(wanted));
  while (std::ssize(pieces) < wanted) {
    const std::optional<Pair> pair = pairs.commonest();
    if (!pair) break;
    const auto left = static_cast<Token>(*pair >> 32);
    const auto right = static_cast<Token>(*pair);
    const auto [entry, is_new] = learnt.try_emplace(pieces[left] + pieces[right], static_cast<Token>(pieces.size()));
    if (is_new) pieces.push_back(entry->first);
    pairs.apply(merges.emplace_back(Merge{left, right, entry->second}));
    bar.update(static_cast<double>(pieces.size()));
  }

  std::vector<Token> special_ids;
  for (const std::string& special : specials_) {
    special_ids.push_back(static_cast<Token>(pieces.size()));
    pieces.push_back(special);
  }
  if (std::ssize(pieces) < size_)
    warn("every word of the text is one token at {} ids, short of --vocab {}; give more text", pieces.size(), size_);
  return make_tokenizer(parse_tokenizer_json(write_tokenizer_json(pieces, merges, special_ids), "the new tokenizer"));
}

}  // namespace lmsmith
