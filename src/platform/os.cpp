#include "platform/os.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <vector>

#include "core/fail.h"
#include "core/portable.h"

namespace lmsmith::os {
namespace {

namespace fs = std::filesystem;

// What follows `key` on the first line of `file` that starts with it.
std::string field(const fs::path& file, std::string_view key) {
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    if (line.starts_with(key)) return line.substr(std::min(line.find_first_not_of(" \t:", key.size()), line.size()));
  }
  return {};
}

// The number that `text` starts with; 0 for "max" and for nothing.
int64_t number(const std::string& text) { return std::strtoll(text.c_str(), nullptr, 10); }

// This process's control group and its ancestors, any of which may set a limit.
std::vector<fs::path> control_groups() {
  std::vector<fs::path> groups{"/sys/fs/cgroup"};
  for (const fs::path& part : fs::path(field("/proc/self/cgroup", "0::")).relative_path()) {
    groups.push_back(groups.back() / part);
  }
  return groups;
}

// The file that holds this code: the program, or the shared library when it is used as one.
fs::path own_file() {
  Dl_info info{};
  const bool found = dladdr(reinterpret_cast<void*>(&own_file), &info) != 0;
  const bool shared = found && fs::path(info.dli_fname).filename().string().find(".so") != std::string::npos;
  std::error_code ignored;
  return fs::canonical(shared ? info.dli_fname : "/proc/self/exe", ignored);
}

}  // namespace

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

bool matches_glob(const std::string& name, const std::string& pattern) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool is_terminal(Stream stream) { return isatty(static_cast<int>(stream)) != 0; }

int terminal_columns() {
  if (!is_terminal(Stream::error) || environment("TERM") == "dumb") return 0;
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

int usable_cores() {
  cpu_set_t allowed;
  int64_t cores =
      sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
  const auto limit = [&](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(quota, period));
  };
  for (const fs::path& group : control_groups()) {
    const std::string line = field(group / "cpu.max", "");
    limit(number(line), number(line.substr(line.find(' ') + 1)));
  }
  limit(number(field("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "")),
        number(field("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "")));
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t available_memory() {
  int64_t bytes = number(field("/proc/meminfo", "MemAvailable")) * kKiB;
  if (bytes == 0) bytes = std::numeric_limits<int64_t>::max();
  // Page cache counts against a group but gives way, so only anonymous memory is taken as used.
  const auto limit = [&](const fs::path& group, const char* limit_file, const char* used_key) {
    const int64_t most = number(field(group / limit_file, ""));
    if (most > 0) bytes = std::min(bytes, most - number(field(group / "memory.stat", used_key)));
  };
  for (const fs::path& group : control_groups()) limit(group, "memory.max", "anon ");
  limit("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ");
  return std::max<int64_t>(bytes, 0);
}

int64_t process_id() { return getpid(); }
int64_t user_id() { return getuid(); }

int64_t peak_resident_bytes() { return number(field("/proc/self/status", "VmHWM")) * kKiB; }

std::string processor_name() {
  const std::string name = field("/proc/cpuinfo", "model name");
  return name.empty() ? "CPU" : name;
}

Library Library::open(const std::string& name) {
  void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw Error(dlerror());
  return Library(handle);
}

std::optional<Library> Library::open_module(const std::string& name) {
  const fs::path home = own_file().parent_path();
  // A build tree and its tests, an installed program, an installed library, and a module that opens another.
  for (const char* folder : {"modules", "../modules", "../lib/lmsmith", "lmsmith", "."}) {
    const fs::path file = home / folder / ("lmsmith-" + name + ".so");
    std::error_code ignored;
    if (fs::exists(file, ignored)) return open(file.lexically_normal());
  }
  return std::nullopt;
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail("{}; the library is damaged or too old, so install it again", dlerror());
  return address;
}

}  // namespace lmsmith::os
