// Values from JSON and to it, with the keys in their order.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "io/json.h"
#include "tokenizer/jinja/value.h"

namespace lmsmith::jinja {
namespace {

// The library's SAX interface.
class ValueBuilder {
 public:
  explicit ValueBuilder(Origin origin) : origin_(origin) {}

  Value result() const { return open_[0].at(0); }

  bool null() { return add(Value::none()); }
  bool boolean(bool truth) { return add(Value::boolean(truth)); }
  bool number_integer(int64_t number) { return add(Value::integer(number)); }
  bool number_unsigned(uint64_t number) {
    return add(number > INT64_MAX ? Value::real(static_cast<double>(number))
                                  : Value::integer(static_cast<int64_t>(number)));
  }
  bool number_float(double number, const std::string&) { return add(Value::real(number)); }
  bool string(std::string& text) { return add(Value::of(Text::of(std::move(text), origin_))); }
  bool key(std::string& text) { return string(text); }
  static bool binary(Json::binary_t&) { return false; }

  bool start_array(size_t) {
    if (std::ssize(open_) > kMaxJsonDepth) refuse("JSON is nested more than {} deep; flatten it", kMaxJsonDepth);
    open_.emplace_back();
    return true;
  }
  bool start_object(size_t size) { return start_array(size); }
  bool end_array() { return add(Value::of(close())); }
  bool end_object() {
    const List items = close();
    Dict entries;
    for (size_t i = 0; i + 1 < items.size(); i += 2) entries.emplace_back(items[i], items[i + 1]);
    return add(Value::of(std::move(entries)));
  }
  static bool parse_error(size_t, const std::string&, const Json::exception& error) {
    refuse("a field is not valid JSON ({}); mend it", std::string_view(error.what()).substr(0, 200));
  }

 private:
  bool add(Value value) {
    open_.back().push_back(std::move(value));
    return true;
  }
  List close() {
    List items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  Origin origin_;
  std::vector<List> open_{1};  // an object's keys and values take turns
};

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  Text out;

  void write(const Value& value, int depth) {
    using enum Value::Kind;
    if (value.is(text)) {
      write_string(value.text());
    } else if (value.is(none) || value.is(boolean)) {
      out.append(value.is(none) ? "null" : (value.is_true() ? "true" : "false"));
    } else if (value.is(real) && !std::isfinite(value.as_real())) {
      out.append(std::isnan(value.as_real()) ? "NaN" : (value.as_real() > 0 ? "Infinity" : "-Infinity"));
    } else if (value.is_number()) {
      out.append(value.repr());
    } else if (value.is(dict)) {
      write_object(value.dict(), depth);
    } else if (value.is_sequence()) {
      write_items("[]", value.list().size(), depth, [&](size_t i) { write(value.list()[i], depth + 1); });
    } else {
      refuse("{} cannot be written as JSON", value.kind_name());
    }
  }

 private:
  void write_object(Dict entries, int depth) {
    if (style_.sort_keys)
      std::ranges::stable_sort(entries, [](const auto& a, const auto& b) { return a.first < b.first; });
    write_items("{}", entries.size(), depth, [&](size_t i) {
      const auto& [key, item] = entries[i];
      write_string(key.is(Value::Kind::text) ? key.text() : to_json(key, style_));
      out.append(style_.colon);
      write(item, depth + 1);
    });
  }

  void write_items(std::string_view brackets, size_t count, int depth, const std::function<void(size_t)>& write_item) {
    const auto new_line = [&](int level) {
      if (!style_.indent) return;
      out.append("\n");
      while (level-- > 0) out.append(*style_.indent);
    };
    out.append(brackets.substr(0, 1));
    for (size_t i = 0; i < count; ++i) {
      if (i > 0) out.append(style_.comma);
      new_line(depth + 1);
      write_item(i);
    }
    if (count > 0) new_line(depth);
    out.append(brackets.substr(1));
  }

  void write_string(const Text& text) {
    out.append("\"");
    out.append(text.mapped([&](Utf8Char c, std::string_view bytes, std::string& to) {
      if (const size_t named = std::string_view("\"\\\n\r\t\b\f").find(bytes[0]); named != std::string_view::npos) {
        to += {'\\', "\"\\nrtbf"[named]};
      } else if (c.code < 0 || (c.code >= ' ' && (c.code < 0x7F || !style_.ensure_ascii))) {
        to += bytes;
      } else if (c.code < 0x10000) {
        to += fmt::format("\\u{:04x}", c.code);
      } else {
        to += fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (c.code >> 10), 0xDC00 + (c.code & 0x3FF));
      }
    }));
    out.append("\"");
  }

  const JsonStyle& style_;
};

}  // namespace

Value from_json(std::string_view json, Origin origin) {
  ValueBuilder builder(origin);
  Json::sax_parse(json, &builder);
  return builder.result();
}

Text to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value, 0);
  return std::move(writer.out);
}

}  // namespace lmsmith::jinja
