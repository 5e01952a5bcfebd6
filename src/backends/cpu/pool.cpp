#include "backends/cpu/pool.h"

#include <chrono>
#include <system_error>

#include "core/fail.h"
#include "platform/subnormals.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace lmsmith::cpu {
namespace {

// Longer than the gap between two ops, and far shorter than a time slice.
constexpr std::chrono::microseconds kSpin{100};

#ifdef __x86_64__
void relax() { _mm_pause(); }
#else
void relax() {}
#endif

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::system_error& error) {
    stop();
    refuse("cannot start {} threads ({}); lower --threads", threads, error.what());
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  wake(posted_);
  for (std::thread& worker : workers_) worker.join();
}

template <class Condition>
void Pool::await(std::condition_variable& signal, const Condition& met) {
  if (met()) return;
  for (const auto until = std::chrono::steady_clock::now() + kSpin; std::chrono::steady_clock::now() < until;) {
    if (met()) return;
    relax();
  }
  std::unique_lock lock(mutex_);
  signal.wait(lock, met);
}

void Pool::wake(std::condition_variable& signal) {
  { const std::scoped_lock lock(mutex_); }  // a thread that saw the old state is asleep by now
  signal.notify_all();
}

void Pool::take_tasks(int thread) {
  for (int i = 0; i < threads(); ++i) {
    Share& share = shares_[(thread + i) % threads()];
    while (share.next < share.end) {
      if (const int64_t task = share.next++; task < share.end) call_(body_, task, thread);
    }
  }
}

void Pool::serve(int thread) {
  const os::FloatMode fast(os::Subnormals::flushed);
  for (uint64_t done = 0; !stopping_;) {
    uint64_t job = 0;
    await(posted_, [&] {
      job = job_;
      return stopping_ || (job % 2 == 1 && job != done);
    });
    ++joined_;
    if (job_ == job && !stopping_) take_tasks(thread);
    if (--joined_ == 0) wake(finished_);
    done = job;
  }
}

void Pool::run(int64_t tasks, const void* body, Call call) {
  const os::FloatMode fast(os::Subnormals::flushed);
  if (tasks == 1 || workers_.empty()) {
    for (int64_t task = 0; task < tasks; ++task) call(body, task, 0);
  } else {
    body_ = body;
    call_ = call;
    for (int thread = 0; thread < threads(); ++thread) {
      shares_[thread].next.store(tasks * thread / threads(), std::memory_order_relaxed);
      shares_[thread].end = tasks * (thread + 1) / threads();
    }
    ++job_;
    wake(posted_);
    take_tasks(0);
    ++job_;
    await(finished_, [&] { return joined_ == 0; });
  }
}

}  // namespace lmsmith::cpu
