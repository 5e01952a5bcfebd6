// A tokenizer as llama.cpp reads it.
#include <algorithm>
#include <array>

#include "core/fail.h"
#include "formats/gguf.h"

namespace lmsmith {
namespace {

// llama.cpp ends generation at each of these.
constexpr std::array kStopKeys{"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                               "tokenizer.ggml.eom_token_id"};

void add_vocabulary(GgufKeys& keys, const Tokenizer& tokenizer, int64_t vocab) {
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  for (Token id = 0; id < vocab; ++id) {
    TokenType type = id < tokenizer.size() ? tokenizer.type_of(id) : TokenType::unused;
    // llama.cpp would print the byte that ends a reply.
    if (tokenizer.is_bytes() && std::ranges::count(tokenizer.stop_ids(), id) > 0) type = TokenType::control;
    types.push_back(static_cast<int32_t>(type));
    if (type == TokenType::unused) {
      tokens.push_back(fmt::format("<|unused_{}|>", id));
    } else {
      tokens.push_back(tokenizer.is_bytes() ? fmt::format("\\x{:02x}", id) : tokenizer.spelling(id));
    }
  }
  keys.add_texts("tokenizer.ggml.tokens", tokens);
  keys.add_integers("tokenizer.ggml.token_type", types);
}

}  // namespace

void add_tokenizer_keys(GgufKeys& keys, const Tokenizer& tokenizer, int64_t vocab) {
  if (!tokenizer.can_encode()) {
    refuse("GGUF holds the tokenizer, and this model comes with none that can encode; name one with --tokenizer");
  }
  if (tokenizer.size() > vocab) {
    refuse("the tokenizer {} has {} ids, more than the model's {}; name one that fits with --tokenizer",
           tokenizer.name(), tokenizer.size(), vocab);
  }
  // RWKV's greedy matcher is the one kind that takes any bytes, with no merges.
  keys.add_text("tokenizer.ggml.model", tokenizer.is_bytes() ? "rwkv" : "gpt2");
  if (!tokenizer.is_bytes()) {
    keys.add_text("tokenizer.ggml.pre", tokenizer.gguf_pre_tokenizer());
    keys.add_texts("tokenizer.ggml.merges", tokenizer.merges());
  }
  add_vocabulary(keys, tokenizer, vocab);

  const std::optional<Token> begin = tokenizer.begin_of_text() ? tokenizer.begin_of_text() : tokenizer.end_of_text();
  if (begin) keys.add_count("tokenizer.ggml.bos_token_id", *begin);
  keys.add_flag("tokenizer.ggml.add_bos_token", tokenizer.begin_of_text().has_value());
  const std::vector<Token>& stops = tokenizer.stop_ids();
  for (size_t i = 0; i < std::min(stops.size(), kStopKeys.size()); ++i) keys.add_count(kStopKeys[i], stops[i]);
  if (!tokenizer.chat_template().empty()) keys.add_text("tokenizer.chat_template", tokenizer.chat_template());
}

}  // namespace lmsmith
