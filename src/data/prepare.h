// Writing data as llm.c's token shards.
#pragma once

#include <cstdint>

#include "data/options.h"
#include "io/output.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

struct Prepared {
  int64_t documents = 0;
  int64_t tokens = 0;  // of both parts
  int64_t validation_tokens = 0;
  int64_t bytes = 0;  // of text
};

constexpr int64_t kShardTokens = 100'000'000;

// Leaves train_000000.bin, ..., val_000000.bin, ... and the tokenizer in `out`. They replace those of an earlier
// call all at once, and are no more readable than the data. The data need not be among `out.inputs`.
Prepared prepare(DataOptions options, const Tokenizer& tokenizer, Destination out, int64_t shard_tokens = kShardTokens);

}  // namespace lmsmith
