#include "io/fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/fail.h"

namespace lmsmith {
namespace {

std::string shown(const Json& value) { return dump_json(value).substr(0, 80); }

bool is_whole(const Json& value) { return value.is_number_integer() && value.get<int64_t>() >= 0; }

bool is_positive(const Json& value) {
  using Float = std::numeric_limits<float>;
  return value.is_number() && value.get<double>() >= Float::min() && value.get<double>() <= Float::max();
}

}  // namespace

Fields::Fields(const Json& object, std::string source) : object_(object), source_(std::move(source)) {
  if (!object.is_object()) refuse("{} holds {}, not a JSON object; mend or replace it", source_, shown(object));
}

bool Fields::has(const std::string& key) const { return object_.contains(key) && !object_[key].is_null(); }

const Json& Fields::required(const std::string& key) const {
  if (!has(key)) refuse("{} lacks \"{}\"; mend or replace it", source_, key);
  return object_[key];
}

void Fields::refuse_value(const std::string& key, std::string_view expected) const {
  refuse("{}: \"{}\" is {}, not {}; mend or replace it", source_, key, shown(object_[key]), expected);
}

int64_t Fields::integer(const std::string& key, std::optional<int64_t> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const Json& value = required(key);
  if (!is_whole(value)) refuse_value(key, "a whole number");
  return value.get<int64_t>();
}

int64_t Fields::count(const std::string& key, std::optional<int64_t> fallback) const {
  const int64_t value = integer(key, fallback);
  if (value == 0 && has(key)) refuse_value(key, "a count of 1 or more");
  return value;
}

double Fields::positive(const std::string& key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const Json& value = required(key);
  if (!is_positive(value)) refuse_value(key, "a positive number that fits fp32");
  return value.get<double>();
}

bool Fields::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!object_[key].is_boolean()) refuse_value(key, "true or false");
  return object_[key].get<bool>();
}

std::string Fields::text(const std::string& key, std::optional<std::string> fallback) const {
  if (fallback && !has(key)) return *std::move(fallback);
  if (!required(key).is_string()) refuse_value(key, "a string");
  return object_[key].get<std::string>();
}

Fields Fields::object(const std::string& key) const { return {required(key), fmt::format("{}: \"{}\"", source_, key)}; }

std::vector<int64_t> Fields::integers(const std::string& key) const {
  if (!has(key)) return {};
  const Json& list = object_[key];
  if (!list.is_array() || !std::ranges::all_of(list, is_whole)) refuse_value(key, "a list of whole numbers");
  return list.get<std::vector<int64_t>>();
}

std::vector<double> Fields::positives(const std::string& key) const {
  if (!has(key)) return {};
  const Json& list = object_[key];
  if (!list.is_array() || !std::ranges::all_of(list, is_positive)) refuse_value(key, "a list of positive numbers");
  return list.get<std::vector<double>>();
}

void Fields::allow_keys(const std::vector<std::string_view>& keys) const {
  for (const auto& item : object_.items()) {
    if (std::ranges::count(keys, item.key()) > 0 || item.value().is_null()) continue;
    refuse("{} has the key \"{}\", which lmsmith does not know; use a newer lmsmith, or mend the file", source_,
           item.key());
  }
}

void Fields::allow_only(const std::string& key, std::initializer_list<std::string_view> values) const {
  if (!has(key)) return;
  if (std::ranges::any_of(values, [&](std::string_view value) { return parse_json(value, key) == object_[key]; }))
    return;
  refuse("{}: \"{}\" is {}, which lmsmith does not implement; use a model that has {}", source_, key,
         shown(object_[key]), fmt::join(values, " or "));
}

}  // namespace lmsmith
