#include "tokenizer/splitter.h"

#include <array>

#include "tokenizer/unicode.h"
#include "tokenizer/utf8.h"

namespace lmsmith {
namespace {

constexpr auto kAscii = [] {
  std::array<CharClass, 128> classes{};
  for (int c = 0; c < 26; ++c) classes['a' + c] = classes['A' + c] = CharClass::letter;
  for (int c = '0'; c <= '9'; ++c) classes[c] = CharClass::number;
  for (const unsigned char c : {' ', '\t', '\n', '\v', '\f', '\r'}) classes[c] = CharClass::space;
  return classes;
}();

struct Char {
  CharClass kind;
  int length;
};

[[gnu::noinline]] Char wide_char(std::string_view text) {
  const Utf8Char c = first_char(text);
  return {class_of(c.code), c.length};
}

inline Char char_at(std::string_view text, size_t at) {
  const auto byte = static_cast<uint8_t>(text[at]);
  return byte < 0x80 ? Char{kAscii[byte], 1} : wide_char(text.substr(at));
}

bool is_line_end(char c) { return c == '\r' || c == '\n'; }
bool is_continuation(char c) { return (static_cast<uint8_t>(c) & 0xC0) == 0x80; }

inline size_t end_of_run(std::string_view text, size_t at, CharClass kind) {
  while (at < text.size()) {
    const Char c = char_at(text, at);
    if (c.kind != kind) break;
    at += c.length;
  }
  return at;
}

// 's|'t|'re|'ve|'m|'ll|'d, or 0.
size_t contraction(std::string_view text, bool any_case) {
  const auto at = [&](size_t i) { return i < text.size() ? text[i] | (any_case ? 0x20 : 0) : 0; };
  if (at(1) == 's' || at(1) == 't' || at(1) == 'm' || at(1) == 'd') return 2;
  if (((at(1) == 'r' || at(1) == 'v') && at(2) == 'e') || (at(1) == 'l' && at(2) == 'l')) return 3;
  return any_case && text.starts_with("'\xC5\xBF") ? 3 : 0;  // the long s folds to s
}

// \s+(?!\S)|\s+ on a run of white space that ends at `end`: its last character goes with what follows.
size_t spaces(std::string_view text, size_t end) {
  if (end == text.size()) return end;
  size_t last = end - 1;
  while (is_continuation(text[last])) --last;
  return last > 0 ? last : end;
}

size_t gpt2_piece(std::string_view text) {
  if (const size_t length = text[0] == '\'' ? contraction(text, false) : 0) return length;
  const size_t start = text[0] == ' ' && text.size() > 1 ? 1 : 0;
  const Char first = char_at(text, start);
  const size_t end = end_of_run(text, start + first.length, first.kind);
  return first.kind == CharClass::space ? spaces(text, end) : end;
}

size_t llama3_piece(std::string_view text, int most_digits) {
  if (const size_t length = text[0] == '\'' ? contraction(text, true) : 0) return length;
  const Char first = char_at(text, 0);
  size_t end = first.length;
  const auto next_is = [&](CharClass kind) { return end < text.size() && char_at(text, end).kind == kind; };

  if (first.kind == CharClass::number) {
    for (int digits = 1; digits < most_digits && next_is(CharClass::number); ++digits) end += char_at(text, end).length;
    return end;
  }
  if (first.kind == CharClass::letter || (!is_line_end(text[0]) && next_is(CharClass::letter)))
    return end_of_run(text, end, CharClass::letter);
  if (first.kind == CharClass::other || (text[0] == ' ' && next_is(CharClass::other))) {
    end = end_of_run(text, end, CharClass::other);
    while (end < text.size() && is_line_end(text[end])) ++end;
    return end;
  }
  end = end_of_run(text, end, CharClass::space);
  const size_t last_line_end = text.substr(0, end).find_last_of("\r\n");
  return last_line_end != std::string_view::npos ? last_line_end + 1 : spaces(text, end);
}

}  // namespace

std::optional<Splitter> Splitter::of(std::string_view pattern) {
  if (pattern == kGpt2Pattern) return Splitter{Kind::gpt2};
  if (pattern == kLlama3Pattern) return Splitter{Kind::llama3};
  return pattern == kQwen2Pattern ? std::optional(Splitter{Kind::qwen2}) : std::nullopt;
}

size_t Splitter::first_segment(std::string_view text) const {
  if (digits == Digits::kept) return text.size();
  const auto numeric = [](Utf8Char c) { return c.code < 0x80 ? c.code >= '0' && c.code <= '9' : is_numeric(c.code); };
  const bool of_digits = numeric(first_char(text));
  size_t end = first_char(text).length;
  if (of_digits && digits == Digits::each) return end;
  while (end < text.size()) {
    const Utf8Char c = first_char(text.substr(end));
    if (numeric(c) != of_digits) break;
    end += c.length;
  }
  return end;
}

[[gnu::flatten]] size_t Splitter::first_piece(std::string_view text) const {
  return kind == Kind::gpt2 ? gpt2_piece(text) : llama3_piece(text, kind == Kind::llama3 ? 3 : 1);
}

bool always_splits_at(std::string_view text, size_t position) {
  if (position == 0 || is_continuation(text[position])) return false;
  size_t start = position - 1;
  while (start > 0 && position - start < 4 && is_continuation(text[start])) --start;
  const Char last = char_at(text, start);
  const CharClass before = start + last.length == position ? last.kind : CharClass::other;
  const CharClass after = char_at(text, position).kind;
  if (before == after || before == CharClass::space) return false;
  // Punctuation may be the start of a word, and may take line ends with it.
  return before != CharClass::other || (after == CharClass::space && !is_line_end(text[position]));
}

}  // namespace lmsmith
