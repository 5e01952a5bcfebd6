// What a loaded tokenizer answers. Files are in storage.cpp, and conversations in chat.cpp.
#include "tokenizer/tokenizer.h"

#include "core/fail.h"
#include "core/hash.h"
#include "core/text.h"
#include "tokenizer/chat.h"
#include "tokenizer/encoder.h"
#include "tokenizer/hf_config.h"
#include "tokenizer/hf_json.h"
#include "tokenizer/state.h"
#include "tokenizer/utf8.h"

namespace lmsmith {
namespace {

const Vocabulary& vocabulary_of(const Tokenizer& tokenizer) {
  if (!tokenizer.can_decode())
    refuse("the tokenizer is {}, without their text; give --tokenizer the one that made the data", tokenizer.name());
  return *tokenizer.state().vocabulary;
}

}  // namespace

Tokenizer Tokenizer::bytes() {
  static const Tokenizer tokenizer = [] {
    std::vector<std::string> pieces(256);
    for (int byte = 0; byte < 256; ++byte) pieces[byte] = static_cast<char>(byte);
    return make_tokenizer(parse_tokenizer_json(write_tokenizer_json(pieces, {}, {}), "bytes"));
  }();
  return tokenizer;
}

Tokenizer Tokenizer::gpt2_ids() {
  TokenizerState state{.name = "gpt2", .size = kGpt2Size, .fingerprint = kGpt2Fingerprint};
  state.set_end_of_text(kGpt2EndOfText);
  return make_tokenizer(std::move(state));
}

Tokenizer Tokenizer::ids_only(int64_t size, std::optional<Token> end_of_text) {
  TokenizerState state{.name = fmt::format("{} ids", size), .size = size};
  state.fingerprint = hash_bytes(state.name);
  state.set_end_of_text(end_of_text);
  return make_tokenizer(std::move(state));
}

Tokenizer Tokenizer::with_stop_ids(std::span<const Token> ids) const {
  TokenizerState state = *state_;
  state.stop_at(ids);
  return make_tokenizer(std::move(state));
}

Tokenizer Tokenizer::with_added_tokens(const std::vector<std::string>& contents) const {
  if (!can_encode())
    refuse("--add-tokens needs a tokenizer that can encode, which {} cannot; give --tokenizer one", name());
  for (const std::string& content : contents) {
    if (content.empty() || !is_utf8(content))
      refuse("--add-tokens '{}' is empty or not UTF-8; write it as in <|name|>", content);
  }
  const TokenizerState grown = parse_tokenizer_json(state_->vocabulary->json, name(),
                                                    [&](Json& root) { return add_special_tokens(root, contents); });
  TokenizerState state = *state_;
  state.size = grown.size;
  state.fingerprint = grown.fingerprint;
  state.is_bytes = grown.is_bytes;
  state.vocabulary = grown.vocabulary;
  if (!state.end_of_text) state.set_end_of_text(grown.end_of_text);
  if (const auto id = end_of_turn(state)) state.stop_first_at(*id);
  return make_tokenizer(std::move(state));
}

const std::string& Tokenizer::name() const { return state_->name; }
int64_t Tokenizer::size() const { return state_->size; }
bool Tokenizer::is_bytes() const { return state_->is_bytes; }
bool Tokenizer::can_encode() const { return can_decode() && !state_->vocabulary->json.empty(); }
bool Tokenizer::can_decode() const { return state_->vocabulary != nullptr; }
uint64_t Tokenizer::fingerprint() const { return state_->fingerprint; }
std::optional<Token> Tokenizer::begin_of_text() const { return state_->begin_of_text; }
std::optional<Token> Tokenizer::after_text() const { return state_->after_text; }
std::optional<Token> Tokenizer::end_of_text() const { return state_->end_of_text; }
const std::vector<Token>& Tokenizer::stop_ids() const { return state_->stop_ids; }
const std::string& Tokenizer::chat_template() const { return state_->chat_template; }

uint64_t Tokenizer::encoding_hash() const {
  uint64_t hash = can_decode() ? hash_bytes(state_->vocabulary->json, fingerprint()) : fingerprint();
  const auto add = [&](std::string_view text) { hash = hash_bytes(text, hash); };
  add(std::to_string(end_of_text().value_or(kNoToken)));
  for (const Token id : stop_ids()) add(std::to_string(id));
  std::string templates = chat_template();
  for (const auto& [name, source] : state_->other_templates) templates += name + source;
  add(templates);
  for (const auto& [key, content] : state_->named_tokens) {
    if (contains(templates, key)) add(key + content);
  }
  if (state_->templates_tell_time()) add(std::to_string(state_->template_time));
  return hash;
}

std::optional<Token> Tokenizer::named_id(const std::string& name) const {
  const auto found = state_->named_tokens.find(name);
  return found == state_->named_tokens.end() || !can_decode() ? std::nullopt
                                                              : state_->vocabulary->added_id(found->second);
}

std::optional<Token> Tokenizer::bos_id() const {
  if (begin_of_text()) return begin_of_text();
  return named_id("bos_token") ? named_id("bos_token") : end_of_text();
}

std::vector<Token> Tokenizer::encode(std::string_view text, Special special) const {
  Encoder encoder(*this, text.size());
  std::vector<Token> ids;
  encoder.encode(text, special, ids);
  warn_of_lacking_bytes(*this, encoder.lacking_bytes());
  return ids;
}

std::vector<Token> Tokenizer::encode_prompt(std::string_view text, Special special) const {
  std::vector<Token> ids = encode(text, special);
  if (const auto begin = begin_of_text()) ids.insert(ids.begin(), *begin);
  return ids;
}

std::string_view Tokenizer::bytes_of(Token id) const {
  return id >= 0 && id < size() ? std::string_view(vocabulary_of(*this).pieces[id]) : std::string_view();
}

std::string Tokenizer::decode(std::span<const Token> ids) const {
  std::string text;
  for (const Token id : ids) text += bytes_of(id);
  return text;
}

std::string Tokenizer::decode_text(std::span<const Token> ids) const {
  std::string text = decode(ids);
  if (text.starts_with(' ') && state_->vocabulary->strips_space) text.erase(0, 1);
  return text;
}

int64_t Tokenizer::text_length(Token id) const {
  return can_decode() && type_of(id) != TokenType::control ? std::ssize(bytes_of(id)) : 0;
}

TokenType Tokenizer::type_of(Token id) const {
  return id >= 0 && id < size() ? vocabulary_of(*this).types[id] : TokenType::unused;
}

std::string Tokenizer::spelling(Token id) const {
  if (type_of(id) == TokenType::unused) return fmt::format("[PAD{}]", id);
  if (can_encode()) return state_->vocabulary->spellings[id];
  return type_of(id) == TokenType::normal ? spell(bytes_of(id)) : std::string(bytes_of(id));
}

std::vector<std::string> Tokenizer::merges() const {
  std::vector<std::string> lines;
  for (const Merge& merge : vocabulary_of(*this).model.bpe.merges())
    lines.push_back(spelling(merge.left) + " " + spelling(merge.right));
  return lines;
}

}  // namespace lmsmith
