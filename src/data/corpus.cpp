#include "data/corpus.h"

#include <algorithm>

#include "core/fail.h"
#include "data/cache.h"
#include "data/dataset_state.h"
#include "data/split.h"
#include "data/stored_tokenizer.h"
#include "tokenizer/chat.h"
#include "tokenizer/encoder.h"

namespace lmsmith {
namespace {

using Files = std::vector<DataFile>;

Files select(Files files, bool validation) {
  std::erase_if(files, [&](const DataFile& file) { return file.validation != validation; });
  return files;
}

Files validation_or_all(const Files& files) {
  const Files validation = select(files, true);
  return validation.empty() ? files : validation;
}

// Opens parts of a corpus, and keeps the tokenizer that they call for.
class Opener {
 public:
  Opener(const DataOptions& options, Tokenizer tokenizer) : options_(options), tokenizer_(std::move(tokenizer)) {}

  Dataset open(const Files& files) {
    if (files.empty()) return {};
    check_stored_tokenizers(files, tokenizer_);
    tokenizer_ = ready_to_encode(files, tokenizer_);
    std::vector<Shard> shards;
    Tally tally;
    for (auto file = files.begin(); file != files.end();) {
      const auto next_shard = std::find_if(file, files.end(), std::mem_fn(&DataFile::is_plain_shard));
      if (next_shard == file) {
        shards.emplace_back((file++)->path);
        continue;
      }
      CachedTokens cached = encode_through_cache({file, next_shard}, options_, tokenizer_);
      if (cached.tally.tokens == 0) refuse("{} holds no text; give data with some text in it", file->path.string());
      shards.push_back(std::move(cached.shard));
      tally += cached.tally;
      file = next_shard;
    }
    if (tally.examples() > 0 && shards.size() > 1) refuse_mixed_data(files.back().path.string());
    warn_of_lacking_bytes(tokenizer_, tally.lacking_bytes);
    seen_ += tally;
    return make_dataset(std::move(shards), tokenizer_, tally.examples() > 0);
  }

  Tokenizer tokenizer() const {
    const Tokenizer marked = seen_.completions > 0 ? with_end_marker(tokenizer_) : tokenizer_;
    return seen_.conversations > 0 ? marked.for_chat() : marked;
  }

 private:
  const DataOptions& options_;
  Tokenizer tokenizer_;
  Tally seen_;
};

int64_t held_out_units(const Dataset& data, double fraction) {
  if (data.examples() == 0) return held_out_tokens(data.tokens(), fraction);
  const auto& examples = data.state().examples;
  const auto within_cap = std::ranges::lower_bound(examples, data.tokens() - kMaxHeldOutTokens, {}, &Example::first);
  return std::min({share_of(data.examples(), fraction), examples.end() - within_cap, data.examples() - 1});
}

}  // namespace

std::optional<Tokenizer> implied_tokenizer(const DataOptions& options) {
  return options.data.empty() ? std::nullopt : tokenizer_of_shards(list_data(options.data, options.raw));
}

Corpus open_corpus(const DataOptions& options, const Tokenizer& tokenizer) {
  check_val_fraction(options.val_fraction);
  const bool in_three = !options.split.empty();
  const Split split(in_three ? options.split : "100/0");
  if (in_three && !options.val.empty()) refuse("--split and --val both choose the validation data; give one of them");
  const Files files = list_data(options.data, options.raw);
  const Files training = select(files, false);
  if (training.empty())
    refuse("{} holds only validation shards; add training data, or name the shard itself to train on it",
           options.data[0]);
  const Files validation =
      options.val.empty() ? select(files, true) : validation_or_all(list_data(options.val, options.raw));

  Opener opener(options, tokenizer);
  const Dataset all = opener.open(training);
  const int64_t count = units_of(all);
  if (in_three) {
    const int64_t train_end = split.train_end(count);
    const int64_t test_start = split.validation_end(count);
    return {slice(all, 0, train_end), slice(all, train_end, test_start), slice(all, test_start, count),
            opener.tokenizer()};
  }
  const int64_t train_end = count - (validation.empty() ? held_out_units(all, options.val_fraction) : 0);
  Dataset held_out = validation.empty() ? slice(all, train_end, count) : opener.open(validation);
  return {slice(all, 0, train_end), std::move(held_out), {}, opener.tokenizer()};
}

Dataset open_for_evaluation(const DataOptions& options, const Tokenizer& tokenizer, std::string_view part) {
  if (options.split.empty() && !part.empty()) refuse("--part {} needs a --split, such as 90/5/5", part);
  if (options.split.empty())
    return Opener(options, tokenizer).open(validation_or_all(list_data(options.data, options.raw)));
  if (part.empty()) part = "val";
  if (part != "train" && part != "val" && part != "test") refuse("--part is '{}'; it must be train, val or test", part);
  const Corpus corpus = open_corpus(options, tokenizer);
  const Dataset& held_out = part == "val" ? corpus.validation : corpus.test;
  const Dataset& chosen = part == "train" ? corpus.train : held_out;
  if (chosen.empty()) refuse("--split {} leaves the {} part empty; give it a larger share", options.split, part);
  return chosen;
}

}  // namespace lmsmith
