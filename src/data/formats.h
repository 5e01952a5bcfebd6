// The formats of records other than JSON Lines. Each is a layer that gives JSON Lines, with a line for every item or
// row, so that messages can name the place.
#pragma once

#include "data/options.h"
#include "io/stream.h"

namespace lmsmith {

// A JSON array of objects, or objects that span several lines each.
StreamPtr json_items_as_lines(StreamPtr stream);

// CSV and its kin. The header is the first row that names the fields of a record, and it tells the separator.
StreamPtr table_as_lines(StreamPtr stream, const DataOptions& options);
// Whether the very first row is such a header, of several columns.
bool starts_as_table(std::string_view head, const DataOptions& options);

// Parquet and Arrow, told by content; null for anything else.
StreamPtr columnar_as_lines(Stream& stream, bool is_plain_file, const DataOptions& options);

}  // namespace lmsmith
