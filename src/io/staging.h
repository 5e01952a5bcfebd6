// Changing several files of a folder at once.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "platform/file.h"
#include "platform/process.h"

namespace lmsmith {

// Where lmsmith keeps its own records inside a folder that it writes to.
constexpr const char* kPrivateFolder = ".lmsmith";

// Files are written in a hidden place, and `publish` puts them in the folder. Whenever the process is killed, any
// program that opens them finds all the old ones or all the new ones, and the folder's other files are never touched.
// Unless they are published, nothing is left behind.
class Staging {
 public:
  // `key` tells apart the jobs that may write to one folder at a time. Finishes what a killed job of that key left.
  // A place that cannot be written to, or where such a job is running, is an InputError that starts with `flag`.
  Staging(const fs::path& folder, const std::string& key, const std::string& flag = "--out");
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  fs::path path() const { return work_ / "new"; }
  std::set<std::string> names() const;  // of the files written so far

  // What is written here now is in the folder by the time that the files are.
  fs::path home() const { return fresh_ ? path() : folder_; }

  // The files named in `retired` go at the same moment. A file that replaces another takes its permissions.
  void publish(std::set<std::string> retired = {});

 private:
  bool link_through_current(const std::set<std::string>& names) const;
  void settle() const;

  fs::path folder_;
  fs::path existing_;  // the nearest folder on the way to `folder_` that is there
  bool fresh_;         // `folder_` is not, and so arrives by one rename
  fs::path work_;
  std::optional<os::FolderLock> lock_;
};

}  // namespace lmsmith
