// The values of a template, which behave as Python's do.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tokenizer/jinja/text.h"

namespace lmsmith::jinja {

class Value;
struct Node;
using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;  // in order of insertion

// Cheap to copy. Only a namespace ever changes. Asking for the wrong kind is an InputError.
class Value {
 public:
  enum class Kind : uint8_t {
    undefined,
    none,
    boolean,
    integer,
    real,
    text,
    list,
    tuple,
    dict,
    name_space,
    loop,
    function
  };

  Value() = default;
  static Value none() { return Value(Kind::none); }
  static Value boolean(bool truth) { return Value(Kind::boolean, static_cast<int64_t>(truth)); }
  static Value integer(int64_t number) { return Value(Kind::integer, number); }
  static Value real(double number);
  static Value of(Text text);
  static Value of(std::string_view text) { return of(Text{std::string(text)}); }
  static Value of(List items, Kind kind = Kind::list);
  static Value of(Dict entries, Kind kind = Kind::dict);
  static Value loop(const Value& list, int64_t index);
  // A macro with the scope that defined it, or, without one, a function that is built in.
  static Value function(const Node* macro = nullptr, int64_t scope = 0);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_defined() const { return kind_ != Kind::undefined; }
  bool is_absent() const { return kind_ <= Kind::none; }
  bool is_whole() const { return kind_ == Kind::boolean || kind_ == Kind::integer; }
  bool is_number() const { return is_whole() || kind_ == Kind::real; }
  bool is_sequence() const { return kind_ == Kind::list || kind_ == Kind::tuple; }
  bool is_true() const;
  std::string_view kind_name() const;

  int64_t as_integer() const;  // also a loop's index and a macro's scope
  double as_real() const;
  const Text& text() const;
  const std::string& bytes() const { return text().bytes; }
  const List& list() const;  // also what a loop goes through
  const Dict& dict() const;  // also a namespace's
  Dict& attributes() const;  // of a namespace
  const Node* macro() const { return static_cast<const Node*>(shared_.get()); }

  Value find(const Value& key) const;  // in a dict; undefined if it is not there
  Value find(std::string_view key) const;
  Value elements() const;  // the list of what a loop would visit
  int64_t length() const;

  Text str() const;
  Text repr() const;

  bool operator==(const Value& other) const;
  bool operator<(const Value& other) const;

 private:
  explicit Value(Kind kind, int64_t number = 0, std::shared_ptr<const void> shared = {}, int depth = 0);
  void expect(bool holds, std::string_view wanted) const;

  Kind kind_ = Kind::undefined;
  uint8_t depth_ = 0;  // of nested lists and dicts, which bounds every recursion over a value
  int64_t number_ = 0;
  std::shared_ptr<const void> shared_;
};

void set_entry(Dict& dict, Value key, Value value);

// Every string of the result has this origin.
Value from_json(std::string_view json, Origin origin);
Value with_origin(const Value& value, Origin origin);

// The arguments of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  std::optional<std::string> indent;
  std::string comma = ", ";
  std::string colon = ": ";
  bool sort_keys = false;
};
Text to_json(const Value& value, const JsonStyle& style);

}  // namespace lmsmith::jinja
