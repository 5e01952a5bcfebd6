// Operators, filters, tests and methods. One that is not implemented is refused by name when it is reached.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "tokenizer/jinja/value.h"

namespace lmsmith::jinja {

struct Arguments {
  List positional;
  std::vector<std::pair<std::string, Value>> named;

  // By position or by name.
  Value get(size_t position, std::string_view name = {}, const Value& fallback = {}) const;
  // Refuses arguments other than these, which are in their order.
  void allow(std::string_view function, std::initializer_list<std::string_view> names) const;
};

// operators.cpp
Value apply_operator(std::string_view name, const Value& left, const Value& right);
Value attribute_of(const Value& object, std::string_view name);
Value item_of(const Value& object, const Value& key);
Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step);

// filters.cpp
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

// methods.cpp
Value call_method(std::string_view name, const Value& object, const Arguments& arguments);
Text percent_format(const Text& format, const Value& values);
size_t find_part(std::string_view text, std::string_view part, size_t from);

}  // namespace lmsmith::jinja
