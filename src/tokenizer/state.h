// What a Tokenizer holds. For this room and for src/data.
#pragma once

#include <bitset>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "tokenizer/bpe.h"
#include "tokenizer/splitter.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

constexpr int64_t kMaxVocabulary = int64_t{1} << 24;
constexpr int64_t kGpt2Size = 50257;
constexpr Token kGpt2EndOfText = 50256;
constexpr uint64_t kGpt2Fingerprint = 0x2E8EFAB9C802DC04;
constexpr std::string_view kEndOfText = "<|endoftext|>";

// The large part, which copies of a tokenizer share.
struct Vocabulary {
  std::vector<std::string> pieces;  // the bytes of each id
  std::vector<TokenType> types;

  // The rest is empty for a vocabulary that only decodes.
  std::string json;  // tokenizer.json, kept as it came so that saving loses nothing
  Splitter splitter;
  Bpe bpe;
  std::bitset<256> lacking;                             // bytes without a token
  std::unordered_map<std::string, Token> whole_pieces;  // with `ignore_merges`: these bypass the merges
  std::vector<Token> added;                             // matched before the text is split; longest first
  std::bitset<256> added_starts;                        // their first bytes

  struct Match {
    size_t position;
    Token id;  // kNoToken, at the end of the text, if there is no match
  };
  // The leftmost added token, and of those the longest.
  Match find_added(std::string_view text, Special special) const;
  std::optional<Token> added_id(std::string_view text) const;
};

struct TokenizerState {
  std::string name;
  int64_t size = 0;
  uint64_t fingerprint = 0;
  bool is_bytes = false;
  std::shared_ptr<const Vocabulary> vocabulary;  // null for ids alone

  std::optional<Token> begin_of_text;
  std::optional<Token> end_of_text;
  std::vector<Token> stop_ids;
  std::string chat_template;

  static TokenizerState of(std::string name, Vocabulary vocabulary);
  void set_end_of_text(std::optional<Token> id);
  void stop_first_at(Token id);
};

inline Tokenizer make_tokenizer(TokenizerState state) {
  return Tokenizer(std::make_shared<const TokenizerState>(std::move(state)));
}

// Files spell each byte as one printable character. `unspell` gives nothing for any other text.
std::string spell(std::string_view bytes);
std::optional<std::string> unspell(std::string_view spelling);

}  // namespace lmsmith
