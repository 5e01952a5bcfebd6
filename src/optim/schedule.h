// The learning rate of each step.
#pragma once

#include <cstdint>
#include <string_view>

namespace lmsmith {

// llm.c's four, and `trapezoid`, which holds the peak for half the run and then falls in a straight line.
enum class ScheduleKind : uint8_t { cosine, linear, constant, wsd, trapezoid };

const char* name_of(ScheduleKind kind);
ScheduleKind parse_schedule(std::string_view name);

struct Schedule {
  ScheduleKind kind = ScheduleKind::cosine;
  double peak = 0;
  double final_fraction = 0;
  int64_t warmup = 0;
  int64_t steps = 1;

  double rate(int64_t step) const;  // steps count from 0
};

}  // namespace lmsmith
