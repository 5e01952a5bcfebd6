#include "data/records.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/text.h"

namespace lmsmith {
namespace {

std::string keys_of(const Json& object) {
  std::string keys;
  for (const auto& item : object.items()) keys += (keys.empty() ? "" : ", ") + dump_json(item.key());
  return keys.empty() ? "none" : keys.substr(0, 300);
}

std::string kind_of(const Json& value) {
  if (value.is_null()) return "null";
  return fmt::format("{} {}", value.is_structured() ? "an" : "a", value.type_name());
}

std::string take_field(Json& object, const std::string& key, const std::string& where) {
  return take_string(field_of(object, key, where), key, where);
}

std::vector<ChatMessage> take_messages(Json& list, const std::string& where) {
  if (!list.is_array()) refuse("{}: \"messages\" is {}, not a list; mend the line", where, kind_of(list));
  std::vector<ChatMessage> messages;
  for (Json& entry : list) {
    const std::string place = fmt::format("{}, message {}", where, messages.size() + 1);
    if (!entry.is_object())
      refuse("{} is {}, not an object with a role and content; mend the line", place, kind_of(entry));
    const std::string role = take_field(entry, "role", place);
    if (role != "system" && role != "user" && role != "assistant" && role != "tool")
      refuse("{} has the role {}; use system, user, assistant or tool", place, dump_json(role));
    messages.push_back({role, take_field(entry, "content", place)});
  }
  if (std::ranges::count(messages, "assistant", &ChatMessage::role) == 0)
    refuse("{}: no message has the role \"assistant\", so there is nothing to train on; mend or remove the line",
           where);
  return messages;
}

}  // namespace

void for_each_object(const Block& block, const std::function<void(Json&, const std::string&)>& visit) {
  std::string_view rest = block.bytes;
  for (int64_t number = block.first_line; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (trimmed(line).empty()) continue;
    const std::string where = fmt::format("{} line {}", block.source, number);
    if (line.starts_with('[')) refuse("{} opens a list; write one object a line, as `jq -c '.[]'` does", where);
    // The parser would take a NUL for the end, and pass over whatever follows it.
    if (line.find('\0') != std::string_view::npos)
      refuse("{}: not valid JSON (it has a NUL byte); mend or remove it", where);
    if (contains(line, "}\r{")) refuse("{} has records parted by CR alone; convert it with `tr '\\r' '\\n'`", where);
    Json object = parse_json(line, where);
    if (!object.is_object()) refuse("{} is {}, not a JSON object; write one object a line", where, kind_of(object));
    visit(object, where);
  }
}

Json& field_of(Json& object, const std::string& key, const std::string& where) {
  const auto found = object.find(key);
  if (found == object.end())
    refuse("{} has no field \"{}\" (its keys: {}); mend the line", where, key, keys_of(object));
  return *found;
}

std::string take_string(Json& value, const std::string& what, const std::string& where) {
  if (!value.is_string())
    refuse("{}: \"{}\" is {}, not a string; mend or remove the line", where, what, kind_of(value));
  return std::move(value.get_ref<std::string&>());
}

void for_each_record(const Block& block, const std::string& text_field,
                     const std::function<void(const Record&)>& visit) {
  const bool field_was_chosen = text_field != DataOptions().text_field;
  for_each_object(block, [&](Json& object, const std::string& where) {
    Record record{.where = where};
    if (object.contains(text_field)) {
      record.text = take_field(object, text_field, where);
    } else if (!field_was_chosen && object.contains("messages")) {
      record.kind = Record::Kind::conversation;
      record.messages = take_messages(object["messages"], where);
    } else if (!field_was_chosen && (object.contains("prompt") || object.contains("completion"))) {
      record.kind = Record::Kind::completion;
      record.text = take_field(object, "prompt", where);
      record.completion = take_field(object, "completion", where);
    } else {
      refuse(
          "{} has no field \"{}\" (its keys: {}); pick one with --text-field, or for fine-tuning write \"messages\", "
          "or "
          "\"prompt\" and \"completion\"",
          where, text_field, keys_of(object));
    }
    visit(record);
  });
}

}  // namespace lmsmith
