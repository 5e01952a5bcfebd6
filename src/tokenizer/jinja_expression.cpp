#include "tokenizer/jinja_expression.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "core/fail.h"
#include "core/text.h"
#include "tokenizer/unicode.h"
#include "tokenizer/utf8.h"

namespace lmsmith::jinja {
namespace {

using Kind = Value::Kind;

constexpr int kMaxSteps = 200;  // terms in one expression, which also bounds the recursion
constexpr size_t kMaxFragments = 4096;

bool is_word_char(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

std::string joined(const Value& value) {
  std::string text;
  for (const Fragment& fragment : value.text) text += fragment.text;
  return text;
}

bool equal(const Value& a, const Value& b) {
  return a.kind == b.kind && a.number == b.number && joined(a) == joined(b);
}

// Python's str.strip(). Fragments that become empty stay, since an empty reply still has a place.
Value stripped(Value value) {
  const std::string text = joined(value);
  size_t begin = text.size();
  size_t end = 0;
  for (size_t at = 0; at < text.size();) {
    const Utf8Char c = first_char(std::string_view(text).substr(at));
    if (class_of(c.code) != CharClass::space && (c.code < 0x1C || c.code > 0x1F)) {
      begin = std::min(begin, at);
      end = at + c.length;
    }
    at += c.length;
  }
  size_t at = 0;
  for (Fragment& fragment : value.text) {
    const size_t from = std::max(at, begin);
    at += fragment.text.size();
    const size_t to = std::min(at, end);
    fragment.text = from < to ? text.substr(from, to - from) : "";
  }
  return value;
}

}  // namespace

void unsupported(std::string_view what) {
  refuse("the chat template uses {}, which is not implemented; replace it with ChatML, or remove it to get the default",
         what);
}

bool Value::is_true() const {
  if (kind == Kind::text) return !joined(*this).empty();
  if (kind == Kind::messages) return count > 0;
  return kind == Kind::message || kind == Kind::loop || number != 0;
}

bool Expression::accept(std::string_view token) {
  rest_ = trimmed_left(rest_);
  if (!rest_.starts_with(token)) return false;
  if (is_word_char(token.back()) && rest_.size() > token.size() && is_word_char(rest_[token.size()])) return false;
  rest_.remove_prefix(token.size());
  return true;
}

void Expression::expect(std::string_view token) {
  if (!accept(token)) unsupported(fmt::format("'{}' where '{}' was expected", rest_.substr(0, 40), token));
}

std::string_view Expression::name() {
  rest_ = trimmed_left(rest_);
  const std::string_view word = rest_.substr(0, std::ranges::find_if_not(rest_, is_word_char) - rest_.begin());
  if (word.empty()) unsupported(fmt::format("the expression '{}'", rest_.substr(0, 40)));
  rest_.remove_prefix(word.size());
  return word;
}

Value Expression::evaluate() {
  Value value = conditional();
  if (!trimmed(rest_).empty()) unsupported(fmt::format("'{}' in an expression", trimmed(rest_).substr(0, 40)));
  return value;
}

Value Expression::mismatch(std::string_view what) const {
  if (live_) unsupported(what);
  return {};
}

Value Expression::unevaluated_if(bool skip, Value (Expression::*parse)()) {
  const bool was_live = std::exchange(live_, live_ && !skip);
  Value value = (this->*parse)();
  live_ = was_live;
  return value;
}

Value Expression::conditional() {
  Value value = either();
  if (!accept("if")) return value;
  const bool taken = either().is_true();
  Value other = accept("else") ? unevaluated_if(taken, &Expression::conditional) : Value();
  return taken ? value : other;
}

Value Expression::either() {
  Value value = both();
  while (accept("or")) {
    Value right = unevaluated_if(value.is_true(), &Expression::both);
    if (!value.is_true()) value = std::move(right);
  }
  return value;
}

Value Expression::both() {
  Value value = negation();
  while (accept("and")) {
    Value right = unevaluated_if(!value.is_true(), &Expression::negation);
    if (value.is_true()) value = std::move(right);
  }
  return value;
}

Value Expression::negation() {
  bool negated = false;
  while (accept("not")) negated = !negated;
  Value value = comparison();
  return negated ? Value::of(!value.is_true()) : value;
}

Value Expression::comparison() {
  Value left = sum();
  if (accept("==")) return Value::of(equal(left, sum()));
  if (accept("!=")) return Value::of(!equal(left, sum()));
  const bool less = accept("<");
  if (!less && !accept(">")) return left;
  const bool or_equal = accept("=");
  const Value right = sum();
  if (left.kind != Kind::number || right.kind != Kind::number) return mismatch("an order on what is not a number");
  return Value::of(left.number == right.number ? or_equal : (left.number < right.number) == less);
}

Value Expression::sum() {
  Value value = remainder();
  for (;;) {
    const bool minus = accept("-");
    if (!minus && !accept("+") && !accept("~")) return value;
    const Value right = remainder();
    if (value.kind == Kind::number && right.kind == Kind::number) {
      value.number = static_cast<int32_t>(minus ? value.number - right.number : value.number + right.number);
    } else if (value.kind == Kind::text && right.kind == Kind::text && !minus && value.text.size() < kMaxFragments) {
      value.text.insert(value.text.end(), right.text.begin(), right.text.end());
    } else {
      value = mismatch("a sum of other things than numbers or a few strings");
    }
  }
}

Value Expression::remainder() {
  Value value = postfix();
  if (!accept("%")) return value;
  const Value divisor = postfix();
  if (value.kind != Kind::number || value.number < 0 || divisor.number <= 0)
    return mismatch("% on anything but counts");
  return Value::of(value.number % divisor.number);
}

Value Expression::postfix() {
  Value value = primary();
  for (;;) {
    if (accept("[")) {
      value = subscript(value);
    } else if (accept(".")) {
      const std::string_view key = name();
      const bool call = accept("(");
      if (call && (key != "strip" || !accept(")"))) unsupported(fmt::format("the method {}", key));
      value = call ? stripped(value) : field(value, Value::of(std::string(key)));
    } else if (accept("|")) {
      const std::string_view filter = name();
      const bool counts = filter == "length" && value.kind == Kind::messages;
      if (filter != "trim" && !counts) mismatch(fmt::format("the filter {}", filter));
      value = counts ? Value::of(value.count) : stripped(value);
    } else if (accept("is")) {
      const bool negated = accept("not");
      const std::string_view test = name();
      if (test != "defined" && test != "none" && test != "string") mismatch(fmt::format("the test {}", test));
      const Kind wanted = test == "none" ? Kind::none : Kind::text;
      value = Value::of((test == "defined" ? value.kind != Kind::undefined : value.kind == wanted) != negated);
    } else {
      return value;
    }
  }
}

// After the opening bracket: an index, a key or a slice that runs to the end.
Value Expression::subscript(const Value& base) {
  const Value key = conditional();
  const bool slice = accept(":");
  expect("]");
  if (!slice) return field(base, key);
  if (base.kind != Kind::messages || key.number < 0) return mismatch("a slice other than messages[n:]");
  const int64_t skipped = std::min(key.number, base.count);
  return {Kind::messages, base.number + skipped, base.count - skipped};
}

Value Expression::field(const Value& base, const Value& key) const {
  const std::string name = joined(key);
  if (base.kind == Kind::messages && key.kind == Kind::number) {
    const int64_t index = key.number < 0 ? base.count + key.number : key.number;
    return index >= 0 && index < base.count ? Value{Kind::message, base.number + index} : Value();
  }
  if (base.kind == Kind::message) {
    const ChatMessage& message = scope_.messages[base.number];
    if (name == "content") return {Kind::text, 0, 0, {{message.content, base.number}}};
    return name == "role" ? Value::of(message.role) : Value();
  }
  if (base.kind == Kind::loop) {
    if (name == "first") return Value::of(base.number == 0);
    if (name == "last") return Value::of(base.number == base.count - 1);
    if (name == "index0") return Value::of(base.number);
    if (name == "index") return Value::of(base.number + 1);
  }
  return mismatch(fmt::format("the field '{}'", name));
}

Value Expression::primary() {
  if (++steps_ > kMaxSteps) unsupported(fmt::format("an expression of more than {} terms", kMaxSteps));
  if (accept("(")) {
    Value value = conditional();
    expect(")");
    return value;
  }
  if (rest_.starts_with('\'') || rest_.starts_with('"')) return string_literal();
  int32_t number = 0;
  if (const auto read = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number); read.ec == std::errc()) {
    rest_.remove_prefix(read.ptr - rest_.data());
    return Value::of(number);
  }

  const std::string_view word = name();
  if (accept("(")) {
    if (word != "raise_exception") unsupported(fmt::format("the function {}", word));
    const std::string reason = joined(conditional());
    expect(")");
    if (live_) refuse("the chat template rejects this conversation: {}", reason);
    return {};
  }
  const std::string constant = lower_case(word);
  if (constant == "true" || constant == "false") return Value::of(constant == "true");
  if (constant == "none") return {Kind::none};
  const auto found = scope_.variables.find(word);
  return found == scope_.variables.end() ? Value() : found->second;
}

Value Expression::string_literal() {
  std::string text;
  for (size_t at = 1; at < rest_.size(); ++at) {
    char c = rest_[at];
    if (c == rest_[0]) {
      rest_.remove_prefix(at + 1);
      return Value::of(std::move(text));
    }
    if (c == '\\' && at + 1 < rest_.size()) {
      const size_t known = std::string_view("nrt\\'\"").find(rest_[++at]);
      if (known == std::string_view::npos) unsupported(fmt::format("the escape \\{}", rest_[at]));
      c = "\n\r\t\\'\""[known];
    }
    text += c;
  }
  unsupported("a string without its closing quote");
}

}  // namespace lmsmith::jinja
