#include "train/config/tokenizer_changes.h"

#include <algorithm>

#include "core/text.h"
#include "io/log.h"
#include "tokenizer/chat.h"

namespace lmsmith {
namespace {

// The ids from `known` to `size` are new. They take spare rows first, and a table never shrinks.
void add_rows(Model& model, int64_t known, int64_t size) {
  const Parameters stored = parameters_of(model.config);
  ModelConfig larger = model.config;
  ++larger.vocab;
  model.config.vocab = std::max(model.config.vocab, size);
  model.weights = [stored, larger = parameters_of(larger), read = model.weights, known, size](
                      const Parameter& parameter, float* values) {
    const Parameter& before = stored.find(parameter.name);
    read(before, values);
    if (larger.find(parameter.name).rows == before.rows) return;  // it has no row for each id
    const int64_t rows = std::min(known, before.rows);
    std::vector<double> sum(before.cols);
    for (int64_t i = 0; i < rows * before.cols; ++i) sum[i % before.cols] += values[i];
    for (int64_t i = rows * before.cols; i < size * before.cols; ++i)
      values[i] = static_cast<float>(sum[i % before.cols] / static_cast<double>(rows));
  };
}

}  // namespace

Tokenizer with_requested_changes(Tokenizer tokenizer, const TrainOptions& options, std::optional<Model>& start) {
  if (!options.add_tokens.empty()) {
    const int64_t known = tokenizer.size();
    tokenizer = tokenizer.with_files().with_added_tokens(options.add_tokens);
    if (start && tokenizer.size() > known) add_rows(*start, known, tokenizer.size());
  }
  tokenizer = with_template_file(tokenizer, options.chat_template);
  const auto in_template = [&](const std::string& token) { return contains(tokenizer.chat_template(), token); };
  if (!options.allow_special.value_or(false) && !std::ranges::all_of(options.add_tokens, in_template))
    notice("the new tokens are special, so the data can spell them only with --allow-special");
  return tokenizer;
}

}  // namespace lmsmith
