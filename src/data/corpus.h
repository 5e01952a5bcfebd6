// From the user's DATA to the parts that training and evaluation read.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/dataset.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

// Each field is the flag of the same name.
struct DataOptions {
  std::vector<std::string> data;  // files, folders, globs or "-"
  std::vector<std::string> val;
  double val_fraction = 0.05;
  std::string split;  // such as "90/5/5"; it replaces `val_fraction`
  std::string text_field = "text";
  bool raw = false;
  bool allow_special = false;
  int threads = 0;  // 0 for every usable core
};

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

// What `eval` reads. With `split`, the `part` named: "train", "val" (the default) or "test". Without, all the data, or
// only its validation shards if it has some.
Dataset open_for_evaluation(const DataOptions& options, const Tokenizer& tokenizer, std::string_view part = {});

}  // namespace lmsmith
