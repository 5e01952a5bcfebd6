// Checks a back end against the reference, op by op: the tests and `doctor --self-test` run the same table.
#pragma once

#include <functional>
#include <string>

#include "runtime/backend.h"

namespace lmsmith {

struct Verdict {
  std::string name;  // of the case, with its precision
  bool passed = false;
  double error = 0;  // the largest relative error of any result
  double tolerance = 0;
  std::string detail;  // which result, or what was thrown
};

// Runs every case whose name contains `filter`, in each precision of the back end, and reports each as it ends.
void check_conformance(Backend& backend, const std::string& filter, const std::function<void(const Verdict&)>& report);

}  // namespace lmsmith
