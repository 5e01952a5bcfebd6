// The settings in a JSON object from a file, with errors that name the file, the key and the value.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.h"

namespace lmsmith {

// A view: the object must outlive it. A null counts as absent, and without a fallback a key is required.
class Fields {
 public:
  Fields(const Json& object, std::string source);

  const std::string& source() const { return source_; }
  const Json& json() const { return object_; }
  bool has(const std::string& key) const;

  int64_t integer(const std::string& key, std::optional<int64_t> fallback = {}) const;  // 0 or more
  int64_t count(const std::string& key, std::optional<int64_t> fallback = {}) const;    // 1 or more
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, std::optional<std::string> fallback = {}) const;
  Fields object(const std::string& key) const;
  std::vector<int64_t> integers(const std::string& key) const;  // of `integer`; empty if absent
  std::vector<double> positives(const std::string& key) const;

  // For a setting of which only some values are implemented: it must be absent or one of these JSON texts.
  void allow_only(const std::string& key, std::initializer_list<std::string_view> values) const;
  // For an object in which every key matters: any other is refused.
  void allow_keys(const std::vector<std::string_view>& keys) const;

 private:
  const Json& required(const std::string& key) const;
  [[noreturn]] void refuse_value(const std::string& key, std::string_view expected) const;

  const Json& object_;
  std::string source_;
};

}  // namespace lmsmith
