// Sampling a continuation.
#pragma once

#include <functional>

#include "engine/decoder.h"

namespace lmsmith {

// Each field is the flag of the same name.
struct Sampling {
  int64_t max_tokens = 256;
  double temperature = 0.8;  // 0 is greedy
  int64_t top_k = 0;         // 0 is no limit
  double top_p = 0.95;
  uint64_t seed = 0;

  void check() const;  // a value out of range is an InputError
};

// The token that `draw`, from 0 to 1, picks.
Token sample(std::span<const float> logits, const Sampling& sampling, double draw);

// Called with each new token; returning false ends the text.
using OnToken = std::function<bool(Token)>;

// The new tokens, without the stop id that ended them. An empty prompt starts a document.
std::vector<Token> generate(Decoder& decoder, const Tokenizer& tokenizer, std::span<const Token> prompt,
                            const Sampling& sampling, const OnToken& on_token = {});

}  // namespace lmsmith
