// Small models to save and load, and ways to compare and damage them.
#pragma once

#include <cstring>
#include <functional>

#include "formats/model_file.h"
#include "support/testing.h"

namespace lmsmith {

inline ModelConfig tiny(const std::string& family) {
  ModelConfig config{.family = family, .layers = 2, .width = 8, .vocab = 256, .context = 6, .heads = 2};
  if (family == "llama") config.kv_heads = 1;
  return completed(config);
}

// No two values of a parameter are alike, not even in a bias, so that a misplaced one shows.
inline Model model_of(const ModelConfig& config) {
  return {config, Tokenizer::bytes(), [](Parameter parameter, float* values) {
            parameter.init = Init::normal(1);
            initial_weights(7)(parameter, values);
          }};
}

inline std::vector<float> all_values(const ModelConfig& config, const WeightSource& weights) {
  const Parameters parameters = parameters_of(config);
  std::vector<float> values(parameters.count());
  float* next = values.data();
  for (const Parameter& parameter : parameters.list()) weights(parameter, std::exchange(next, next + parameter.size()));
  return values;
}

inline std::vector<float> all_values(const Model& model) { return all_values(model.config, model.weights); }

inline void replace_in(const fs::path& file, std::string_view from, std::string_view to) {
  std::string text = read_file(file);
  ASSERT_NE(text.find(from), std::string::npos) << from;
  write_file(file, text.replace(text.find(from), from.size(), to));
}

template <class T>
void overwrite(const fs::path& file, int64_t offset, T value) {
  std::string bytes = read_file(file);
  std::memcpy(&bytes.at(offset), &value, sizeof value);
  write_file(file, bytes);
}

// Calls `check` with the file cut to every shorter length, and then puts it back.
inline void for_every_truncation(const fs::path& file, const std::function<void()>& check) {
  const std::string whole = read_file(file);
  for (int64_t size = std::ssize(whole) - 1; size >= 0 && !testing::Test::HasFailure(); --size) {
    SCOPED_TRACE(file.string() + " cut to " + std::to_string(size));
    fs::resize_file(file, size);
    check();
  }
  write_file(file, whole);
}

}  // namespace lmsmith
