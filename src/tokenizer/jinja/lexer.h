// Cuts a template into text and the words of its tags, with Transformers' `trim_blocks` and `lstrip_blocks`.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lmsmith::jinja {

struct Lexeme {
  // `output` and `statement` open a tag, and `close` ends it.
  enum class Kind : uint8_t { text, output, statement, close, name, string, number, symbol, end };

  Kind kind;
  std::string text;
  int line;
};

// The last is `end`.
std::vector<Lexeme> lex(std::string_view source);

[[noreturn]] void syntax_error(int line, std::string_view what);

}  // namespace lmsmith::jinja
