// Text is tokenised once, into the user's cache folder, and read from there like a shard.
#pragma once

#include <span>

#include "data/encode.h"
#include "data/shard.h"

namespace lmsmith {

struct CachedTokens {
  Shard shard;
  Tally tally;
};

// An entry serves until one of its files, the tokenizer or an option changes. Pipes are not kept.
CachedTokens encode_through_cache(std::span<const DataFile> files, const DataOptions& options,
                                  const Tokenizer& tokenizer);

}  // namespace lmsmith
