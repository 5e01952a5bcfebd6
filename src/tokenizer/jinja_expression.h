// The expressions inside a chat template's tags.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/jinja.h"

namespace lmsmith::jinja {

struct Value {
  enum class Kind : uint8_t { undefined, none, number, text, messages, message, loop };

  Kind kind = Kind::undefined;
  int64_t number = 0;  // also a truth value, a message's index, the first of `messages` and a loop's round
  int64_t count = 0;   // of `messages`, and of a loop's rounds
  std::vector<Fragment> text;

  static Value of(int64_t number) { return {Kind::number, number}; }
  static Value of(std::string text) { return {Kind::text, 0, 0, {{std::move(text)}}}; }
  bool is_true() const;
};

struct Scope {
  std::span<const ChatMessage> messages;
  std::map<std::string, Value, std::less<>> variables;
};

[[noreturn]] void unsupported(std::string_view what);

// Evaluates while it parses. The words of a tag are read through it too.
class Expression {
 public:
  Expression(std::string_view source, const Scope& scope) : rest_(source), scope_(scope) {}

  bool accept(std::string_view token);
  void expect(std::string_view token);
  std::string_view name();
  Value evaluate();  // all that is left

 private:
  Value conditional();
  Value either();
  Value both();
  Value negation();
  Value comparison();
  Value sum();
  Value remainder();
  Value postfix();
  Value primary();
  Value string_literal();
  Value subscript(const Value& base);
  Value field(const Value& base, const Value& key) const;
  Value unevaluated_if(bool skip, Value (Expression::*parse)());
  Value mismatch(std::string_view what) const;

  std::string_view rest_;
  const Scope& scope_;
  bool live_ = true;  // false on the side of an `and` or `or` that is not taken
  int steps_ = 0;
};

}  // namespace lmsmith::jinja
