// Byte-pair encoding of one piece: merge the pair of lowest rank, the leftmost of equals, until none is left.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "tokenizer/tokenizer.h"

namespace lmsmith {

constexpr Token kNoToken = -1;

struct Merge {
  Token left;
  Token right;
  Token result;
};

class Bpe {
 public:
  using ByteIds = std::array<Token, 256>;  // kNoToken for a byte that is left out

  Bpe() = default;
  Bpe(const ByteIds& byte_ids, std::vector<Merge> merges);  // in order of rank

  Token id_of(uint8_t byte) const { return byte_ids_[byte]; }
  const std::vector<Merge>& merges() const { return merges_; }

  // Appends to `out`. Time is linear in the length of the piece.
  void encode(std::string_view piece, std::vector<Token>& out) const;

 private:
  using Rule = uint64_t;  // a merge's rank above its result, so that the least comes first
  static constexpr Rule kNoRule = UINT64_MAX;

  struct Slot {
    uint64_t pair = 0;
    Rule rule = kNoRule;
  };
  struct Symbol {
    Token id;
    int32_t previous;
    int32_t next;
  };

  size_t slot_of(uint64_t pair) const;
  Rule rule_for(Token left, Token right) const;

  void encode_short(std::string_view piece, std::vector<Token>& out) const;
  bool encode_in_windows(std::string_view piece, size_t window, std::vector<Token>& out) const;
  std::vector<Symbol> merge_with_heap(std::string_view text) const;

  ByteIds byte_ids_{};
  std::vector<Merge> merges_;
  std::vector<Slot> slots_;  // open addressing, at most half full
  // A bit for each hash, set if a merge has it. Unlike the slots it fits the cache, and most pairs have no merge.
  std::vector<bool> may_merge_;
};

}  // namespace lmsmith
