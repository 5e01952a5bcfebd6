#include "io/terminal.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>

namespace lmsmith {

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    int32_t code = 0;
    const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
    const bool ends_line = code == '\n' || text == "\r" || text.starts_with("\r\n");
    if (length < 0) {
      shown += "\uFFFD";
    } else if (utf8proc_category(code) == UTF8PROC_CATEGORY_CC && code != '\t' && !ends_line) {
      shown += fmt::format("\\u{:04x}", code);
    } else if (code != '\r') {
      shown += text.substr(0, length);
    }
    text.remove_prefix(std::max<int64_t>(length, 1));
  }
  return shown;
}

bool wants_colour(os::Stream stream) {
  return os::is_terminal(stream) && os::environment("TERM") != "dumb" &&
         os::environment("NO_COLOR").value_or("").empty();
}

}  // namespace lmsmith
