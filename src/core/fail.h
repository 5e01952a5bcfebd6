// Throwing with a formatted message. Apart from error.h because nvcc cannot parse fmt.
#pragma once

#include <fmt/core.h>

#include <utility>

#include "core/error.h"

namespace lmsmith {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace lmsmith
