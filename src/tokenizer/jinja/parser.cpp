// Recursive descent, with Jinja's precedence.
#include "tokenizer/jinja/parser.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "core/fail.h"
#include "tokenizer/jinja/lexer.h"

namespace lmsmith::jinja {
namespace {

constexpr int kMaxNesting = 64;     // of brackets and statements, which bounds the parser's recursion
constexpr int kMaxTreeDepth = 256;  // which long sums and chains of elif also add to

using Words = std::initializer_list<std::string_view>;

template <class... Nodes>
std::vector<Node> nodes(Nodes&&... each) {
  std::vector<Node> all;
  (all.push_back(std::forward<Nodes>(each)), ...);
  return all;
}

class Parser {
 public:
  explicit Parser(std::string_view source) : lexemes_(lex(source)) {}

  Node run() { return statements({}); }

 private:
  using enum Node::Kind;
  using Lex = Lexeme::Kind;

  class Nested {
   public:
    explicit Nested(Parser& parser) : nesting_(++parser.nesting_) {
      if (nesting_ > kMaxNesting) parser.error(fmt::format("it is nested more than {} deep", kMaxNesting));
    }
    ~Nested() { --nesting_; }

   private:
    int& nesting_;
  };

  const Lexeme& peek(size_t ahead = 0) const { return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)]; }
  [[noreturn]] void error(std::string_view what) const { syntax_error(peek().line, what); }
  [[noreturn]] void expected(std::string_view what) const {
    error(fmt::format("'{}' stands where {} should be", peek().text.substr(0, 40), what));
  }

  bool at(Words words, size_t ahead = 0) const {
    const Lexeme& lexeme = peek(ahead);
    return (lexeme.kind == Lex::name || lexeme.kind == Lex::symbol) && std::ranges::count(words, lexeme.text) > 0;
  }
  std::string take() { return lexemes_[next_++].text; }
  bool accept(std::string_view word) {
    const bool found = at({word});
    next_ += static_cast<size_t>(found);
    return found;
  }
  void expect(std::string_view word) {
    if (!accept(word)) expected(fmt::format("'{}'", word));
  }
  std::string take_name() {
    if (peek().kind != Lex::name) expected("a name");
    return take();
  }
  void close_tag() {
    accept(":");
    if (peek().kind != Lex::close) expected("the end of the tag");
    ++next_;
  }

  Node make(Node::Kind kind, std::string name, std::vector<Node> children = {}) const {
    Node node{kind, std::move(name), std::move(children), {}, peek().line};
    for (const Node& child : node.children) node.depth = std::max(node.depth, child.depth + 1);
    if (node.depth > kMaxTreeDepth) error(fmt::format("it has more than {} terms or branches in a row", kMaxTreeDepth));
    return node;
  }
  Node literal(Value value) const { return {constant, {}, {}, std::move(value), peek().line}; }

  // Statements

  // Up to the tag that starts with one of `ends`, the last of which closes the statement; that word is not taken.
  Node statements(Words ends) {
    const Nested nested(*this);
    std::vector<Node> body;
    while (peek().kind != Lex::end) {
      const Lexeme& opening = lexemes_[next_++];
      if (opening.kind == Lex::text) {
        body.push_back(make(print, "", nodes(literal(Value::of(opening.text)))));
        continue;
      }
      if (opening.kind == Lex::statement && at(ends)) return make(Node::Kind::block, "", std::move(body));
      body.push_back(opening.kind == Lex::output ? make(print, "", nodes(expressions())) : statement());
      close_tag();
    }
    if (ends.size() > 0) error(fmt::format("{} is missing", *std::rbegin(ends)));
    return make(Node::Kind::block, "", std::move(body));
  }

  // The rest of a tag, what follows it, and the word that ends that.
  Node body_until(std::string_view end) {
    close_tag();
    Node body = statements({end});
    ++next_;
    return body;
  }

  Node statement() {
    const std::string word = take_name();
    if (word == "if") return if_statement();
    if (word == "for") return for_statement();
    if (word == "set") return set_statement();
    if (word == "macro") return macro_statement();
    if (word == "break" || word == "continue") return make(jump, word);
    if (word == "generation") return make(generation, "", nodes(body_until("endgeneration")));
    if (word == "filter") return make(print, "", nodes(filtered_block("endfilter", true)));
    error(fmt::format("the statement {} is out of place, or not implemented", word));
  }

  Node if_statement() {
    std::vector<std::pair<Node, Node>> branches;
    std::string word = "elif";
    for (; word == "elif"; word = take()) {
      Node condition = expressions();
      close_tag();
      branches.emplace_back(std::move(condition), statements({"elif", "else", "endif"}));
    }
    Node chain = word == "else" ? body_until("endif") : make(Node::Kind::block, "");
    for (auto branch = branches.rbegin(); branch != branches.rend(); ++branch)
      chain = make(conditional, "", nodes(std::move(branch->first), std::move(branch->second), std::move(chain)));
    return chain;
  }

  Node for_statement() {
    Node target = targets();
    expect("in");
    Node sequence = comma_separated(&Parser::disjunction);
    Node condition = accept("if") ? expression() : literal(Value::boolean(true));
    close_tag();
    Node body = statements({"else", "endfor"});
    Node otherwise = take() == "else" ? body_until("endfor") : make(Node::Kind::block, "");
    return make(
        loop, "",
        nodes(std::move(target), std::move(sequence), std::move(condition), std::move(body), std::move(otherwise)));
  }

  Node set_statement() {
    Node target = targets();
    if (accept(".")) target = make(attribute, take_name(), nodes(std::move(target)));
    Node value = accept("=") ? expressions() : filtered_block("endset", accept("|"));
    return make(set, "", nodes(std::move(target), std::move(value)));
  }

  // The filters come first in the source, and the block takes the place of their innermost subject.
  Node filtered_block(std::string_view end, bool has_filters) {
    std::vector<Node> filters;
    for (; has_filters; has_filters = accept("|")) filters.push_back(filter_on({}));
    Node value = make(capture, "", nodes(body_until(end)));
    for (Node& next : filters) {
      next.children[0] = std::move(value);
      value = make(filter, next.name, std::move(next.children));
    }
    return value;
  }

  Node macro_statement() {
    std::string name = take_name();
    std::vector<Node> children(1);
    expect("(");
    items_until(")", [&] {
      std::string parameter = take_name();
      children.push_back(make(keyword, std::move(parameter), nodes(accept("=") ? expression() : Node())));
    });
    children[0] = body_until("endmacro");
    return make(macro, std::move(name), std::move(children));
  }

  Node targets() { return comma_separated(&Parser::target); }
  Node target() {
    if (!accept("(")) return make(variable, take_name());
    const Nested nested(*this);
    Node inner = targets();
    expect(")");
    return inner;
  }

  // Expressions

  template <class Item>
  void items_until(std::string_view closer, const Item& parse_item) {
    while (!accept(closer)) {
      parse_item();
      if (!at({closer})) expect(",");
    }
  }

  // One thing, or a tuple of them.
  Node comma_separated(Node (Parser::*parse_item)()) {
    std::vector<Node> items = nodes((this->*parse_item)());
    if (!at({","})) return std::move(items[0]);
    while (accept(",") && !at({")", "in", "="}) && peek().kind != Lex::close) items.push_back((this->*parse_item)());
    return make(tuple, "", std::move(items));
  }

  Node expressions() { return comma_separated(&Parser::expression); }

  Node expression() {
    const Nested nested(*this);
    Node value = disjunction();
    while (accept("if")) {
      Node condition = disjunction();
      Node otherwise = accept("else") ? expression() : Node();
      value = make(conditional, "", nodes(std::move(condition), std::move(value), std::move(otherwise)));
    }
    return value;
  }

  Node chain(Words operators, Node (Parser::*operand)()) {
    Node left = (this->*operand)();
    while (at(operators)) {
      std::string name = take();
      Node right = (this->*operand)();
      left = make(binary, std::move(name), nodes(std::move(left), std::move(right)));
    }
    return left;
  }

  Node disjunction() { return chain({"or"}, &Parser::conjunction); }
  Node conjunction() { return chain({"and"}, &Parser::negation); }
  Node sum() { return chain({"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain({"~"}, &Parser::product); }
  Node product() { return chain({"*", "/", "//", "%"}, &Parser::power); }
  Node power() { return chain({"**"}, &Parser::filtered); }

  Node negation() {
    if (!accept("not")) return comparison();
    const Nested nested(*this);
    return make(unary, "not", nodes(negation()));
  }

  // a < b < c is a < b and b < c.
  Node comparison() {
    Node left = sum();
    std::optional<Node> all;
    while (at({"==", "!=", "<", "<=", ">", ">=", "in"}) || (at({"not"}) && at({"in"}, 1))) {
      const bool negated = accept("not");
      std::string name = take();
      const size_t operand = next_;
      Node right = sum();
      if (right.depth > 8 && at({"==", "!=", "<", "<=", ">", ">=", "in", "not"}))
        syntax_error(lexemes_[operand].line, "a chain of comparisons has too long a term in its middle");
      Node one = make(binary, std::move(name), nodes(std::move(left), Node(right)));
      left = std::move(right);
      if (negated) one = make(unary, "not", nodes(std::move(one)));
      if (all) one = make(binary, "and", nodes(std::move(*all), std::move(one)));
      all = std::move(one);
    }
    return all ? std::move(*all) : std::move(left);
  }

  Node filtered() {
    for (Node value = signed_term();;) {
      if (accept("|")) {
        value = filter_on(std::move(value));
      } else if (accept("is")) {
        value = test_on(std::move(value));
      } else {
        return value;
      }
    }
  }

  Node filter_on(Node subject) {
    std::string name = take_name();
    return make(filter, std::move(name), with_arguments(std::move(subject)));
  }

  Node test_on(Node subject) {
    const bool negated = accept("not");
    std::string name = take_name();
    const Lex next = peek().kind;
    const bool bare_argument = next == Lex::string || next == Lex::number || at({"[", "{"}) ||
                               (next == Lex::name && !at({"else", "or", "and", "if", "is"}));
    std::vector<Node> children = with_arguments(std::move(subject));
    if (bare_argument) children.push_back(postfix());
    Node value = make(test, std::move(name), std::move(children));
    return negated ? make(unary, "not", nodes(std::move(value))) : std::move(value);
  }

  std::vector<Node> with_arguments(Node first) {
    std::vector<Node> children = nodes(std::move(first));
    if (!accept("(")) return children;
    items_until(")", [&] {
      if (at({"*", "**"})) {
        std::string stars = take();
        return children.push_back(make(keyword, std::move(stars), nodes(expression())));
      }
      if (!at({"="}, 1)) return children.push_back(expression());
      std::string name = take_name();
      expect("=");
      children.push_back(make(keyword, std::move(name), nodes(expression())));
    });
    return children;
  }

  Node signed_term() {
    if (!at({"-", "+"})) return postfix();
    const Nested nested(*this);
    std::string name = take();
    return make(unary, std::move(name), nodes(signed_term()));
  }

  Node postfix() {
    for (Node value = primary();;) {
      if (accept(".")) {
        value = peek().kind == Lex::number ? make(item, "", nodes(std::move(value), primary()))
                                           : make(attribute, take_name(), nodes(std::move(value)));
      } else if (accept("[")) {
        value = subscript(std::move(value));
      } else if (at({"("})) {
        value = make(call, "", with_arguments(std::move(value)));
      } else {
        return value;
      }
    }
  }

  Node subscript(Node object) {
    std::vector<Node> children = nodes(std::move(object));
    do {
      children.push_back(at({":", "]"}) ? Node() : expression());
    } while (children.size() < 4 && accept(":"));
    expect("]");
    if (children.size() == 2) return make(item, "", std::move(children));
    children.resize(4);
    return make(slice, "", std::move(children));
  }

  Node primary() {
    if (peek().kind == Lex::string) {
      std::string text;
      while (peek().kind == Lex::string) text += take();
      return literal(Value::of(text));
    }
    if (peek().kind == Lex::number) {
      const std::string text = take();
      int64_t number = 0;
      const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), number);
      const bool whole = failure == std::errc() && *end == 0;
      return literal(whole ? Value::integer(number) : Value::real(std::strtod(text.c_str(), nullptr)));
    }
    if (at({"true", "True", "false", "False"})) return literal(Value::boolean(take().size() == 4));
    if (accept("none") || accept("None")) return literal(Value::none());
    if (peek().kind == Lex::name) return make(variable, take());

    std::vector<Node> items;
    if (accept("[")) {
      items_until("]", [&] { items.push_back(expression()); });
      return make(list, "", std::move(items));
    }
    if (accept("{")) {
      items_until("}", [&] {
        items.push_back(expression());
        expect(":");
        items.push_back(expression());
      });
      return make(dict, "", std::move(items));
    }
    if (!accept("(")) expected("an expression");
    Node inner = at({")"}) ? make(tuple, "") : expressions();
    expect(")");
    return inner;
  }

  const std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
  int nesting_ = 0;
};

}  // namespace

Node parse(std::string_view source) { return Parser(source).run(); }

}  // namespace lmsmith::jinja
