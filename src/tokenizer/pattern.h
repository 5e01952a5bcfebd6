// What a step of the pipeline looks for: a string, or a regular expression as Hugging Face's Oniguruma reads it.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace lmsmith {

class Pattern {
 public:
  struct Match {
    size_t begin;
    size_t end;
  };

  static Pattern literal(std::string text);
  static Pattern regex(std::string source);  // refuses one that is malformed, or that PCRE2 would read differently

  const std::string& source() const { return source_; }
  // From the left, without overlap. A byte that is not UTF-8 counts as a control character.
  std::vector<Match> find_all(std::string_view text) const;

 private:
  std::string source_;
  std::shared_ptr<void> compiled_;  // null for a literal
};

}  // namespace lmsmith
