// The threads that kernels run on.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace lmsmith::cpu {

// Each thread starts on its own run of the tasks, so that it meets the same rows from one op to the next, and then
// takes what the others have left. Unlike an OpenMP barrier, nothing waits for a thread that holds no task, and that is
// what keeps a busy machine usable. Tasks see denormal numbers as zero.
class Pool {
 public:
  explicit Pool(int threads);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for every task. A result may depend on `task`, never on `thread`. It must not throw.
  template <class Body>
  void run(int64_t tasks, const Body& body) {
    run(tasks, &body, [](const void* f, int64_t task, int thread) { (*static_cast<const Body*>(f))(task, thread); });
  }

 private:
  using Call = void (*)(const void* body, int64_t task, int thread);
  struct alignas(128) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  void run(int64_t tasks, const void* body, Call call);
  void serve(int thread);
  void take_tasks(int thread);
  void stop();
  template <class Condition>
  void await(std::condition_variable& signal, const Condition& met);
  void wake(std::condition_variable& signal);

  std::vector<Share> shares_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint64_t> job_ = 0;  // odd while workers may join in
  std::atomic<int> joined_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  std::vector<std::thread> workers_;
};

}  // namespace lmsmith::cpu
