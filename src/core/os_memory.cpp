#include "core/os_memory.h"

#include <sys/mman.h>

#include <memory>

#include "core/portable.h"

namespace lmsmith::os {

void prefer_huge_pages(std::byte* start, int64_t bytes) {
  constexpr size_t kHugePage = 2 * kMiB;
  void* first = start;
  size_t room = bytes;
  if (std::align(kHugePage, kHugePage, first, room) != nullptr) madvise(first, room - room % kHugePage, MADV_HUGEPAGE);
}

}  // namespace lmsmith::os
