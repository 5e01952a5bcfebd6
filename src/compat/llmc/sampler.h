// The samples that llm.c prints: the same coins every time, at temperature 1, from the start of a document.
#pragma once

#include <string>

#include "infer/decoder.h"

namespace lmsmith::llmc {

// xorshift64*, as numbers from 0 up to 1.
class Coins {
 public:
  double toss();

 private:
  uint64_t state_ = 1337;
};

// The model's own where it can decode; else gpt2_tokenizer.bin in the working folder, or GPT-2's from the hub's cache.
Tokenizer tokenizer_for_samples(const Tokenizer& own, int64_t vocab);

// `length` counts the end-of-text token that it starts from. The result is valid UTF-8, or ids if the tokenizer cannot
// decode.
std::string sample_text(Decoder& decoder, const Tokenizer& tokenizer, int64_t length);

}  // namespace lmsmith::llmc
