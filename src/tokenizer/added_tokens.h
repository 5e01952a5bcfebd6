// Added tokens: strings that become one id wherever they stand, before the text around them is split.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/bpe.h"
#include "tokenizer/trie.h"

namespace lmsmith {

struct AddedToken {
  Token id;
  std::string content;
  bool special = false;
  bool single_word = false;  // not inside a word
  bool lstrip = false;       // swallows the white space before it
  bool rstrip = false;       // and after it
};

class AddedTokens {
 public:
  struct Match {
    size_t begin;
    size_t end;
    Token id;  // kNoToken, at the end of the text, if there is no match
  };
  // Whether a special token that is spelled from `begin` to `end` counts.
  using Filter = std::function<bool(size_t begin, size_t end)>;

  void add(AddedToken token);
  const std::vector<AddedToken>& list() const { return tokens_; }
  size_t longest() const { return longest_; }

  // The leftmost token from `from` on, and of those the longest. Without a filter, no special token counts.
  Match find(std::string_view text, size_t from, const Filter& counts) const;
  Match find(std::string_view text, size_t from, Special special) const;

 private:
  std::vector<AddedToken> tokens_;
  Trie trie_;  // gives an index into `tokens_`
  size_t longest_ = 0;
  bool all_special_ = true;
};

}  // namespace lmsmith
