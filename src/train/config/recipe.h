// From options to all that a run needs, with every input checked and nothing yet written or allocated.
#pragma once

#include "backends/device.h"
#include "data/corpus.h"
#include "formats/model_file.h"
#include "lmsmith/options.h"
#include "optim/schedule.h"
#include "train/plan/fit.h"

namespace lmsmith {

// What training computes, on whatever device.
struct Recipe {
  TrainOptions settings;  // all resolved, but for the memory plan
  Model start;            // the weights that the next step begins with, and the tokenizer to save
  Dataset train, validation;
  std::optional<TrainLoader> loader;  // absent without data
  Schedule schedule;
  StepConfig step;
  std::vector<std::vector<Token>> prompts;  // of the samples
};

inline int64_t sample_tokens(const Tokenizer& tokenizer) { return tokenizer.is_bytes() ? 200 : 60; }

// `resumed` is the model of the checkpoint to go on from, if there is one. With no data, it plans as if for plenty.
Recipe make_recipe(TrainOptions options, std::optional<Model> resumed, bool gpu, Precision precision,
                   int data_version = kDataVersion);

DeviceOptions device_options_of(const TrainOptions& options);
RunOptions run_options_of(const TrainOptions& options);
FitRequest fit_request_of(const TrainOptions& options);
// Puts the device and the plan among the settings, so that a resumed run computes the same bits.
void record_plan(TrainOptions& settings, const Device& device, const Strategy& strategy);

// A few lines for the user.
std::string describe_model(const StepLayout& layout);
std::string describe_training(const Recipe& recipe);

}  // namespace lmsmith
