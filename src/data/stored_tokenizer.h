// Which tokenizer made a shard.
#pragma once

#include <optional>
#include <span>

#include "data/files.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

bool is_tokenizer_file(const fs::path& path);

// As `implied_tokenizer`.
std::optional<Tokenizer> tokenizer_of_shards(std::span<const DataFile> files);

// Refuses shards beside which another tokenizer is stored.
void check_stored_tokenizers(std::span<const DataFile> files, const Tokenizer& tokenizer);

}  // namespace lmsmith
