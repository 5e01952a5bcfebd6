// What the files that call the system share.
#pragma once

#include "platform/file.h"

namespace lmsmith {

// A corpus may have more shards, and a job more connections, than the customary soft limit of 1,024.
void allow_many_open_files();

// Throws the Error for a write that failed with this error number.
[[noreturn]] void fail_writing(const fs::path& path, int code);

void write_all(int descriptor, const fs::path& path, int64_t offset, const void* data, int64_t size);

}  // namespace lmsmith
