// Draws a new model's weights.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <thread>

#include "core/os.h"
#include "core/random.h"
#include "ops/parameters.h"

namespace lmsmith {
namespace {

constexpr uint32_t kInitStream = 0x696e6974;  // keeps these draws apart from dropout's and rounding's
constexpr int64_t kGroupsPerThread = 1 << 14;

// Values 4 * group to 4 * group + 3, of unit deviation or bound.
std::array<float, 4> draw(uint64_t seed, const Parameter& parameter, int64_t group) {
  const RandomBits bits =
      philox(seed, static_cast<uint32_t>(group), static_cast<uint32_t>(group >> 32), kInitStream, parameter.id);
  std::array<float, 4> values{};
  for (int i = 0; i < 4; i += 2) {
    const float u = uniform(bits.word[i]);
    const float v = uniform(bits.word[i + 1]);
    if (parameter.init.kind == Init::Kind::uniform) {
      values[i] = 2 * u - 1;
      values[i + 1] = 2 * v - 1;
    } else {
      const float radius = std::sqrt(-2 * std::log(u));
      values[i] = radius * std::cos(2 * std::numbers::pi_v<float> * v);
      values[i + 1] = radius * std::sin(2 * std::numbers::pi_v<float> * v);
    }
  }
  return values;
}

void fill_random(uint64_t seed, const Parameter& parameter, float scale, float* values) {
  const int64_t size = parameter.size();
  const int64_t groups = ceil_div(size, 4);
  const int64_t threads = std::min<int64_t>(os::usable_cores(), ceil_div(groups, kGroupsPerThread));
  const auto fill_share = [&](int64_t thread) {
    for (int64_t group = groups * thread / threads; group < groups * (thread + 1) / threads; ++group) {
      const std::array<float, 4> drawn = draw(seed, parameter, group);
      for (int64_t i = 4 * group; i < std::min(4 * group + 4, size); ++i) values[i] = scale * drawn[i % 4];
    }
  };
  std::vector<std::jthread> workers;
  for (int64_t thread = 1; thread < threads; ++thread) workers.emplace_back(fill_share, thread);
  fill_share(0);
}

double dot(const double* a, const double* b, int64_t length) {
  std::array<double, 4> sums{};  // independent chains, in a fixed order
  int64_t i = 0;
  for (; i + 4 <= length; i += 4) {
    for (int lane = 0; lane < 4; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < length; ++i) sums[0] += a[i] * b[i];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Gram-Schmidt on the rows or the columns of a normal matrix, whichever are fewer.
void fill_orthogonal(uint64_t seed, const Parameter& parameter, float* values) {
  fill_random(seed, parameter, 1, values);
  const auto [count, length] = std::minmax(parameter.rows, parameter.cols);
  std::vector<double> basis(values, values + parameter.size());
  for (int64_t i = 0; i < count; ++i) {
    double* next = &basis[i * length];
    for (int64_t j = 0; j < i; ++j) {
      const double* earlier = &basis[j * length];
      const double shared = dot(next, earlier, length);
      for (int64_t k = 0; k < length; ++k) next[k] -= shared * earlier[k];
    }
    const double norm = std::sqrt(dot(next, next, length));
    for (int64_t k = 0; k < length; ++k) {
      next[k] /= norm;
      values[count == parameter.rows ? i * length + k : k * count + i] =
          static_cast<float>(parameter.init.scale * next[k]);
    }
  }
}

}  // namespace

WeightSource initial_weights(uint64_t seed) {
  return [seed](const Parameter& parameter, float* values) {
    const Init& init = parameter.init;
    switch (init.kind) {
      case Init::Kind::constant: std::fill_n(values, parameter.size(), static_cast<float>(init.scale)); break;
      case Init::Kind::normal:
      case Init::Kind::uniform: fill_random(seed, parameter, static_cast<float>(init.scale), values); break;
      case Init::Kind::orthogonal: fill_orthogonal(seed, parameter, values); break;
      case Init::Kind::formula:
        for (int64_t i = 0; i < parameter.size(); ++i) values[i] = static_cast<float>(init.formula(i));
    }
  };
}

}  // namespace lmsmith
