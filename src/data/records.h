// What a line of JSON Lines holds.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "data/blocks.h"
#include "io/json.h"

namespace lmsmith {

// Calls `visit` with the object on each line that is not blank, and with its place, such as "a.jsonl line 3".
void for_each_object(const Block& block, const std::function<void(Json& object, const std::string& where)>& visit);

// Both refuse what is missing or of another type. The string is moved out.
Json& field_of(Json& object, const std::string& key, const std::string& where);
std::string take_string(Json& value, const std::string& what, const std::string& where);

struct Record {
  enum class Kind : uint8_t { document, completion, conversation };

  Kind kind = Kind::document;
  std::string text;  // a document, or a prompt
  std::string completion;
  std::vector<ChatMessage> messages;
  std::string where;
};

// A line with the `text_field` is a document; else it needs `messages`, or `prompt` and `completion`.
void for_each_record(const Block& block, const std::string& text_field,
                     const std::function<void(const Record&)>& visit);

}  // namespace lmsmith
