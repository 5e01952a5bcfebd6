// Text is tokenised once, into the user's cache folder, and read from there like a shard.
#pragma once

#include <span>

#include "data/encode.h"
#include "data/shard.h"

namespace lmsmith {

struct CachedTokens {
  Shard shard;
  Encoded encoded;
};

// An entry serves until one of its files, the tokenizer or an option changes. Only the user can read it. Pipes are not
// kept.
CachedTokens encode_through_cache(std::span<const DataFile> files, const DataOptions& options,
                                  const Tokenizer& tokenizer, DocumentLayout layout);

// Of all the shard's tokens. It is worked out once for as long as the file stays unchanged.
uint64_t cached_checksum(const Shard& shard);

}  // namespace lmsmith
