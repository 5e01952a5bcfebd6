// From files, folders and globs to the list of what is read.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/content.h"

namespace lmsmith {

struct DataFile {
  fs::path path;
  Content content = Content::text;
  bool compressed = false;
  bool validation = false;  // a shard whose name says so
  int64_t size = 0;         // on disk; 0 for a pipe
  StreamPtr pipe;           // already open, since it cannot be opened twice

  StreamPtr open(bool raw) const;
  bool is_plain_shard() const { return content == Content::shard && !compressed && !pipe; }
};

// In the order given, and by name within a folder or glob. Each file has been opened and recognised.
std::vector<DataFile> list_data(const std::vector<std::string>& specs, bool raw);

}  // namespace lmsmith
