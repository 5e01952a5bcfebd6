#include "dist/watchdog.h"

#include <fmt/core.h>

#include <cstdlib>
#include <sstream>

#include "core/error.h"
#include "io/log.h"

namespace lmsmith::dist {
namespace {

constexpr double kTickSeconds = 0.05;
constexpr double kLongestBeatSeconds = 0.5;
constexpr double kVerdictSeconds = 3;  // that a rank gives rank 0 to speak first
constexpr const char* kRemedy = "the same command resumes from the last checkpoint";

std::string when(int64_t step) { return step > 0 ? fmt::format("at step {}", step) : "before step 1"; }

}  // namespace

Watchdog::Watchdog(Place place, std::vector<Line> lines, double timeout) : place_(std::move(place)), timeout_(timeout) {
  for (Line& line : lines)
    peers_.push_back({place_.rank == 0 ? static_cast<int>(peers_.size()) + 1 : 0, std::move(line)});
  thread_ = std::thread([this] { keep_watch(); });
}

Watchdog::~Watchdog() {
  stopping_ = true;
  thread_.join();
}

void Watchdog::set_waiting(bool waiting) {
  if (waiting) ++waits_;
  depth_ += waiting ? 1 : -1;
}

void Watchdog::watch(std::function<void()> check) {
  const std::scoped_lock lock(mutex_);
  check_ = std::move(check);
}

// A rank that dies also breaks its links, and its line may close only later, once its GPU has been released.
void Watchdog::run_check() {
  if (broken_link_ && since_break_.seconds() > kVerdictSeconds) end_job(*broken_link_, 1);
  if (broken_link_ || !check_) return;
  try {
    check_();
  } catch (const Error& error) {
    broken_link_ = fmt::format("rank {} failed {}: {}; {}", place_.rank, when(step_), error.what(), kRemedy);
    since_break_.lap();
  }
}

void Watchdog::report(std::string_view failure, int status) {
  const std::string verdict = fmt::format("rank {} failed {}: {}", place_.rank, when(step_), failure);
  std::unique_lock lock(mutex_);
  if (place_.rank != 0) {
    for (const Peer& peer : peers_) peer.line.send(fmt::format("end {} {}", status, verdict));
  }
  // What failed here may only be a connection to a rank that has died, which the thread is about to say.
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::duration<double>(place_.rank == 0 ? 2 * kTickSeconds : kVerdictSeconds));
  lock.lock();
  end_job(verdict, status);
}

void Watchdog::keep_watch() {
  double waited = 0;
  int64_t wait = 0;
  Stopwatch since_beat;
  for (Stopwatch tick; !stopping_;) {
    std::this_thread::sleep_for(std::chrono::duration<double>(kTickSeconds));
    const std::scoped_lock lock(mutex_);
    // Time for which the whole job was suspended does not count against anyone.
    const double passed = std::min(tick.lap(), kLongestBeatSeconds);
    const int64_t earlier = std::exchange(wait, waits_);
    waited = depth_ == 0 ? 0 : (wait == earlier ? waited : 0) + passed;

    const bool beats = since_beat.seconds() > std::min(timeout_ / 8, kLongestBeatSeconds);
    if (beats) since_beat.lap();
    for (Peer& peer : peers_) {
      peer.silent += passed;
      listen_to(peer);
      if (beats) peer.line.send(fmt::format("beat {} {:.0f}", step_.load(), 1e3 * waited));
    }
    if (!standing_down_) {
      judge(waited);
      run_check();
    }
    if (waited > timeout_ + kVerdictSeconds) {
      end_job(fmt::format("rank {} has waited {:g} s for the others {}; raise --timeout if they need longer",
                          place_.rank, timeout_, when(step_)),
              1);
    }
  }
}

void Watchdog::listen_to(Peer& peer) {
  while (const std::optional<std::string> message = peer.line.next()) {
    std::istringstream words(*message);
    std::string kind;
    int64_t number = 0;
    words >> kind >> number >> std::ws;
    if (kind == "end") end_job({std::istreambuf_iterator(words), {}}, static_cast<int>(number), place_.rank != 0);
    int64_t milliseconds = 0;
    words >> milliseconds;
    peer.step = number;
    peer.waited = static_cast<double>(milliseconds) / 1e3;
    peer.silent = 0;
  }
}

void Watchdog::judge(double waited) {
  double longest = waited;
  for (const Peer& peer : peers_) {
    if (!peer.line.open()) end_job(fmt::format("rank {} died {}; {}", peer.rank, when(step_), kRemedy), 1);
    longest = std::max(longest, place_.rank == 0 ? peer.waited : 0);
  }
  if (peers_.empty()) return;
  const Peer& quietest = *std::ranges::max_element(peers_, {}, &Peer::silent);
  if (quietest.silent > timeout_ || (longest > timeout_ && quietest.silent > timeout_ / 2)) {
    end_job(
        fmt::format("rank {} stopped answering {} (--timeout {:g}); {}", quietest.rank, when(step_), timeout_, kRemedy),
        1);
  }
  if (longest <= timeout_ || place_.rank != 0) return;

  // The rank that has waited least came last, or has not come.
  const Peer& latest = *std::ranges::min_element(peers_, {}, &Peer::waited);
  if (std::min(waited, latest.waited) > timeout_ / 2) {
    end_job(fmt::format("all ranks have waited for {:g} s {}, on the network or on a GPU; raise --timeout if a step "
                        "takes that long, and {}",
                        timeout_, when(step_), kRemedy),
            1);
  }
  const bool own = waited < latest.waited;
  end_job(fmt::format("rank {} has kept the others waiting for {:g} s {}; raise --timeout if it needs longer, and {}",
                      own ? 0 : latest.rank, timeout_, when(own ? step_.load() : latest.step), kRemedy),
          1);
}

void Watchdog::end_job(const std::string& verdict, int status, bool relayed) {
  // The ranks of --gpus share one terminal, and need say it only once.
  if (!relayed || place_.launcher != Launcher::lmsmith) log_line(Severity::error, verdict);
  for (const Peer& peer : peers_) peer.line.send(fmt::format("end {} {}", status, verdict));
  // A connection that is closed at once may lose its last words.
  std::this_thread::sleep_for(std::chrono::duration<double>(place_.rank == 0 ? 4 * kTickSeconds : 0));
  std::_Exit(status);
}

}  // namespace lmsmith::dist
