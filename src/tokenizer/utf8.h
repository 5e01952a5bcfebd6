// UTF-8 that may be cut short or invalid.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace lmsmith {

struct Utf8Char {
  static constexpr int32_t kInvalid = -1;
  static constexpr int32_t kCutShort = -2;  // valid as far as the text goes

  int32_t code;
  int length;  // 1 unless the character is valid
};

// The character that `text`, which is not empty, starts with.
inline Utf8Char first_char(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Utf8Char::kInvalid, 1};
  const int length = lead < 0xE0 ? 2 : 3 + static_cast<int>(lead >= 0xF0);
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  int low = 0x80;
  int high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;
  int32_t code = lead & (0x7F >> length);
  for (int i = 1; i < length; ++i, low = 0x80, high = 0xBF) {
    if (i == std::ssize(text)) return {Utf8Char::kCutShort, 1};
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte < low || byte > high) return {Utf8Char::kInvalid, 1};
    code = code << 6 | (byte & 0x3F);
  }
  return {code, length};
}

// The character that `text`, which is not empty, ends with.
inline Utf8Char last_char(std::string_view text) {
  for (size_t length = 2; length <= 4 && length <= text.size(); ++length) {
    const Utf8Char c = first_char(text.substr(text.size() - length));
    if (c.length == static_cast<int>(length)) return c;
  }
  return first_char(text.substr(text.size() - 1));
}

inline bool is_utf8(std::string_view text) {
  while (!text.empty() && first_char(text).code >= 0) text.remove_prefix(first_char(text).length);
  return text.empty();
}

inline void append_utf8(std::string& text, int32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int tail = code < 0x800 ? 1 : 2 + static_cast<int>(code >= 0x10000);
  text += static_cast<char>(0xFF80 >> tail | code >> 6 * tail);
  for (int i = tail - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

// The length of `text` without a last character that is cut short.
inline size_t whole_characters(std::string_view text) {
  for (size_t i = text.size() > 3 ? text.size() - 3 : 0; i < text.size(); ++i) {
    if (first_char(text.substr(i)).code == Utf8Char::kCutShort) return i;
  }
  return text.size();
}

// Passes every byte on unchanged, but holds back the start of a character until its end arrives.
class Utf8Stream {
 public:
  std::string push(std::string_view bytes) {
    std::string ready = std::move(held_.append(bytes));
    held_ = ready.substr(whole_characters(ready));
    ready.resize(ready.size() - held_.size());
    return ready;
  }
  std::string finish() { return std::exchange(held_, {}); }

 private:
  std::string held_;
};

}  // namespace lmsmith
