// From the user's DATA to the parts that training and evaluation read.
#pragma once

#include <optional>
#include <string_view>

#include "data/dataset.h"
#include "data/options.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

struct Corpus {
  Dataset train;
  Dataset validation;  // empty if nothing is held out
  Dataset test;        // empty without `split`
  // The one to save with the model: fine-tuning may have given it a chat template and an end marker.
  Tokenizer tokenizer;
};

// The tokenizer that the data was made with: the one stored beside prepared shards, else `Tokenizer::gpt2_ids()` for
// GPT-2's shards and ids alone for Llama 3's. Empty for text. It never uses the network.
std::optional<Tokenizer> implied_tokenizer(const DataOptions& options);

// Checks all the input and tokenises what the user's cache folder does not hold yet; it writes nowhere else. Shards
// that were prepared with another tokenizer are refused. Standard input can be opened only once.
Corpus open_corpus(const DataOptions& options, const Tokenizer& tokenizer);

// What `eval` reads. With `split`, the part named: "train", "val" (the default) or "test". Without, the files that
// are named as that part; by default the validation files if there are any, and else all the data.
Dataset open_for_evaluation(const DataOptions& options, const Tokenizer& tokenizer, std::string_view part_name = {});

}  // namespace lmsmith
