// Time that has passed, and the middle of several timings.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

namespace lmsmith {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - began_).count(); }

  // The seconds so far; it then starts again.
  double lap() {
    const Clock::time_point began = std::exchange(began_, Clock::now());
    return std::chrono::duration<double>(began_ - began).count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point began_ = Clock::now();
};

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace lmsmith
