// How far a step's loss or gradient norm lies from those of the steps before it.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

namespace lmsmith::llmc {

struct OutlierWindow {
  static constexpr size_t kSize = 128;

  // Takes a finite value in and returns its z-score, which is NaN until the window was full before.
  double add(double value) {
    values.push_back(value);
    if (values.size() <= kSize) return NAN;
    values.erase(values.begin(), values.end() - kSize);
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / kSize;
    double squares = 0;
    for (const double each : values) squares += (each - mean) * (each - mean);
    return squares == 0 ? 0 : (value - mean) / std::sqrt(squares / kSize);
  }

  std::vector<double> values;  // oldest first
};

}  // namespace lmsmith::llmc
