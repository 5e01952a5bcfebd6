// Any bytes as text: they decode back, and a safe cut changes no id.
#include "../support/tokenizers.h"
#include "fuzz.h"
#include "tokenizer/encoder.h"
#include "tokenizer/state.h"

void lmsmith::fuzz(std::string_view input) {
  const Tokenizer& tokenizer = small_bpe();
  const std::vector<Token> whole = tokenizer.encode(input, Special::allowed);
  require(tokenizer.decode(whole) == input);

  const size_t cut = last_safe_cut(tokenizer, input);
  std::vector<Token> halves;
  Encoder encoder(tokenizer, input.size());
  for (const std::string_view half : {input.substr(0, cut), input.substr(cut)})
    encoder.encode(half, Special::allowed, halves);
  require(halves == whole);

  Splitter{Splitter::Kind::llama3, Splitter::Digits::each}.split(input, [](auto piece) { require(!piece.empty()); });
}
