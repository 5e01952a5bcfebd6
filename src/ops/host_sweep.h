// The Sweep of ops/sampling.h, for one thread of the host.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <vector>

#include "ops/sampling.h"

namespace lmsmith::sampler {

using SumOfExp = double (*)(std::span<float>);

inline double plain_sum_of_exp(std::span<float> exponents) {
  double sum = 0;
  for (const float x : exponents) sum += std::exp(x);
  return sum;
}

class HostSweep {
 public:
  HostSweep(const float* logits, int vocab, SumOfExp sum_of_exp = plain_sum_of_exp)
      : logits_(logits), vocab_(vocab), sum_of_exp_(sum_of_exp) {}

  float at(int id) const { return logits_[id]; }
  static bool leads() { return true; }
  static void wait() {}

  template <class F>
  Rank highest(const F& f) const {
    Rank best = 0;
    for (int id = 0; id < vocab_; ++id) best = std::max(best, f(id, logits_[id]));
    return best;
  }

  template <class F>
  Rank kth_highest(int k, const F& f) const {
    std::vector<Rank> heap(k);
    for (int id = 0; id < vocab_; ++id) {
      const Rank rank = f(id, logits_[id]);
      if (rank < heap.front()) continue;
      std::ranges::pop_heap(heap, std::greater{});
      heap.back() = rank;
      std::ranges::push_heap(heap, std::greater{});
    }
    return heap.front();
  }

  template <class F>
  PartSums sums(int first, int end, int part_size, F f) {
    std::array<float, 256> exponents;
    for (float& part : sums_) {
      double sum = 0;
      for (const int stop = std::min(first + part_size, end); first < stop;) {
        size_t count = 0;
        for (; count < exponents.size() && first < stop; ++first) exponents[count++] = f(first, logits_[first]);
        sum += sum_of_exp_({exponents.data(), count});
      }
      part = static_cast<float>(sum);
    }
    return {sums_.data()};
  }

 private:
  const float* logits_;
  int vocab_;
  SumOfExp sum_of_exp_;
  std::array<float, kParts> sums_{};
};

inline void answer_on_host(const SampleTokens& op, int64_t row, SumOfExp sum_of_exp = plain_sum_of_exp) {
  const Problem problem(op);
  HostSweep sweep(op.logits.slice_rows(row, 1).data<float>(), problem.vocab, sum_of_exp);
  answer_row(sweep, problem, row);
}

}  // namespace lmsmith::sampler
