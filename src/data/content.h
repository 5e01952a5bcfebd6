// Telling what a data file holds.
#pragma once

#include <cstdint>

#include "data/stream.h"

namespace lmsmith {

enum class Content : uint8_t { text, json_lines, shard };

struct OpenedFile {
  StreamPtr stream;  // unpacked, at the start of the content
  Content content = Content::text;
  bool compressed = false;
};

// What is none of the three is refused with a way to convert it, unless `raw` is set.
OpenedFile recognise(const StreamPtr& file, bool raw);

}  // namespace lmsmith
