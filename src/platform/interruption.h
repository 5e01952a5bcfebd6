// How a program that embeds the library gives up long work. The command needs none of this: Ctrl-C ends its process.
#pragma once

#include <functional>

#include "platform/per_thread.h"

namespace lmsmith {

inline std::function<void()>& interruption_check() {
  struct Check {
    std::function<void()> call;
  };
  return os::per_thread<Check>().call;
}

// May throw anything, so it stands only where nothing is lost by that: never among a run's steps, nor in a save.
inline void interruption_point() {
  if (interruption_check()) interruption_check()();
}

}  // namespace lmsmith
