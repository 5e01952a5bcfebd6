#include "infer/generator.h"

#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "infer/engine.h"
#include "ops/host_sweep.h"

namespace lmsmith {

void Sampling::check() const {
  if (max_tokens < 0) refuse("--max-tokens is {}; use 0 or more", max_tokens);
  if (!(temperature >= 0)) refuse("--temperature is {}; use 0 for the likeliest token, or more", temperature);
  if (top_k < 0) refuse("--top-k is {}; use 0 for no limit, or more", top_k);
  if (!(top_p > 0 && top_p <= 1)) refuse("--top-p is {}; use more than 0 and at most 1", top_p);
  if (!(min_p >= 0 && min_p <= 1)) refuse("--min-p is {}; use 0 for no limit, or up to 1", min_p);
  if (!(repetition_penalty >= 0.01 && repetition_penalty <= 100))
    refuse("--repetition-penalty is {}; use 1 for none, or from 0.01 to 100", repetition_penalty);
}

void fail_for_logits() { fail("the model's logits are not finite; try --precision fp32, or an earlier checkpoint"); }

Token sample(std::span<const float> logits, double draw) {
  const auto vocab = static_cast<int>(logits.size());
  sampler::HostSweep sweep(logits.data(), vocab);
  const int best = sampler::likeliest(sweep, [](int, float x) { return x; });
  if (best == sampler::kNone) fail_for_logits();
  return sampler::locate(sweep, vocab, static_cast<float>(draw), [&](int, float x) { return x - logits[best]; }).id;
}

Token start_of_document(const Tokenizer& tokenizer) {
  return tokenizer.begin_of_text().value_or(tokenizer.end_of_text().value_or(tokenizer.is_bytes() ? '\n' : 0));
}

std::vector<Token> generate(Decoder& decoder, const Tokenizer& tokenizer, std::span<const Token> prompt,
                            const Sampling& sampling) {
  const Token first = start_of_document(tokenizer);
  if (prompt.empty()) prompt = {&first, 1};
  Engine engine(decoder);
  engine.add({{prompt.begin(), prompt.end()}, sampling, {tokenizer.stop_ids().begin(), tokenizer.stop_ids().end()}});
  std::vector<Token> made;
  while (engine.unfinished() > 0) {
    for (const Reply& reply : engine.step()) made.insert(made.end(), reply.tokens.begin(), reply.tokens.end());
  }
  return made;
}

}  // namespace lmsmith
