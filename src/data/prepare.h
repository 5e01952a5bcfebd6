// Writing data as llm.c's token shards.
#pragma once

#include <cstdint>

#include "data/corpus.h"

namespace lmsmith {

struct Prepared {
  int64_t documents = 0;
  int64_t tokens = 0;  // of both parts
  int64_t validation_tokens = 0;
  int64_t bytes = 0;  // of text
};

constexpr int64_t kShardTokens = 100'000'000;

// Leaves train_000000.bin, ..., val_000000.bin, ... and the tokenizer in `out`. Shards from an earlier call are
// replaced, but only once the new ones are whole; a failure leaves `out` as it was.
Prepared prepare(const DataOptions& options, const Tokenizer& tokenizer, const fs::path& out,
                 int64_t shard_tokens = kShardTokens);

}  // namespace lmsmith
