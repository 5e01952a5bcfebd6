#include "io/json.h"

#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "io/stream.h"

namespace lmsmith {
namespace {

// Checked before parsing, because copying and printing a value recurse.
bool nests_too_deeply(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && depth <= kMaxJsonDepth; ++i) {
    const char c = text[i];
    if (c == '"') quoted = !quoted;
    if (quoted && c == '\\') ++i;
    if (!quoted && (c == '[' || c == '{')) ++depth;
    if (!quoted && (c == ']' || c == '}')) --depth;
  }
  return depth > kMaxJsonDepth;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  if (nests_too_deeply(text)) refuse("{}: JSON nested more than {} deep; flatten it", source, kMaxJsonDepth);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);  // the library's own error code
    refuse("{}: not valid JSON ({}); mend or replace it", source, reason.substr(0, 200));
  }
}

Json read_json(const std::filesystem::path& path) { return parse_json(read_text(path), path.string()); }

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace lmsmith
