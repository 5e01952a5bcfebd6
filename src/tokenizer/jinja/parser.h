// A template as a tree.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/jinja/value.h"

namespace lmsmith::jinja {

struct Node {
  // With each kind, its children.
  enum class Kind : uint8_t {
    constant,
    variable,
    list,         // the items
    tuple,        // the items
    dict,         // keys and values in turn
    attribute,    // the object
    item,         // the object, the key
    slice,        // the object, start, stop, step
    call,         // the function, the arguments
    filter,       // the subject, the arguments
    test,         // the subject, the arguments
    keyword,      // the value of an argument that is named or has stars, or a parameter's default
    unary,        // the operand
    binary,       // the operands
    conditional,  // the condition, then, else; an expression or a statement
    capture,      // a block, whose output is the value

    block,       // the statements
    print,       // the value
    loop,        // the target, the sequence, the filter, the body, else
    jump,        // break or continue
    set,         // the target, the value
    macro,       // the body, the parameters
    generation,  // the body
  };

  Kind kind = Kind::constant;
  std::string name;  // of a variable, attribute, filter, test, keyword, macro, operator or jump
  std::vector<Node> children;
  Value constant;
  int line = 0;
  int depth = 0;
};

// A `block`. Bad syntax is an InputError that starts with the line.
Node parse(std::string_view source);

}  // namespace lmsmith::jinja
