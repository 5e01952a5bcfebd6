// From files, folders and globs to the list of what is read.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/content.h"

namespace lmsmith {

enum class Part : uint8_t { train, validation, test };

struct DataFile {
  fs::path path;
  Content content = Content::text;
  bool compressed = false;
  Part part = Part::train;  // as its name says
  int64_t size = 0;         // on disk; 0 for a pipe
  StreamPtr pipe;           // already open, since it cannot be opened twice

  StreamPtr open(const DataOptions& options) const;
  bool is_plain_shard() const { return content == Content::shard && !compressed && !pipe; }
};
using DataFiles = std::vector<DataFile>;

// In the order given, and by name within a folder or glob. Each file has been opened and recognised.
DataFiles list_data(const std::vector<std::string>& specs, const DataOptions& options);

// Says that files are not read, and why. The data is listed more than once in a run, but this is said only once.
void tell_of_skipped(const std::vector<fs::path>& paths, std::string_view reason);

}  // namespace lmsmith
