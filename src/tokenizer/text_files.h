// What the readers of vocabularies and templates share.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

namespace lmsmith {

// Removes the first line from `text`, and returns it without its line feed.
inline std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

// What stands between the quotes of a Python string or bytes literal, with its escapes read; nothing if one is
// malformed.
std::optional<std::string> unescaped(std::string_view literal, bool of_bytes = false);

}  // namespace lmsmith
