// XXH64, compiled in so that the program needs no shared library for it.
#include "core/hash.h"

#define XXH_INLINE_ALL
#define XXH_NO_XXH3
#include <xxhash.h>

namespace lmsmith {

uint64_t hash_bytes(std::string_view bytes, uint64_t seed) { return XXH64(bytes.data(), bytes.size(), seed); }

}  // namespace lmsmith
