// Sampling a continuation.
#pragma once

#include <functional>

#include "infer/decoder.h"
#include "lmsmith/options.h"

namespace lmsmith {

// The token that `draw`, from 0 to 1, picks.
Token sample(std::span<const float> logits, const Sampling& sampling, double draw);

// Called with each new token; returning false ends the text.
using OnToken = std::function<bool(Token)>;

// The new tokens, without the stop id that ended them. An empty prompt starts a document.
std::vector<Token> generate(Decoder& decoder, const Tokenizer& tokenizer, std::span<const Token> prompt,
                            const Sampling& sampling, const OnToken& on_token = {});

}  // namespace lmsmith
