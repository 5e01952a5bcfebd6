// Text on a terminal. Data, file names and models can hold escape sequences, which a terminal would obey.
#pragma once

#include <string>
#include <string_view>

#include "platform/os.h"

namespace lmsmith {

// With control characters, but for line ends and tabs, spelled as JSON spells them, so that JSON stays JSON. Bytes that
// are not UTF-8 become U+FFFD.
std::string printable(std::string_view text);

bool wants_colour(os::Stream stream);

}  // namespace lmsmith
