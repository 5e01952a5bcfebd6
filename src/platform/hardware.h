// Hardware that a process gets only by asking.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lmsmith::os {

// Large arrays fault in faster and miss the TLB less on huge pages. Where there are none, nothing changes.
void prefer_huge_pages(std::byte* start, int64_t bytes);

// Whether this process may now use Intel's matrix units.
bool enable_amx();

}  // namespace lmsmith::os
