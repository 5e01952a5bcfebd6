// Byte-pair encoding of one piece: merge the pair of lowest rank, the leftmost of equals, until none is left.
#pragma once

#include <cstdint>
#include <span>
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
  Bpe() : Bpe(std::vector<Merge>()) {}
  explicit Bpe(std::vector<Merge> merges);  // in order of rank

  const std::vector<Merge>& merges() const { return merges_; }

  // Merges the ids from `first` on, in time that is linear in their number.
  void merge(std::vector<Token>& ids, size_t first) const;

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

  int merge_short(Token* ids, int count) const;
  bool merge_in_windows(std::span<const Token> piece, size_t window, std::vector<Token>& out) const;
  std::vector<Symbol> merge_with_heap(std::span<const Token> ids) const;

  std::vector<Merge> merges_;
  std::vector<Slot> slots_;  // open addressing, at most half full
  // A bit for each hash, set if a merge has it. Unlike the slots it fits the cache, and most pairs have no merge.
  std::vector<bool> may_merge_;
};

}  // namespace lmsmith
