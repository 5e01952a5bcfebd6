// Small helpers for ASCII text.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace lmsmith {

constexpr std::string_view kBlanks = " \t\n\v\f\r";

inline std::string_view trimmed_left(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kBlanks), text.size()));
}
inline std::string_view trimmed_right(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}
inline std::string_view trimmed(std::string_view text) { return trimmed_left(trimmed_right(text)); }

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

}  // namespace lmsmith
