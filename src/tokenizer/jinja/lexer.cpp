#include "tokenizer/jinja/lexer.h"

#include <algorithm>
#include <cctype>

#include "core/fail.h"
#include "core/text.h"
#include "tokenizer/text_files.h"
#include "tokenizer/unicode.h"

namespace lmsmith::jinja {
namespace {

bool is_name_char(unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c >= 0x80; }
bool is_digit(unsigned char c) { return std::isdigit(c) != 0; }

// With every line ended by \n, but for the last.
std::string with_plain_line_ends(std::string_view source) {
  std::string text;
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(with_plain_line_ends(source)), rest_(source_) {}

  std::vector<Lexeme> run() {
    for (size_t tag = find_tag(0); tag != std::string_view::npos; tag = find_tag(0)) {
      const char opener = rest_[tag + 1];
      text_before(tag);
      if (opener == '#') {
        comment();
      } else {
        words(opener);
      }
    }
    add(Lexeme::Kind::text, rest_);
    add(Lexeme::Kind::end, "");
    return std::move(lexemes_);
  }

 private:
  std::string_view take(size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }

  void add(Lexeme::Kind kind, std::string_view text) {
    if (kind != Lexeme::Kind::text || !text.empty()) lexemes_.push_back({kind, std::string(text), line_});
  }

  size_t find_tag(size_t from) const {
    size_t at = rest_.find('{', from);
    while (at < rest_.size() && (at + 1 == rest_.size() || !contains("{%#", rest_.substr(at + 1, 1))))
      at = rest_.find('{', at + 1);
    return at;
  }

  // Takes the tag's opening too.
  void text_before(size_t tag) {
    const bool at_line_start = rest_.data() == source_.data() || rest_.data()[-1] == '\n';
    std::string_view text = take(tag);
    const bool is_output = take(2) == "{{";
    const size_t line_start = text.rfind('\n') + 1;
    const size_t blank_from = start_of_space(text, text.size());
    if (rest_.starts_with('-') || rest_.starts_with('+')) {
      if (take(1) == "-") text = text.substr(0, blank_from);
    } else if (!is_output && blank_from <= line_start && (line_start > 0 || at_line_start)) {
      text = text.substr(0, line_start);
    }
    add(Lexeme::Kind::text, text);
  }

  bool accept_close(std::string_view closer) {
    const char sign = rest_.starts_with('-') || rest_.starts_with('+') ? rest_[0] : '\0';
    if (!rest_.substr(sign != 0 ? 1 : 0).starts_with(closer)) return false;
    take(sign != 0 ? 3 : 2);
    if (sign == '-') take(end_of_space(rest_, 0));
    if (sign == 0 && closer != "}}" && rest_.starts_with('\n')) take(1);
    return true;
  }

  void comment() {
    const size_t end = rest_.find("#}");
    if (end == std::string_view::npos) syntax_error(line_, "a comment is never closed");
    take(end > 0 && contains("-+", rest_.substr(end - 1, 1)) ? end - 1 : end);
    accept_close("#}");
  }

  void words(char opener) {
    const size_t first = lexemes_.size();
    add(opener == '{' ? Lexeme::Kind::output : Lexeme::Kind::statement, "");
    for (int braces = 0;;) {
      take(end_of_space(rest_, 0));
      if (rest_.empty()) syntax_error(lexemes_[first].line, "a tag is never closed");
      if (braces <= 0 && accept_close(opener == '{' ? "}}" : "%}")) break;
      braces += static_cast<int>(rest_[0] == '{') - static_cast<int>(rest_[0] == '}');
      word();
    }
    if (opener == '%' && lexemes_.size() == first + 2 && lexemes_.back().text == "raw") {
      lexemes_.resize(first);
      raw_text();
    } else {
      add(Lexeme::Kind::close, "the end of the tag");
    }
  }

  void raw_text() {
    for (size_t tag = rest_.find("{%"); tag != std::string_view::npos; tag = rest_.find("{%", tag + 1)) {
      const size_t name = rest_.find_first_not_of("-+ \t\n", tag + 2);
      if (name == std::string_view::npos || !rest_.substr(name).starts_with("endraw")) continue;
      text_before(tag);
      take(rest_.find("endraw") + 6);
      take(end_of_space(rest_, 0));
      if (accept_close("%}")) return;
      break;
    }
    syntax_error(line_, "raw has no endraw");
  }

  void word() {
    if (rest_[0] == '\'' || rest_[0] == '"') {
      string();
    } else if (is_digit(rest_[0])) {
      number();
    } else if (is_name_char(rest_[0])) {
      add(Lexeme::Kind::name, take(std::ranges::find_if_not(rest_, is_name_char) - rest_.begin()));
    } else {
      constexpr std::string_view kPairs[] = {"==", "!=", "<=", ">=", "//", "**"};
      add(Lexeme::Kind::symbol, take(std::ranges::count(kPairs, rest_.substr(0, 2)) > 0 ? 2 : 1));
    }
  }

  void string() {
    size_t end = 1;
    while (end < rest_.size() && rest_[end] != rest_[0]) end += rest_[end] == '\\' ? 2 : 1;
    if (end >= rest_.size()) syntax_error(line_, "a string has no closing quote");
    const std::optional<std::string> text = unescaped(take(end + 1).substr(1, end - 1));
    if (!text) syntax_error(line_, "a string has a malformed escape");
    add(Lexeme::Kind::string, *text);
  }

  void number() {
    size_t end = 0;
    const auto digits_after = [&](std::string_view lead) {
      const size_t first = end + lead.size();
      if (!rest_.substr(end).starts_with(lead) || first >= rest_.size() || !is_digit(rest_[first])) return;
      end = std::min(rest_.find_first_not_of("0123456789_", first), rest_.size());
    };
    digits_after("");
    if (lexemes_.back().text != ".") digits_after(".");  // but not in list.0.1
    for (const char* exponent : {"e", "e-", "e+"}) digits_after(exponent);
    add(Lexeme::Kind::number, take(end));
    std::erase(lexemes_.back().text, '_');
  }

  const std::string source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) { return Lexer(source).run(); }

void syntax_error(int line, std::string_view what) { refuse("line {}: {}", line, what); }

}  // namespace lmsmith::jinja
