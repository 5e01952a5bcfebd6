// Telling what a data file holds.
#pragma once

#include <cstdint>

#include "core/error.h"
#include "data/options.h"
#include "io/stream.h"

namespace lmsmith {

enum class Content : uint8_t { text, json_lines, json_items, table, shard };

constexpr bool holds_records(Content content) { return content != Content::text && content != Content::shard; }

// What messages call a record's place.
constexpr const char* unit_of(Content content) {
  if (content == Content::json_items) return "item";
  return content == Content::table ? "row" : "line";
}

struct OpenedFile {
  StreamPtr stream;  // unpacked and at the start of the content; records come as JSON Lines
  Content content = Content::text;
  bool compressed = false;
};

// The refusal of a binary file that holds no text in any form, such as an image.
struct NotData : InputError {
  using InputError::InputError;
};

// Any other binary file is refused with a way to convert it, unless `options.raw` is set.
OpenedFile recognise(const StreamPtr& file, const DataOptions& options);

}  // namespace lmsmith
