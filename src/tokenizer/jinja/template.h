// The Jinja of chat templates, as Transformers sets it up: its sandbox, tojson, raise_exception, strftime_now, break,
// continue and generation.
#pragma once

#include <ctime>
#include <string_view>

#include "tokenizer/jinja/parser.h"

namespace lmsmith::jinja {

constexpr size_t kMaxTemplateBytes = size_t{1} << 20;

// Every fault is an InputError whose message starts with the line.
class Template {
 public:
  explicit Template(std::string_view source);

  // The caller sets a Budget.
  Text render(const Dict& variables, std::time_t now) const;

 private:
  Node root_;
};

}  // namespace lmsmith::jinja
