#include <algorithm>
#include <cmath>
#include <deque>
#include <future>

#include "backends/conformance.h"
#include "backends/conformance/trial.h"
#include "backends/reference/reference.h"
#include "platform/os.h"

namespace lmsmith {
namespace {

constexpr uint64_t kSeed = 5;

// On the relative error of a whole result, by Precision. In FP8, a last bit that differs upstream can move an e5m2
// value by a quarter.
constexpr std::array kTolerances{2e-5, 3e-3, 2e-2, 3e-3, 1.5e-1};

// The norm of the difference over the norm of `wanted`. A result that should be zero may be off by rounding errors of
// values of the usual size.
double relative_error(const std::vector<float>& found, const std::vector<float>& wanted) {
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    difference += std::pow(double{found.at(i)} - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  return std::sqrt(difference / (size > 1e-20 ? size : 1));
}

struct Check {
  const Case* test;
  Precision precision;
  std::string name;
};

Verdict judge(const Check& check, Backend& backend, std::future<Results>& oracle) {
  Verdict verdict{.name = check.name,
                  .tolerance = check.test->slack * kTolerances.at(static_cast<size_t>(check.precision))};
  try {
    const Results found = run_case(*check.test, backend, check.precision, initial_weights(kSeed));
    for (const auto& [name, wanted] : oracle.get()) {
      const double error = relative_error(found.at(name), wanted);
      if (error <= verdict.error) continue;
      verdict.error = error;
      verdict.detail = name;
      if (std::isnan(error)) break;
    }
    verdict.passed = verdict.error <= verdict.tolerance;
  } catch (const std::exception& error) {
    verdict.detail = error.what();
  }
  return verdict;
}

}  // namespace

void check_conformance(Backend& backend, const std::string& filter, const std::function<void(const Verdict&)>& report) {
  std::vector<Check> checks;
  for (const Case& test : conformance_cases()) {
    for (const Precision precision : backend.info().precisions) {
      if (backend.info().kind == DeviceKind::cuda ? test.for_cpu : test.for_gpu) continue;
      if (precision == Precision::fp8 && !test.fp8) continue;
      std::string name = test.name + ", " + name_of(precision);
      if (name.find(filter) != std::string::npos) checks.push_back({&test, precision, std::move(name)});
    }
  }
  // The oracle is the slow side, so it runs ahead on the other cores.
  const size_t ahead = 2 * static_cast<size_t>(os::usable_cores() - 1);
  std::deque<std::future<Results>> oracles;
  for (size_t next = 0, started = 0; next < checks.size(); ++next) {
    for (; started < std::min(next + ahead + 1, checks.size()); ++started) {
      oracles.push_back(std::async(std::launch::async, [&check = checks[started]] {
        return run_case(*check.test, *open_reference(), check.precision, initial_weights(kSeed));
      }));
    }
    report(judge(checks[next], backend, oracles.front()));
    oracles.pop_front();
  }
}

}  // namespace lmsmith
