// Jinja's filters and tests, and Transformers' tojson.
#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/fail.h"
#include "core/text.h"
#include "tokenizer/jinja/builtins.h"

namespace lmsmith::jinja {
namespace {

// A path such as "function.name"; an absent one gives the value itself.
Value along(Value value, const Value& path) {
  if (!path.is(Value::Kind::text)) return path.is_absent() ? value : item_of(value, path);
  const Value keys = call_method("split", path, {{Value::of(".")}});
  for (const Value& key : keys.list()) value = item_of(value, key);
  return value;
}

Value sort_key(const Value& item, const Value& path, const Value& case_sensitive) {
  const Value key = along(item, path);
  return key.is(Value::Kind::text) && !case_sensitive.is_true() ? call_method("lower", key, {}) : key;
}

Value sorted(const Value& items, const Value& path, const Value& case_sensitive, const Value& reverse) {
  Dict keyed;
  for (const Value& item : items.list()) keyed.emplace_back(sort_key(item, path, case_sensitive), item);
  std::ranges::stable_sort(
      keyed, [&](const auto& a, const auto& b) { return reverse.is_true() ? b.first < a.first : a.first < b.first; });
  List out;
  for (const auto& entry : keyed) out.push_back(entry.second);
  return Value::of(std::move(out));
}

Arguments without_first(Arguments arguments, size_t count) {
  List& list = arguments.positional;
  list.erase(list.begin(), list.begin() + static_cast<ptrdiff_t>(std::min(count, list.size())));
  return arguments;
}

// select, reject, selectattr and rejectattr.
Value selected(std::string_view name, const List& items, const Arguments& arguments) {
  const size_t first = name.ends_with("attr") ? 1 : 0;
  const Value test = arguments.get(first);
  const Arguments rest = without_first(arguments, first + 1);
  List kept;
  for (const Value& item : items) {
    Budget::spend_steps(1);
    const Value value = first == 1 ? along(item, arguments.get(0)) : item;
    if ((test.is_defined() ? apply_test(test.bytes(), value, rest) : value.is_true()) == name.starts_with("select"))
      kept.push_back(item);
  }
  return Value::of(std::move(kept));
}

Value mapped(const List& items, const Arguments& arguments) {
  const bool by_attribute = arguments.positional.empty();
  if (!by_attribute && arguments.get(0).bytes() == "map") refuse("map of map is not implemented");
  const Arguments rest = without_first(arguments, 1);
  List out;
  for (const Value& item : items) {
    const Value value =
        by_attribute ? along(item, arguments.get(0, "attribute")) : apply_filter(arguments.get(0).bytes(), item, rest);
    out.push_back(by_attribute && !value.is_defined() ? arguments.get(0, "default") : value);
  }
  return Value::of(std::move(out));
}

// Nothing if `name` is not a filter of lists.
std::optional<Value> list_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  constexpr std::string_view kNames[] = {"select", "reject", "selectattr", "rejectattr", "map",
                                         "list",   "first",  "last",       "reverse",    "join",
                                         "sort",   "unique", "min",        "max",        "sum"};
  if (std::ranges::count(kNames, name) == 0) return std::nullopt;
  const bool lazy = name == "map" || name.starts_with("select") || name.starts_with("reject");
  const Value all = lazy && !subject.is_true() ? Value::of(List()) : subject.elements();
  const List& items = all.list();
  if (lazy) return name == "map" ? mapped(items, arguments) : selected(name, items, arguments);
  if (name == "list") return Value::of(items);
  if (name == "first" || name == "last") return item_of(all, Value::integer(name == "first" ? 0 : -1));
  if (name == "reverse") return slice_of(subject.is(Value::Kind::text) ? subject : all, {}, {}, Value::integer(-1));
  if (name == "sort")
    return sorted(all, arguments.get(2, "attribute"), arguments.get(1, "case_sensitive"), arguments.get(0, "reverse"));
  if (name == "min" || name == "max") {
    return item_of(
        sorted(all, arguments.get(1, "attribute"), arguments.get(0, "case_sensitive"), Value::boolean(name == "max")),
        Value::integer(0));
  }
  if (name == "sum") {
    Value total = arguments.get(1, "start", Value::integer(0));
    Budget::spend_steps(all.length());
    for (const Value& item : items) total = apply_operator("+", total, along(item, arguments.get(0, "attribute")));
    return total;
  }
  List out;
  List seen;
  for (const Value& item : items) {
    if (name == "join") {
      out.push_back(Value::of(along(item, arguments.get(1, "attribute")).str()));
    } else if (Value key = sort_key(item, arguments.get(1, "attribute"), arguments.get(0, "case_sensitive"));
               std::ranges::find(seen, key) == seen.end()) {
      seen.push_back(std::move(key));
      out.push_back(item);
    }
  }
  const Value list = Value::of(std::move(out));
  return name == "join" ? call_method("join", Value::of(arguments.get(0, "d").str()), {{list}}) : list;
}

// A number of spaces, or the text itself.
Value indentation(const Value& width) { return width.is_whole() ? apply_operator("*", Value::of(" "), width) : width; }

Value as_json(const Value& subject, const Arguments& arguments) {
  arguments.allow("tojson", {"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = arguments.get(0, "ensure_ascii").is_true(),
                  .sort_keys = arguments.get(3, "sort_keys").is_true()};
  if (const Value indent = arguments.get(1, "indent"); !indent.is_absent()) {
    style.indent = indentation(indent).bytes();
    style.comma = ",";
  }
  if (const Value separators = arguments.get(2, "separators"); !separators.is_absent()) {
    style.comma = item_of(separators, Value::integer(0)).bytes();
    style.colon = item_of(separators, Value::integer(1)).bytes();
  }
  return Value::of(to_json(subject, style));
}

Value indented(const Value& subject, const Arguments& arguments) {
  const Value margin = indentation(arguments.get(0, "width", Value::integer(4)));
  const Value lines = call_method("split", subject, {{Value::of("\n")}});
  Text out;
  for (bool first = true; const Value& line : lines.list()) {
    if (!first) out.append("\n");
    if (first ? arguments.get(1, "first").is_true() : line.is_true() || arguments.get(2, "blank").is_true())
      out.append(margin.text());
    out.append(line.text());
    first = false;
  }
  return Value::of(std::move(out));
}

Value as_number(const Value& subject, bool whole, const Arguments& arguments) {
  arguments.allow(whole ? "int" : "float", {"default"});
  if (whole && subject.is_whole()) return Value::integer(subject.as_integer());
  double number = subject.is_number() ? subject.as_real() : NAN;
  if (subject.is(Value::Kind::text)) {
    Budget::spend_bytes(subject.bytes().size());
    const std::string text(trimmed(subject.bytes()));
    char* end = nullptr;
    number = std::strtod(text.c_str(), &end);
    if (text.empty() || *end != 0) number = NAN;
  }
  if (std::isnan(number) || (whole && std::abs(number) >= 0x1p63))
    return arguments.get(0, "default", whole ? Value::integer(0) : Value::real(0));
  return whole ? Value::integer(static_cast<int64_t>(number)) : Value::real(number);
}

Value html_escaped(const Text& text) {
  return Value::of(text.mapped([](Utf8Char, std::string_view bytes, std::string& to) {
    constexpr std::string_view kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    const size_t entity = std::string_view("&<>'\"").find(bytes[0]);
    to += entity == std::string_view::npos ? bytes : kEntities[entity];
  }));
}

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (name == "tojson") return as_json(subject, arguments);
  if (name == "length" || name == "count") return Value::integer(subject.length());
  if (name == "string" || name == "safe") return Value::of(subject.str());
  if (name == "trim") return call_method("strip", Value::of(subject.str()), {{arguments.get(0, "chars")}});
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "title" || name == "replace")
    return call_method(name, Value::of(subject.str()), arguments);
  if (name == "default" || name == "d") {
    const bool keeps = arguments.get(1, "boolean").is_true() ? subject.is_true() : subject.is_defined();
    return keeps ? subject : arguments.get(0, "default_value", Value::of(""));
  }
  if (name == "items") return subject.is_defined() ? call_method(name, subject, {}) : Value::of(List());
  if (name == "dictsort") {
    const Value place = Value::integer(arguments.get(1, "by") == Value::of("value") ? 1 : 0);
    return sorted(call_method("items", subject, {}), place, arguments.get(0, "case_sensitive"),
                  arguments.get(2, "reverse"));
  }
  if (name == "int" || name == "float") return as_number(subject, name == "int", arguments);
  if (name == "abs") return subject.as_real() < 0 ? apply_operator("-", Value::integer(0), subject) : subject;
  if (name == "indent") return indented(subject, arguments);
  if (name == "escape" || name == "e") return html_escaped(subject.str());
  if (name == "format")
    return Value::of(percent_format(subject.str(), Value::of(arguments.positional, Value::Kind::tuple)));
  if (std::optional<Value> result = list_filter(name, subject, arguments)) return *result;
  refuse("the filter {} is not implemented", name);
}

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  using enum Value::Kind;
  constexpr std::pair<std::string_view, Value::Kind> kKinds[] = {
      {"undefined", undefined}, {"none", none},   {"boolean", boolean}, {"integer", integer},
      {"float", real},          {"string", text}, {"mapping", dict},    {"callable", function}};
  for (const auto& [test, kind] : kKinds) {
    if (name == test) return subject.is(kind);
  }
  if (name == "defined") return subject.is_defined();
  if (name == "true" || name == "false") return subject.is(boolean) && subject.is_true() == (name == "true");
  if (name == "number") return subject.is_number();
  if (name == "iterable" || name == "sequence")
    return subject.is_sequence() || subject.is(text) || subject.is(dict) || subject.is(undefined);
  if (name == "sameas") return subject.kind() == arguments.get(0).kind() && subject == arguments.get(0);
  if (name == "odd" || name == "even" || name == "divisibleby")
    return apply_operator("%", subject, arguments.get(0, "num", Value::integer(2))).is_true() == (name == "odd");

  constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
      {"eq", "=="}, {"equalto", "=="}, {"ne", "!="},         {"lt", "<"},  {"lessthan", "<"},
      {"le", "<="}, {"gt", ">"},       {"greaterthan", ">"}, {"ge", ">="}, {"in", "in"}};
  for (const auto& [test, symbol] : kComparisons) {
    if (name == test || name == symbol) return apply_operator(symbol, subject, arguments.get(0)).is_true();
  }
  refuse("the test {} is not implemented", name);
}

}  // namespace lmsmith::jinja
