#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "core/text.h"
#include "tokenizer/jinja/builtins.h"

namespace lmsmith::jinja {
namespace {

using Kind = Value::Kind;

bool holds(const Value& container, const Value& part) {
  if (container.is(Kind::text)) {
    Budget::spend_bytes(container.bytes().size());
    return find_part(container.bytes(), part.bytes(), 0) != std::string_view::npos;
  }
  if (container.is(Kind::dict)) return container.find(part).is_defined();
  const Value items = container.elements();
  return std::ranges::find(items.list(), part) != items.list().end();
}

Value joined(const Value& left, const Value& right) {
  if (left.is(Kind::text)) {
    Budget::check_text(left.bytes().size() + right.bytes().size());
    Text text = left.str();
    text.append(right.text());
    return Value::of(std::move(text));
  }
  Budget::spend_steps(left.length() + right.length());
  List items = left.list();
  items.insert(items.end(), right.list().begin(), right.list().end());
  return Value::of(std::move(items), left.kind());
}

Value repeated(const Value& part, int64_t times) {
  Text text;
  List items;
  for (; times > 0; --times) {
    if (part.is(Kind::text)) {
      text.append(part.text());
    } else {
      Budget::spend_bytes(part.list().size() * 2 * sizeof(Value));
      items.insert(items.end(), part.list().begin(), part.list().end());
    }
  }
  return part.is(Kind::text) ? Value::of(std::move(text)) : Value::of(std::move(items), part.kind());
}

// In floating point, which is exact for the whole numbers that are let through.
Value arithmetic(std::string_view name, const Value& left, const Value& right) {
  const double a = left.as_real();
  const double b = right.as_real();
  if (b == 0 && (name == "/" || name == "//" || name == "%")) refuse("it divides by zero");
  double result = 0;
  if (name == "+") result = a + b;
  if (name == "-") result = a - b;
  if (name == "*") result = a * b;
  if (name == "/") result = a / b;
  if (name == "//") result = std::floor(a / b);
  if (name == "%") result = std::fmod(a, b) + (std::fmod(a, b) * b < 0 ? b : 0);
  if (name == "**") result = std::pow(a, b);
  if (!left.is_whole() || !right.is_whole() || name == "/" || (name == "**" && b < 0)) return Value::real(result);
  if (std::max({std::abs(a), std::abs(b), std::abs(result)}) >= 0x1p53) refuse("it computes with an integer past 2^53");
  return Value::integer(static_cast<int64_t>(result));
}

Value loop_attribute(const Value& loop, std::string_view name) {
  const int64_t index = loop.as_integer();
  const int64_t after = loop.length() - 1 - index;
  if (name == "index0" || name == "index") return Value::integer(index + static_cast<int64_t>(name == "index"));
  if (name == "revindex0" || name == "revindex")
    return Value::integer(after + static_cast<int64_t>(name == "revindex"));
  if (name == "first" || name == "last") return Value::boolean((name == "first" ? index : after) == 0);
  if (name == "length") return Value::integer(loop.length());
  if (name == "previtem" && index > 0) return loop.list()[index - 1];
  if (name == "nextitem" && after > 0) return loop.list()[index + 1];
  return {};
}

// In Python these come before a dict's keys as attributes, and after them as items.
bool is_dict_method(std::string_view name) {
  return name == "items" || name == "keys" || name == "values" || name == "get";
}

}  // namespace

Value Arguments::get(size_t position, std::string_view name, const Value& fallback) const {
  if (position < positional.size()) return positional[position];
  const auto found = std::ranges::find(named, name, &std::pair<std::string, Value>::first);
  return found == named.end() ? fallback : found->second;
}

void Arguments::allow(std::string_view function, std::initializer_list<std::string_view> names) const {
  if (positional.size() > names.size()) refuse("{} with {} arguments is not implemented", function, positional.size());
  for (const auto& argument : named) {
    if (std::ranges::count(names, argument.first) == 0)
      refuse("{} with {} is not implemented", function, argument.first);
  }
}

Value apply_operator(std::string_view name, const Value& left, const Value& right) {
  if (name == "==" || name == "!=") return Value::boolean((left == right) == (name == "=="));
  if (name == "<" || name == ">=") return Value::boolean((left < right) == (name == "<"));
  if (name == ">" || name == "<=") return Value::boolean((right < left) == (name == ">"));
  if (name == "in") return Value::boolean(holds(right, left));
  if (name == "~") {
    Text text = left.str();
    text.append(right.str());
    return Value::of(std::move(text));
  }
  const auto has_parts = [](const Value& value) { return value.is(Kind::text) || value.is_sequence(); };
  if (name == "+" && has_parts(left)) return joined(left, right);
  if (name == "*" && has_parts(left)) return repeated(left, right.as_integer());
  if (name == "*" && has_parts(right)) return repeated(right, left.as_integer());
  if (name == "%" && left.is(Kind::text)) return Value::of(percent_format(left.text(), right));
  return arithmetic(name, left, right);
}

Value attribute_of(const Value& object, std::string_view name) {
  if (!object.is_defined()) refuse("it asks an undefined value for {}", name);
  if (object.is(Kind::loop)) return loop_attribute(object, name);
  if (object.is(Kind::dict) && is_dict_method(name)) return Value::function();
  return object.is(Kind::dict) || object.is(Kind::name_space) ? object.find(name) : Value();
}

Value item_of(const Value& object, const Value& key) {
  if (object.is(Kind::dict)) {
    if (Value found = key.is(Kind::text) ? object.find(key.bytes()) : object.find(key); found.is_defined())
      return found;
  }
  if (key.is(Kind::text)) return attribute_of(object, key.bytes());
  if (!object.is_defined()) refuse("it asks an undefined value for an item");
  if (!key.is_whole() || !(object.is_sequence() || object.is(Kind::text))) return {};
  const int64_t length = object.length();
  const int64_t index = key.as_integer() + (key.as_integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return {};
  return object.is_sequence() ? object.list()[index]
                              : slice_of(object, Value::integer(index), Value::integer(index + 1), {});
}

Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is(Kind::text) && !object.is_sequence()) refuse("it slices {}", object.kind_name());
  const int64_t length = object.length();
  const int64_t stride = step.is_absent() ? 1 : std::clamp(step.as_integer(), -length - 1, length + 1);
  if (stride == 0) refuse("a slice has the step 0");
  const int64_t low = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& given, bool upper) {
    if (given.is_absent()) return upper ? low + length : low;
    return std::clamp(given.as_integer() + (given.as_integer() < 0 ? length : 0), low, low + length);
  };
  const int64_t first = bound(start, stride < 0);
  const int64_t last = bound(stop, stride > 0);

  if (object.is(Kind::text) && stride == 1) {
    const auto offset = [&](int64_t characters) {
      const auto starts_it = [&](uint8_t byte) { return (byte & 0xC0) != 0x80 && characters-- == 0; };
      return static_cast<size_t>(std::find_if(object.bytes().begin(), object.bytes().end(), starts_it) -
                                 object.bytes().begin());
    };
    return Value::of(object.text().slice(offset(first), offset(std::max(first, last))));
  }
  const Value all = object.elements();
  List items;
  for (int64_t i = first; stride > 0 ? i < last : i > last; i += stride) items.push_back(all.list().at(i));
  const Value part = Value::of(std::move(items), all.kind());
  return object.is(Kind::text) ? apply_filter("join", part, {}) : part;
}

}  // namespace lmsmith::jinja
