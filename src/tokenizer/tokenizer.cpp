// What a loaded tokenizer answers. Files are in storage.cpp, and conversations in chat.cpp.
#include "tokenizer/tokenizer.h"

#include "core/fail.h"
#include "core/hash.h"
#include "tokenizer/encoder.h"
#include "tokenizer/hf_json.h"
#include "tokenizer/state.h"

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

const std::string& Tokenizer::name() const { return state_->name; }
int64_t Tokenizer::size() const { return state_->size; }
bool Tokenizer::is_bytes() const { return state_->is_bytes; }
bool Tokenizer::can_encode() const { return can_decode() && !state_->vocabulary->json.empty(); }
bool Tokenizer::can_decode() const { return state_->vocabulary != nullptr; }
uint64_t Tokenizer::fingerprint() const { return state_->fingerprint; }
std::optional<Token> Tokenizer::begin_of_text() const { return state_->begin_of_text; }
std::optional<Token> Tokenizer::end_of_text() const { return state_->end_of_text; }
const std::vector<Token>& Tokenizer::stop_ids() const { return state_->stop_ids; }
const std::string& Tokenizer::chat_template() const { return state_->chat_template; }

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

int64_t Tokenizer::text_length(Token id) const {
  return can_decode() && type_of(id) != TokenType::control ? std::ssize(bytes_of(id)) : 0;
}

TokenType Tokenizer::type_of(Token id) const {
  return id >= 0 && id < size() ? vocabulary_of(*this).types[id] : TokenType::unused;
}

std::string Tokenizer::spelling(Token id) const {
  if (type_of(id) == TokenType::unused) return fmt::format("[PAD{}]", id);
  return type_of(id) == TokenType::normal ? spell(bytes_of(id)) : std::string(bytes_of(id));
}

std::vector<std::string> Tokenizer::merges() const {
  std::vector<std::string> lines;
  for (const Merge& merge : vocabulary_of(*this).bpe.merges())
    lines.push_back(spelling(merge.left) + " " + spelling(merge.right));
  return lines;
}

std::string Tokenizer::gguf_pre_tokenizer() const {
  const Vocabulary& vocabulary = vocabulary_of(*this);
  if (!can_encode()) refuse("the tokenizer {} has no merges, which GGUF needs; give a tokenizer.json", name());
  const bool llama3 = vocabulary.splitter.pattern == Splitter::Pattern::llama3;
  const bool ignores_merges = !vocabulary.whole_pieces.empty();
  const Splitter::Digits digits = vocabulary.splitter.digits;
  if (llama3 && digits == Splitter::Digits::kept) return ignores_merges ? "llama-bpe" : "smaug-bpe";
  if (!llama3 && !ignores_merges && digits != Splitter::Digits::runs)
    return digits == Splitter::Digits::each ? "smollm" : "gpt-2";
  refuse("llama.cpp has no pre-tokenizer that splits text as {} does; export with --format hf", name());
}

}  // namespace lmsmith
