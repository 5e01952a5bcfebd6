#include "tokenizer/added_tokens.h"

#include <algorithm>

#include "tokenizer/unicode.h"
#include "tokenizer/utf8.h"

namespace lmsmith {
namespace {

bool touches_word(std::string_view text, size_t begin, size_t end) {
  return (begin > 0 && is_word_character(last_char(text.substr(0, begin)).code)) ||
         (end < text.size() && is_word_character(first_char(text.substr(end)).code));
}

}  // namespace

void AddedTokens::add(AddedToken token) {
  if (token.content.empty()) return;
  trie_.insert(token.content, static_cast<int32_t>(tokens_.size()));
  longest_ = std::max(longest_, token.content.size());
  all_special_ = all_special_ && token.special;
  tokens_.push_back(std::move(token));
}

AddedTokens::Match AddedTokens::find(std::string_view text, size_t from, const Filter& counts) const {
  if (tokens_.empty() || (all_special_ && !counts)) return {text.size(), text.size(), kNoToken};
  for (size_t at = from; at < text.size();) {
    const Trie::Found found = trie_.longest_prefix(text.substr(at));
    const size_t end = at + std::max<size_t>(found.length, 1);
    if (found.length > 0) {
      const AddedToken& token = tokens_[found.value];
      if ((!token.special || (counts && counts(at, end))) && !(token.single_word && touches_word(text, at, end))) {
        return {token.lstrip ? from + start_of_space(text.substr(from), at - from) : at,
                token.rstrip ? end_of_space(text, end) : end, token.id};
      }
    }
    at = end;
  }
  return {text.size(), text.size(), kNoToken};
}

AddedTokens::Match AddedTokens::find(std::string_view text, size_t from, Special special) const {
  return find(text, from, special == Special::allowed ? Filter([](size_t, size_t) { return true; }) : Filter());
}

}  // namespace lmsmith
