// JSON from files that cannot be trusted. Only declarations are included, since the library is slow to compile: a
// source file that works with values includes <nlohmann/json.hpp> itself.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace lmsmith {

using Json = nlohmann::json;

constexpr int kMaxJsonDepth = 64;

// Bad syntax and nesting past the limit are InputErrors that start with `source`, such as "data.jsonl line 3".
Json parse_json(std::string_view text, std::string_view source);
Json read_json(const std::filesystem::path& path);

// Always valid JSON: bytes that are not UTF-8 become U+FFFD.
std::string dump_json(const Json& value, int indent = -1);

}  // namespace lmsmith
