// The memory of a machine, this one or another.
#pragma once

#include "runtime/backend.h"

namespace lmsmith {

struct Budget {
  bool gpu = false;
  int64_t device = 0;   // all that the process may take there
  int64_t reserve = 0;  // of that, what the driver, the libraries and the program itself take
  int64_t host = 0;     // for what a GPU offloads
  bool from_limit = false;
  bool assumed = false;  // the reserve was not measured

  // `memory_limit` is 0 for none. The ranks of a machine share its memory.
  static Budget of(const Backend& backend, int64_t memory_limit, int local_ranks = 1);
  // `here` is this machine's GPU, on which the reserve is measured; it may be null.
  static Budget of_another_gpu(int64_t memory_limit, const Backend* here);
};

}  // namespace lmsmith
