// Data files to one stream of tokens, on every core.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "data/corpus.h"
#include "data/files.h"

namespace lmsmith {

struct Tally {
  int64_t documents = 0;
  int64_t completions = 0;
  int64_t conversations = 0;
  int64_t tokens = 0;
  int64_t bytes = 0;          // of text
  int64_t lacking_bytes = 0;  // that the vocabulary has no token for

  int64_t examples() const { return completions + conversations; }
  Tally& operator+=(const Tally& other);
};

// Takes the tokens in order. Those of fine-tuning examples carry the marks of dataset_state.h; they never come mixed
// with others.
using TokenSink = std::function<void(std::span<const Token> tokens, bool of_examples)>;

// With `delimit`, each document follows the tokenizer's `begin_of_text`, or else its `end_of_text`, if it has either.
Tally encode_files(std::span<const DataFile> files, const DataOptions& options, const Tokenizer& tokenizer,
                   const TokenSink& sink, bool delimit = true);

// The tokenizer, with its files fetched if `files` hold text.
Tokenizer ready_to_encode(std::span<const DataFile> files, const Tokenizer& tokenizer);

[[noreturn]] void refuse_mixed_data(std::string_view where);

}  // namespace lmsmith
