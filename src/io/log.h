// What the user is told on standard error: notices, warnings and progress. Safe to call from any thread.
#pragma once

#include <fmt/core.h>

#include <chrono>
#include <string>
#include <string_view>
#include <utility>

namespace lmsmith {

enum class Severity { notice, warning, error };

// Prints one line, above the progress bar if there is one. Control characters are spelled out, in a pipe too, since a
// log is read on a terminal sooner or later.
void log_line(Severity severity, std::string_view text);
// For text with colours of our own, whose other parts have been through `printable`.
void log_styled(Severity severity, std::string_view text);

// Silences everything below `severity`, progress bars included.
void set_log_threshold(Severity severity);

template <class... Args>
void notice(fmt::format_string<Args...> message, Args&&... args) {
  log_line(Severity::notice, fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void warn(fmt::format_string<Args...> message, Args&&... args) {
  log_line(Severity::warning, fmt::format(message, std::forward<Args>(args)...));
}

// A bar with an ETA on a terminal; a plain line every few seconds in a pipe. Quick work prints nothing.
class ProgressBar {
 public:
  // `total` is 0 when unknown. `start` is what was done before, which the ETA leaves out.
  ProgressBar(std::string_view label, double total, double start = 0);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void update(double done, std::string_view detail = {});

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  double total_;
  double start_;
  Clock::time_point began_ = Clock::now();
  Clock::time_point shown_ = began_;
};

}  // namespace lmsmith
