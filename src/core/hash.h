// The hash behind fingerprints and cache keys. Runs store its values, so they must never change.
#pragma once

#include <cstdint>
#include <string_view>

namespace lmsmith {

// To hash a list, pass each result as the next seed.
uint64_t hash_bytes(std::string_view bytes, uint64_t seed = 0);

}  // namespace lmsmith
