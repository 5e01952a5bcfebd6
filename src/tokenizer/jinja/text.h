// Text that remembers where its parts came from, so that a user's words are never taken for the template's markers
// and a reply can be found in the rendered chat.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/utf8.h"

namespace lmsmith::jinja {

// The caller's own label for a part of the input, from 0, or one of these.
using Origin = int32_t;
constexpr Origin kTemplateText = -1;
constexpr Origin kGenerationBegins = -2;  // an empty span at {% generation %}
constexpr Origin kGenerationEnds = -3;

struct Span {
  size_t begin;
  size_t end;
  Origin origin;
};

struct Text {
  std::string bytes;
  std::vector<Span> spans;  // in order, and maybe empty; the template's own text has none

  static Text of(std::string bytes, Origin origin = kTemplateText);

  void append(std::string_view more);
  void append(const Text& more);
  Text slice(size_t begin, size_t end) const;
  // With what `write` appends for each character in its place.
  Text mapped(const std::function<void(Utf8Char, std::string_view, std::string&)>& write) const;
};

// Bounds the memory and time of the rendering on this thread, while it lives.
class Budget {
 public:
  Budget(size_t max_text_bytes, int64_t steps);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  static void spend_steps(int64_t steps);
  static void spend_bytes(size_t bytes);  // made or read; a step is worth 16
  static void check_text(size_t bytes);

 private:
  size_t max_text_bytes_;
  int64_t steps_;
};

}  // namespace lmsmith::jinja
