// Unpacking as a stream, so that it works from a pipe and in constant memory.
#pragma once

#include "io/stream.h"

namespace lmsmith {

// gzip, zstd, xz, bzip2, lz4, or a zip or tar of one file, told by content; `stream` itself where there is nothing to
// undo. With `raw`, a tar is bytes like any others, and what is packed twice is unpacked once.
StreamPtr decompressed(StreamPtr stream, bool raw = false);

}  // namespace lmsmith
