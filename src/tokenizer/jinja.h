// The part of Jinja that chat templates use: for, if and set; strings, numbers, fields, slices, comparisons and `trim`.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/tokenizer.h"

namespace lmsmith {

// Rendered text remembers where it came from, so that a user's words are never taken for the template's markers.
struct Fragment {
  static constexpr int64_t kTemplate = -1;

  std::string text;
  int64_t message = kTemplate;  // whose content this is
};

struct TemplateInput {
  std::span<const ChatMessage> messages;
  bool add_generation_prompt = false;
  std::string bos_token;
  std::string eos_token;
};

// As Transformers renders it, with `trim_blocks` and `lstrip_blocks`. Any other feature of Jinja is an InputError.
std::vector<Fragment> render_template(std::string_view source, const TemplateInput& input);

}  // namespace lmsmith
