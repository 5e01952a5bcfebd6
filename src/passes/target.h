// A back end as the compiler sees it.
#pragma once

#include <string>

#include "ir/precision.h"
#include "ir/program.h"

namespace lmsmith {

// What passes and the planner need to know of a back end. It touches no device, so a program can be planned for a
// machine that is not this one.
class Target {
 public:
  virtual ~Target() = default;
  // Whether there is a kernel for an op that fusion proposes.
  virtual bool offers(const Op& /*fused*/) const { return false; }
  // The fastest GEMMs need the rows of a pass to be a multiple of this.
  virtual int64_t row_multiple() const { return 1; }
  virtual int64_t scratch_bytes(const Op& /*op*/) const { return 0; }
  // What the driver takes for the routines themselves, beside their buffers.
  virtual int64_t graph_bytes(const Program& /*program*/) const { return 0; }
  // Why a training op gets a kernel far from the device's best, as a clause for the user; empty if it does not.
  virtual std::string why_slow(const Op& /*op*/, Precision /*precision*/) const { return {}; }
};

}  // namespace lmsmith
