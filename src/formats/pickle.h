// Python's pickle format, read as plain data: a call is recorded, and nothing is ever run.
#pragma once

#include <deque>
#include <string_view>
#include <vector>

#include "formats/byte_reader.h"

namespace lmsmith {

struct Pickled {
  enum class Kind : uint8_t { number, text, group, name, call, reference };
  Kind kind = Kind::group;
  int64_t number = 0;
  std::string_view text;  // of a name, the part after its module
  // A tuple's or list's items, or a dictionary's keys and values in turn. A call has its function and its arguments,
  // and then whatever was put into its result; a reference has what it refers to.
  std::vector<const Pickled*> items;
};

// Returns the last value, which points into `values` and the reader's bytes.
const Pickled& unpickle(ByteReader reader, std::deque<Pickled>& values);

}  // namespace lmsmith
