#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/names.h"

namespace lmsmith {
namespace {

constexpr std::array kScheduleNames{"cosine", "linear", "constant", "wsd", "trapezoid"};

double fraction(int64_t part, int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); }

// From 1 at the peak to 0 at the floor.
double height(const Schedule& schedule, int64_t step) {
  const auto progress_from = [&](int64_t start) {
    return step < start ? 0 : std::min(fraction(step - start, std::max<int64_t>(schedule.steps - start, 1)), 1.0);
  };
  switch (schedule.kind) {
    case ScheduleKind::cosine: return (1 + std::cos(std::numbers::pi * progress_from(schedule.warmup))) / 2;
    case ScheduleKind::linear: return 1 - progress_from(schedule.warmup);
    case ScheduleKind::wsd: return 1 - std::sqrt(progress_from(schedule.steps * 4 / 5));
    case ScheduleKind::trapezoid: return 1 - progress_from(schedule.steps / 2);
    default: return 1;
  }
}

}  // namespace

const char* name_of(ScheduleKind kind) { return kScheduleNames.at(static_cast<size_t>(kind)); }
ScheduleKind parse_schedule(std::string_view name) {
  return parse_name<ScheduleKind>(kScheduleNames, name, "--schedule");
}

double Schedule::rate(int64_t step) const {
  if (step < warmup) return peak * fraction(step + 1, warmup);
  return peak * std::lerp(final_fraction, 1.0, height(*this, step));
}

}  // namespace lmsmith
