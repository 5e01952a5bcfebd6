#include "tokenizer/text_files.h"

#include <charconv>

#include "tokenizer/utf8.h"

namespace lmsmith {

std::optional<std::string> unescaped(std::string_view literal, bool of_bytes) {
  std::string text;
  for (size_t at = 0; at < literal.size();) {
    const char c = literal[at++];
    if (c != '\\' || at == literal.size()) {
      text += c;
      continue;
    }
    const char letter = literal[at];
    const size_t simple = std::string_view("abfnrtv\\'\"").find(letter);
    const size_t hex = std::string_view("xuU").find(letter);
    if (simple != std::string_view::npos || letter == '\n') {
      if (letter != '\n') text += "\a\b\f\n\r\t\v\\'\""[simple];
      ++at;
    } else if (hex != std::string_view::npos || (letter >= '0' && letter <= '7')) {
      const bool octal = hex == std::string_view::npos;
      const std::string_view digits = octal ? literal.substr(at, 3) : literal.substr(at + 1, size_t{2} << hex);
      uint32_t code = 0;
      const char* end = std::from_chars(digits.begin(), digits.end(), code, octal ? 8 : 16).ptr;
      if (code > 0x10FFFF || (!octal && end - digits.begin() != ptrdiff_t{2} << hex)) return std::nullopt;
      at = end - literal.begin();
      if (of_bytes) {
        text += static_cast<char>(code);
      } else {
        append_utf8(text, static_cast<int32_t>(code));
      }
    } else {
      text += c;  // an unknown escape stays as it is
    }
  }
  return text;
}

}  // namespace lmsmith
