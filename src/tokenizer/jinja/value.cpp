#include "tokenizer/jinja/value.h"

#include <algorithm>
#include <bit>

#include "core/fail.h"
#include "tokenizer/unicode.h"

namespace lmsmith::jinja {
namespace {

constexpr int kMaxValueDepth = 100;

// As Python writes it: the fewest digits that read back, and never as a whole number.
std::string real_text(double number) {
  std::string text = fmt::format("{}", number);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
  return text;
}

Text quoted(const Text& text) {
  const char quote =
      text.bytes.find('\'') != std::string::npos && text.bytes.find('"') == std::string::npos ? '"' : '\'';
  Text out{{quote}};
  out.append(text.mapped([&](Utf8Char c, std::string_view bytes, std::string& to) {
    const size_t named = std::string_view("\n\r\t\\").find(bytes[0]);
    if (named != std::string_view::npos || bytes[0] == quote) {
      to += {'\\', bytes[0] == quote ? quote : "nrt\\"[named]};
    } else if (c.code < 0 || is_printable(c.code)) {
      to += bytes;
    } else {
      const int digits = c.code < 0x100 ? 2 : (c.code < 0x10000 ? 4 : 8);
      to += fmt::format("\\{}{:0{}x}", "xuU"[digits / 4], c.code, digits);
    }
  }));
  out.append(std::string{quote});
  return out;
}

}  // namespace

Value::Value(Kind kind, int64_t number, std::shared_ptr<const void> shared, int depth)
    : kind_(kind), depth_(static_cast<uint8_t>(depth)), number_(number), shared_(std::move(shared)) {
  if (depth > kMaxValueDepth) refuse("a value is nested more than {} deep", kMaxValueDepth);
}

Value Value::real(double number) { return Value(Kind::real, std::bit_cast<int64_t>(number)); }

Value Value::of(Text text) {
  Budget::spend_bytes(2 * sizeof text);
  return Value(Kind::text, 0, std::make_shared<Text>(std::move(text)));
}

Value Value::of(List items, Kind kind) {
  Budget::spend_bytes((items.size() + 2) * sizeof(Value));
  int depth = 0;
  for (const Value& item : items) depth = std::max<int>(depth, item.depth_);
  return Value(kind, 0, std::make_shared<List>(std::move(items)), depth + 1);
}

Value Value::of(Dict entries, Kind kind) {
  Budget::spend_bytes((entries.size() + 1) * 2 * sizeof(Value));
  int depth = 0;
  for (const auto& [key, item] : entries) depth = std::max<int>({depth, key.depth_, item.depth_});
  return Value(kind, 0, std::make_shared<Dict>(std::move(entries)), depth + 1);
}

Value Value::loop(const Value& list, int64_t index) { return Value(Kind::loop, index, list.shared_, list.depth_); }

Value Value::function(const Node* macro, int64_t scope) {
  return Value(Kind::function, scope, {std::shared_ptr<const void>(), macro});  // which its template owns
}

std::string_view Value::kind_name() const {
  constexpr std::string_view kNames[] = {
      "an undefined value", "none",   "a boolean", "an integer", "a float", "a string", "a list", "a tuple", "a dict",
      "a namespace",        "a loop", "a function"};
  return kNames[static_cast<int>(kind_)];
}

void Value::expect(bool holds, std::string_view wanted) const {
  if (!holds) refuse("{} stands where {} should be", kind_name(), wanted);
}

bool Value::is_true() const {
  if (is(Kind::text)) return !bytes().empty();
  if (is_sequence() || is(Kind::dict)) return length() > 0;
  return is_number() ? as_real() != 0 : !is_absent();
}

int64_t Value::as_integer() const {
  expect(is_whole() || is(Kind::loop) || is(Kind::function), "an integer");
  return number_;
}

double Value::as_real() const {
  expect(is_number(), "a number");
  return is_whole() ? static_cast<double>(number_) : std::bit_cast<double>(number_);
}

const Text& Value::text() const {
  expect(is(Kind::text), "a string");
  return *static_cast<const Text*>(shared_.get());
}

const List& Value::list() const {
  expect(is_sequence() || is(Kind::loop), "a list");
  return *static_cast<const List*>(shared_.get());
}

const Dict& Value::dict() const {
  expect(is(Kind::dict) || is(Kind::name_space), "a dict");
  return *static_cast<const Dict*>(shared_.get());
}

Dict& Value::attributes() const {
  expect(is(Kind::name_space), "a namespace");
  return const_cast<Dict&>(dict());
}

// From the back, since of a key that JSON gives twice the last counts.
Value Value::find(const Value& key) const {
  const auto found =
      std::find_if(dict().rbegin(), dict().rend(), [&](const auto& entry) { return entry.first == key; });
  return found == dict().rend() ? Value() : found->second;
}

Value Value::find(std::string_view key) const {
  const Dict& entries = dict();
  Budget::spend_steps(std::ssize(entries) / 4);
  const auto has_key = [&](const auto& entry) { return entry.first.is(Kind::text) && entry.first.bytes() == key; };
  const auto found = std::find_if(entries.rbegin(), entries.rend(), has_key);
  return found == entries.rend() ? Value() : found->second;
}

Value Value::elements() const {
  if (is_sequence()) return *this;
  List items;
  if (is(Kind::dict)) {
    for (const auto& entry : dict()) items.push_back(entry.first);
  } else if (is_defined()) {
    expect(is(Kind::text), "a list");
    for (size_t at = 0; at < bytes().size(); at += items.back().bytes().size())
      items.push_back(of(text().slice(at, at + first_char(std::string_view(bytes()).substr(at)).length)));
  }
  return of(std::move(items));
}

int64_t Value::length() const {
  if (is(Kind::text)) {
    Budget::spend_bytes(bytes().size());
    return std::ranges::count_if(bytes(), [](uint8_t byte) { return (byte & 0xC0) != 0x80; });
  }
  if (is(Kind::dict)) return std::ssize(dict());
  return is_defined() ? std::ssize(list()) : 0;
}

Text Value::str() const {
  Text out;
  if (is_defined()) out.append(is(Kind::text) ? text() : repr());
  return out;
}

Text Value::repr() const {
  if (is(Kind::text)) return quoted(text());
  if (is(Kind::integer)) return {std::to_string(number_)};
  if (is(Kind::real)) return {real_text(as_real())};
  if (is(Kind::boolean)) return {number_ != 0 ? "True" : "False"};
  if (is_absent()) return {is_defined() ? "None" : "Undefined"};
  expect(is_sequence() || is(Kind::dict), "something that can be printed");
  const std::string_view brackets = is(Kind::dict) ? "{}" : (is(Kind::list) ? "[]" : "()");
  Text out{{brackets[0]}};
  for (int64_t i = 0; i < length(); ++i) {
    if (i > 0) out.append(", ");
    if (is(Kind::dict)) {
      out.append(dict()[i].first.repr());
      out.append(": ");
    }
    out.append(is(Kind::dict) ? dict()[i].second.repr() : list()[i].repr());
  }
  if (is(Kind::tuple) && length() == 1) out.append(",");
  out.append(brackets.substr(1));
  return out;
}

bool Value::operator==(const Value& other) const {
  Budget::spend_steps(1);
  if (is_number() && other.is_number())
    return is_whole() && other.is_whole() ? number_ == other.number_ : as_real() == other.as_real();
  if (kind_ != other.kind_) return false;
  if (shared_ == other.shared_) return number_ == other.number_;
  if (is(Kind::text)) {
    Budget::spend_bytes(std::min(bytes().size(), other.bytes().size()));
    return bytes() == other.bytes();
  }
  if (is_sequence()) return list() == other.list();
  const auto in_other = [&](const auto& entry) { return other.find(entry.first) == entry.second; };
  return is(Kind::dict) && length() == other.length() && std::ranges::all_of(dict(), in_other);
}

bool Value::operator<(const Value& other) const {
  Budget::spend_bytes(is(Kind::text) ? bytes().size() : 0);
  if (is(Kind::text)) return bytes() < other.bytes();
  if (is_sequence())
    return std::lexicographical_compare(list().begin(), list().end(), other.list().begin(), other.list().end());
  return as_real() < other.as_real();
}

void set_entry(Dict& dict, Value key, Value value) {
  const auto found = std::ranges::find(dict, key, &Dict::value_type::first);
  if (found == dict.end()) {
    dict.emplace_back(std::move(key), std::move(value));
  } else {
    found->second = std::move(value);
  }
}

Value with_origin(const Value& value, Origin origin) {
  if (value.is(Value::Kind::text)) return Value::of(Text::of(value.bytes(), origin));
  if (value.is_sequence()) {
    List items;
    for (const Value& item : value.list()) items.push_back(with_origin(item, origin));
    return Value::of(std::move(items));
  }
  if (!value.is(Value::Kind::dict)) return value;
  Dict entries;
  for (const auto& [key, item] : value.dict())
    entries.emplace_back(with_origin(key, origin), with_origin(item, origin));
  return Value::of(std::move(entries));
}

}  // namespace lmsmith::jinja
