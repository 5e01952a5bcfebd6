// Enumerations as users spell them.
#pragma once

#include <fmt/format.h>

#include <array>
#include <string_view>

#include "core/fail.h"

namespace lmsmith {

// `names` lists the enumerators in order; `flag` is for the error.
template <class Enum, size_t N>
Enum parse_name(const std::array<const char*, N>& names, std::string_view name, std::string_view flag) {
  for (size_t i = 0; i < N; ++i) {
    if (name == names[i]) return static_cast<Enum>(i);
  }
  refuse("{} {} is not known; use one of {}", flag, name, fmt::join(names, ", "));
}

}  // namespace lmsmith
