// Cuts a template into text and tags, and runs its statements.
#include "tokenizer/jinja.h"

#include "core/fail.h"
#include "core/text.h"
#include "tokenizer/jinja_expression.h"

namespace lmsmith {
namespace {

using jinja::Expression;
using jinja::unsupported;
using jinja::Value;

constexpr size_t kMaxSourceBytes = size_t{1} << 20;
constexpr int kMaxDepth = 32;
constexpr int64_t kMaxVisitsPerMessage = 10'000;

struct Part {
  char opener;  // '{' for an expression, '%' for a statement and 0 for text
  std::string_view body;
};

size_t find_tag(std::string_view source) {
  size_t at = source.find('{');
  while (at < source.size() && (at + 1 == source.size() || !contains("{%#", source.substr(at + 1, 1))))
    at = source.find('{', at + 1);
  return at;
}

// Where the tag that opens `source` closes, outside any string.
size_t find_closer(std::string_view source) {
  const char closer[] = {source[1] == '{' ? '}' : source[1], '}', 0};
  char quote = 0;
  for (size_t at = 2; at < source.size(); ++at) {
    const char c = source[at];
    if (quote == 0 && source.substr(at).starts_with(closer)) return at;
    if (quote != 0 && c == '\\') ++at;
    if (source[1] != '#' && (c == '\'' || c == '"') && (quote == 0 || quote == c)) quote = quote == 0 ? c : '\0';
  }
  unsupported("a tag that is never closed");
}

std::vector<Part> cut_into_parts(std::string_view source) {
  if (source.size() > kMaxSourceBytes) unsupported("more than 1 MiB of text");
  if (source.ends_with('\n')) source.remove_suffix(1);
  std::vector<Part> parts;
  bool at_line_start = true;
  for (size_t tag = find_tag(source); tag != std::string_view::npos; tag = find_tag(source)) {
    std::string_view text = source.substr(0, tag);
    source.remove_prefix(tag);
    const char opener = source[1];
    std::string_view body = source.substr(2, find_closer(source) - 2);
    source.remove_prefix(body.size() + 4);

    const std::string_view unindented = text.substr(0, text.find_last_not_of(" \t") + 1);
    if (body.starts_with('-')) {
      body.remove_prefix(1);
      text = trimmed_right(text);
    } else if (opener != '{' && (unindented.empty() ? at_line_start : unindented.ends_with('\n'))) {
      text = unindented;
    }
    at_line_start = opener != '{' && source.starts_with('\n');
    if (at_line_start) source.remove_prefix(1);
    if (body.ends_with('-')) {
      body.remove_suffix(1);
      source = trimmed_left(source);
    }
    parts.push_back({0, text});
    if (opener != '#') parts.push_back({opener, body});
  }
  parts.push_back({0, source});
  return parts;
}

class Renderer {
 public:
  Renderer(std::string_view source, const TemplateInput& input)
      : parts_(cut_into_parts(source)),
        scope_{input.messages},
        visits_left_(kMaxVisitsPerMessage * (std::ssize(input.messages) + 1)) {
    scope_.variables["messages"] = {Value::Kind::messages, 0, std::ssize(input.messages)};
    scope_.variables["add_generation_prompt"] = Value::of(input.add_generation_prompt);
    scope_.variables["bos_token"] = Value::of(input.bos_token);
    scope_.variables["eos_token"] = Value::of(input.eos_token);
  }

  std::vector<Fragment> render() {
    close(run(true, 0), "");
    return std::move(out_);
  }

 private:
  static void close(std::string_view found, std::string_view expected) {
    if (found != expected) unsupported(fmt::format("'{}' where '{}' was expected", found, expected));
  }

  // Up to a statement that ends or continues the enclosing one, whose word is returned. Only `live` parts take effect.
  std::string_view run(bool live, int depth) {
    if (depth > kMaxDepth) unsupported(fmt::format("statements nested more than {} deep", kMaxDepth));
    while (next_ < parts_.size()) {
      if (--visits_left_ < 0) unsupported("too many tags or rounds of its loops");
      const Part& part = parts_[next_++];
      Expression tag(part.body, scope_);
      if (part.opener != '%') {
        if (live) print(part.opener == 0 ? Value::of(std::string(part.body)) : tag.evaluate());
        continue;
      }
      const std::string_view word = tag.name();
      if (word == "if") {
        run_if(live, depth);
      } else if (word == "for") {
        run_for(tag, live, depth);
      } else if (word == "set") {
        if (live) assign(tag);
      } else if (word != "generation" && word != "endgeneration") {  // Transformers' marks around a reply
        if (word == "elif" || word == "else" || word == "endif" || word == "endfor") return word;
        unsupported(fmt::format("the statement {}", word));
      }
    }
    return "";
  }

  void run_if(bool open, int depth) {
    std::string_view word = "elif";
    while (word == "elif" || word == "else") {
      Expression tag(parts_[next_ - 1].body, scope_);
      const bool taken = open && (tag.name() == "else" || tag.evaluate().is_true());
      open = open && !taken;
      word = run(taken, depth + 1);
    }
    close(word, "endif");
  }

  void run_for(Expression& tag, bool live, int depth) {
    const size_t body = next_;
    if (live) {
      const std::string variable(tag.name());
      tag.expect("in");
      const Value list = tag.evaluate();
      if (list.kind != Value::Kind::messages) unsupported("a loop over anything but the messages");
      const auto outer = scope_.variables;  // what a round sets is forgotten after it
      for (int64_t round = 0; round < list.count; ++round) {
        scope_.variables[variable] = {Value::Kind::message, list.number + round};
        scope_.variables["loop"] = {Value::Kind::loop, round, list.count};
        run(true, depth + 1);
        next_ = body;
        scope_.variables = outer;
      }
    }
    close(run(false, depth + 1), "endfor");
  }

  void assign(Expression& tag) {
    const std::string variable(tag.name());
    tag.expect("=");
    Value value = tag.evaluate();
    scope_.variables[variable] = std::move(value);
  }

  void print(const Value& value) {
    if (value.kind != Value::Kind::text && value.kind != Value::Kind::undefined) unsupported("output that is not text");
    for (const Fragment& fragment : value.text) {
      if (fragment.message == Fragment::kTemplate && !out_.empty() && out_.back().message == Fragment::kTemplate) {
        out_.back().text += fragment.text;
      } else {
        out_.push_back(fragment);
      }
    }
  }

  std::vector<Part> parts_;
  size_t next_ = 0;
  jinja::Scope scope_;
  int64_t visits_left_;
  std::vector<Fragment> out_;
};

}  // namespace

std::vector<Fragment> render_template(std::string_view source, const TemplateInput& input) {
  return Renderer(source, input).render();
}

}  // namespace lmsmith
