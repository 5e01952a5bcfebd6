// Ends every process of a job when one rank dies, stalls or fails.
//
// Each rank's watchdog is a thread that tells rank 0's what its rank is doing. Rank 0's gives the verdict, and the
// others give their own if they lose it. A watchdog exits without unwinding: whatever is stuck in NCCL or MPI stays
// stuck.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/stopwatch.h"
#include "dist/launcher.h"
#include "dist/line.h"

namespace lmsmith::dist {

class Watchdog {
 public:
  // `lines` are those of `Connections::watch`. With none, it watches only this rank's own waits.
  Watchdog(Place place, std::vector<Line> lines, double timeout);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  void set_step(int64_t step) { step_ = step; }  // from 1; 0 before the first
  void set_waiting(bool waiting);
  void watch(std::function<void()> check);  // see Team::watch
  // From now on, other ranks may leave.
  void stand_down() { standing_down_ = true; }
  // Has every rank exit with this status.
  [[noreturn]] void report(std::string_view failure, int status);

 private:
  struct Peer {
    int rank;
    Line line;
    int64_t step = 0;
    double waited = 0;  // as it last said
    double silent = 0;
  };

  void keep_watch();
  void listen_to(Peer& peer);
  void run_check();
  void judge(double waited);
  [[noreturn]] void end_job(const std::string& verdict, int status, bool relayed = false);

  Place place_;
  double timeout_;
  std::vector<Peer> peers_;
  std::atomic<int64_t> step_ = 0;
  std::atomic<int> depth_ = 0;
  std::atomic<int64_t> waits_ = 0;  // begun so far
  std::atomic<bool> standing_down_ = false;
  std::atomic<bool> stopping_ = false;
  std::optional<std::string> broken_link_;  // the verdict, unless a better one comes
  Stopwatch since_break_;
  std::function<void()> check_;
  std::mutex mutex_;  // over that and the peers' lines
  std::thread thread_;
};

}  // namespace lmsmith::dist
