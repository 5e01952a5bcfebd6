// Learning a byte-level BPE.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tokenizer/tokenizer.h"

namespace lmsmith {

// How often each piece of a text occurs, under GPT-2's pre-tokenizer.
class WordCounts {
 public:
  void add_text(std::string_view text);
  // Empties `other`. Past a few million distinct words the rarest are forgotten, so that memory is bounded.
  void absorb(WordCounts& other);

  const std::unordered_map<std::string, int64_t>& counts() const { return counts_; }

 private:
  std::unordered_map<std::string, int64_t> counts_;
};

class BpeTrainer {
 public:
  // Ids 0 to 255 are the bytes, the merges follow, and the last are <|endoftext|> and `more_specials`.
  BpeTrainer(int64_t size, const std::vector<std::string>& more_specials);

  // With no merge yet, but cutting text as the trained one will.
  Tokenizer untrained() const;

  // Always merges the commonest pair, and of equals that with the lowest ids. If the text runs out of pairs, the
  // tokenizer is smaller than asked for, with a warning.
  Tokenizer train(const WordCounts& words) const;

 private:
  int64_t size_;
  std::vector<std::string> specials_;
};

}  // namespace lmsmith
