#include "platform/process.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <tuple>

#include "core/error.h"
#include "platform/descriptors.h"

namespace lmsmith::os {
namespace {

constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGUSR1, SIGHUP, SIGPIPE};

std::atomic<StopRequest> stop_request{StopRequest::none};
std::atomic<int64_t> first_interrupt_ms{0};
std::array<struct sigaction, kStopSignals.size()> earlier_actions;

void note_stop(int signal) {
  StopRequest none = StopRequest::none;
  stop_request.compare_exchange_strong(none, signal == SIGINT ? StopRequest::interrupt : StopRequest::terminate);
  if (signal != SIGINT) return;
  // Launchers such as `timeout` deliver one Ctrl-C twice, so a second one counts only after a pause.
  constexpr int64_t kPauseMs = 300;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const int64_t ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  int64_t first = 0;
  if (!first_interrupt_ms.compare_exchange_strong(first, ms) && ms - first > kPauseMs) _exit(128 + SIGINT);
}

}  // namespace

bool can_write_in(const fs::path& folder) { return access(folder.c_str(), W_OK | X_OK) == 0; }

void ignore_file_size_signal() { std::ignore = std::signal(SIGXFSZ, SIG_IGN); }

// A file system that cannot lock, as some network ones cannot, is no reason to stop.
FolderLock::FolderLock(const fs::path& folder)
    : descriptor_(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)),
      held_by_another_(descriptor_ >= 0 && flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {}

FolderLock::~FolderLock() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

LogFile::LogFile(fs::path path, int64_t size)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)), size_(size) {
  if (descriptor_ >= 0 && ftruncate(descriptor_, size) == 0) return;
  const int code = errno;
  if (descriptor_ >= 0) ::close(descriptor_);
  fail_writing(path_, code);
}

LogFile::~LogFile() { ::close(descriptor_); }

void LogFile::append(std::string_view record) {
  try {
    write_all(descriptor_, path_, size_, record.data(), std::ssize(record));
  } catch (const Error&) {
    std::ignore = ftruncate(descriptor_, size_);
    throw;
  }
  size_ += std::ssize(record);
}

void LogFile::sync() const {
  if (fsync(descriptor_) != 0) fail_writing(path_, errno);
}

StopSignals::StopSignals() {
  struct sigaction action {};
  action.sa_handler = note_stop;
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kStopSignals.size(); ++i) {
    const int signal = kStopSignals.at(i);
    sigaction(signal, nullptr, &earlier_actions.at(i));
    // Whoever has seen to these two, as nohup does, wants the run to go on.
    const bool seen_to = (signal == SIGHUP || signal == SIGPIPE) && earlier_actions.at(i).sa_handler != SIG_DFL;
    if (!seen_to) sigaction(signal, &action, nullptr);
  }
}

StopSignals::~StopSignals() {
  for (size_t i = 0; i < kStopSignals.size(); ++i) sigaction(kStopSignals.at(i), &earlier_actions.at(i), nullptr);
  stop_request = StopRequest::none;
  first_interrupt_ms = 0;
}

StopRequest StopSignals::request() { return stop_request; }

}  // namespace lmsmith::os
