// Little-endian fields from a file's bytes, none of whose lengths or offsets can be trusted.
#pragma once

#include <cstring>
#include <string>
#include <string_view>

#include "core/fail.h"

namespace lmsmith {

class ByteReader {
 public:
  ByteReader(std::string_view bytes, std::string_view file) : rest_(bytes), file_(file) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) damaged(fmt::format("{} bytes are wanted where {} are left", count, rest_.size()));
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  // Unsigned, of up to 8 bytes.
  uint64_t number(size_t bytes) {
    uint64_t value = 0;
    std::memcpy(&value, take(bytes).data(), bytes);
    return value;
  }

  ByteReader from(uint64_t offset) const {
    ByteReader later = *this;
    later.take(offset);
    return later;
  }

  [[noreturn]] void damaged(std::string_view how) const {
    refuse("{} is damaged or cut short ({}); download or copy it again", file_, how);
  }

 private:
  std::string_view rest_;
  std::string_view file_;
};

}  // namespace lmsmith
