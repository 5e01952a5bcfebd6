// Text to token ids and back: plain bytes, or the pipeline of a tokenizer.json, with the ids that Hugging Face gives.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "platform/file.h"

namespace lmsmith {

using Token = int32_t;

// What becomes of text that spells a special token.
enum class Special : uint8_t { as_text, allowed };

// With the values of GGUF's `tokenizer.ggml.token_type`.
enum class TokenType : uint8_t { normal = 1, control = 3, user_defined = 4, unused = 5, byte = 6 };

// What comes before a stretch of text. Some tokenizers put a space at the start, or after each added token too.
enum class Place : uint8_t { start, after_token, continued };

struct ChatMessage {
  std::string role;
  std::string content;
  // The message's other fields (tool_calls, name, reasoning_content ...) as the text of a JSON object, or empty. A
  // "content" here, such as null or a list of parts, takes the place of the one above.
  std::string fields;
  bool counted = true;  // false for a reply that is not to be learnt: "weight": 0
};

struct TokenizerState;

// Immutable, cheap to copy and safe to share between threads.
class Tokenizer {
 public:
  // 256 ids, each the value of its byte, and no special token.
  static Tokenizer bytes();
  // "bytes", "gpt2", a tokenizer.json, an llm.c tokenizer .bin, RWKV's World vocabulary, a hub name, or a folder: a
  // model's, a run's or one of prepared shards.
  static Tokenizer load(std::string_view spec);
  // What `save` or Hugging Face left in exactly this folder, if anything.
  static std::optional<Tokenizer> find_in(const fs::path& folder);
  // Downloads a model's tokenizer files and returns their folder. If `required`, a model without any is refused.
  static fs::path fetch(std::string_view hub_name, bool required);

  // Ids without their text, which is all that training on shards needs. These touch neither disk nor network, and can
  // be saved and loaded like any other.
  static Tokenizer gpt2_ids();
  static Tokenizer ids_only(int64_t size, std::optional<Token> end_of_text = {});
  // For `gpt2_ids()`, GPT-2's real tokenizer; for any other, itself. The first may download; the second looks only in
  // the hub's cache and otherwise returns the tokenizer as it is.
  Tokenizer with_files() const;
  Tokenizer with_cached_files() const;

  // Copies with one thing changed.
  Tokenizer with_stop_ids(std::span<const Token> ids) const;  // besides its own
  Tokenizer with_chat_template(std::string source) const;
  Tokenizer with_added_tokens(const std::vector<std::string>& contents) const;  // special, and after the last id

  explicit Tokenizer(std::shared_ptr<const TokenizerState> state) : state_(std::move(state)) {}
  const TokenizerState& state() const { return *state_; }

  const std::string& name() const;  // for messages
  int64_t size() const;
  bool is_bytes() const;
  bool can_encode() const;  // not for ids alone, nor for an llm.c .bin, which has no merges
  bool can_decode() const;  // not for ids alone
  // Equal where every id means the same bytes, whatever files the tokenizers came from; `gpt2_ids()` has GPT-2's.
  uint64_t fingerprint() const;
  // Equal where all text and all conversations get the same ids.
  uint64_t encoding_hash() const;

  // Adds no token of its own. For much text, an Encoder is faster.
  std::vector<Token> encode(std::string_view text, Special special = Special::as_text) const;
  // As `encode`, after `begin_of_text()` if there is one.
  std::vector<Token> encode_prompt(std::string_view text, Special special = Special::as_text) const;
  // Empty for an id past `size()`, which a model with a padded vocabulary may produce.
  std::string_view bytes_of(Token id) const;
  std::string decode(std::span<const Token> ids) const;
  // As `decode`, for the ids of a whole text: without the space that some tokenizers put before it.
  std::string decode_text(std::span<const Token> ids) const;
  // What the id counts for in bits per byte: its length, or 0 for a special token.
  int64_t text_length(Token id) const;

  std::optional<Token> begin_of_text() const;  // only where the model wants one before every text, as Llama 3 does
  std::optional<Token> after_text() const;     // likewise after every text
  std::optional<Token> end_of_text() const;
  std::optional<Token> named_id(const std::string& name) const;  // of "pad_token" and the like
  std::optional<Token> bos_id() const;         // for exports: the begin of text, else bos_token, else the end of text
  const std::vector<Token>& stop_ids() const;  // generation ends at any of these; the first ends a chat turn

  // The Jinja source; empty if the model has none.
  const std::string& chat_template() const;
  // Itself if it has a template; otherwise a copy with the default one, and its end marker among the stop ids.
  Tokenizer for_chat() const;
  // The conversation and then the opening of the assistant's turn, as `for_chat()` has them.
  std::vector<Token> encode_chat(std::span<const ChatMessage> messages, Special special = Special::as_text) const;

  // Writes tokenizer.json and tokenizer_config.json, which `find_in` and Hugging Face's AutoTokenizer read.
  void save(const fs::path& folder) const;
  void save_json(const fs::path& file) const;  // tokenizer.json alone
  void save_llmc(const fs::path& file) const;  // llm.c's tokenizer .bin

  std::string spelling(Token id) const;  // as in tokenizer.json: "Ġthe"
  TokenType type_of(Token id) const;
  std::vector<std::string> merges() const;  // "Ġt he", in order of rank

 private:
  std::shared_ptr<const TokenizerState> state_;
};

// Every eos_token_id of the folder's generation_config.json and config.json.
std::vector<Token> read_eos_ids(const fs::path& folder);

}  // namespace lmsmith
