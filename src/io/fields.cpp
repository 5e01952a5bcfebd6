#include "io/fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/fail.h"

namespace lmsmith {
namespace {

std::string shown(const Json& value) { return dump_json(value).substr(0, 80); }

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
  if (!value.is_number_integer() || value.get<int64_t>() < 0) refuse_value(key, "a whole number");
  return value.get<int64_t>();
}

int64_t Fields::count(const std::string& key, std::optional<int64_t> fallback) const {
  const int64_t value = integer(key, fallback);
  if (value == 0 && has(key)) refuse_value(key, "a count of 1 or more");
  return value;
}

double Fields::positive(const std::string& key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  using Float = std::numeric_limits<float>;
  const Json& value = required(key);
  if (!value.is_number() || value.get<double>() < Float::min() || value.get<double>() > Float::max()) {
    refuse_value(key, "a positive number that fits fp32");
  }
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

void Fields::allow_only(const std::string& key, std::initializer_list<std::string_view> values) const {
  if (!has(key)) return;
  if (std::ranges::any_of(values, [&](std::string_view value) { return parse_json(value, key) == object_[key]; }))
    return;
  refuse("{}: \"{}\" is {}, which lmsmith does not implement; use a model that has {}", source_, key,
         shown(object_[key]), fmt::join(values, " or "));
}

}  // namespace lmsmith
