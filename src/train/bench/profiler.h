// Where a step's time goes, op by op, beside the least that the device could take.
#pragma once

#include "train/bench/benchmark.h"

namespace lmsmith {

// Times a large product and a large copy on the device.
Ceilings measure_ceilings(Backend& backend, Precision precision);

// One call of an op, or the total of all that share a name.
struct OpTime {
  std::string name;  // a product's includes its shape, its layout and what is fused into it
  std::string routine;
  int64_t calls = 1;
  double seconds = 0;
  double floor_seconds = 0;
  double flops = 0;
  double bytes = 0;
};

// Every op of one step in order, each with its median time over `steps` steps.
std::vector<OpTime> time_ops(Benchmark& benchmark, int64_t steps, const Ceilings& ceilings);

// The slowest first.
std::vector<OpTime> totals_by_name(const std::vector<OpTime>& calls);

}  // namespace lmsmith
