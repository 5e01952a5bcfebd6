// A small trained tokenizer, and seeded text that is hard to tokenise.
#pragma once

#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/trainer.h"

namespace lmsmith {

inline std::string random_text(uint32_t seed, size_t bytes) {
  constexpr std::string_view kParts[] = {"the",  "then", "a",    "aa",   " ",    " ",      "  ",           "\n",
                                         "\r\n", "\t",   "'s",   "'LL",  "'",    "7",      "42",           ".",
                                         "?!",   "ß",    "語",   "🙂", "٣",    "\u00A0", "<|",           "|>",
                                         "he",   "T",    "\xFF", "\xE8", "\x80", "\u2003", "<|endoftext|>"};
  std::mt19937 random(seed);
  std::string text = "T";
  while (text.size() < bytes) text += kParts[random() % std::size(kParts)];
  return text;
}

inline Tokenizer trained_on(std::string_view text, int64_t size, const std::vector<std::string>& specials = {}) {
  WordCounts words;
  words.add_text(text);
  return BpeTrainer(size, specials).train(words);
}

// 300 ids, the last of them <|endoftext|>.
inline const Tokenizer& small_bpe() {
  static const Tokenizer tokenizer = trained_on(random_text(1, 5000), 300);
  return tokenizer;
}

}  // namespace lmsmith
