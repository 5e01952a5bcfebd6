// The pipeline's model: it turns one piece of text into ids.
#pragma once

#include <array>
#include <bitset>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tokenizer/bpe.h"
#include "tokenizer/pre_tokenizer.h"
#include "tokenizer/trie.h"

namespace lmsmith {

struct TokenModel {
  // A piece starts out as a symbol for each byte, as in GPT-2, or for each character, as in SentencePiece.
  bool byte_level = true;
  std::unordered_map<int32_t, Token> character_ids;
  std::array<Token, 256> byte_ids{};  // kNoToken for a byte that has none; with characters, the byte fallback
  Token unknown = kNoToken;           // stands for what has no symbol, which is otherwise left out
  bool fuse_unknown = false;

  Bpe bpe;
  std::unordered_map<std::string, Token> whole_pieces;  // with `ignore_merges`: these bypass the merges
  Trie greedy;  // in place of all that: always the longest token, as in RWKV's World vocabulary

  // The bytes after which no merge reaches across to a ▁.
  std::bitset<256> ends_word;

  // Appends to `out`, and returns how many bytes had no symbol.
  int64_t encode(std::string_view piece, std::vector<Token>& out) const;

  // SentencePiece models take a whole text as one piece. Its words give the same ids, and can be remembered.
  size_t first_word(std::string_view piece) const {
    size_t at = ends_word.any() ? piece.find(kMetaspace, 1) : std::string_view::npos;
    while (at != std::string_view::npos && !ends_word[static_cast<uint8_t>(piece[at - 1])])
      at = piece.find(kMetaspace, at + 1);
    return std::min(at, piece.size());
  }
};

}  // namespace lmsmith
