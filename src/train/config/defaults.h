// Every automatic choice of a run. They follow from the data's size and the kind of device, never from a clock.
#pragma once

#include "lmsmith/options.h"
#include "models/model.h"

namespace lmsmith {

struct Situation {
  bool gpu = false;
  int64_t vocab = 0;            // the tokenizer's
  int64_t tokens = 0;           // of training data; 0 when there is none, as in a dry run
  int64_t examples = 0;         // 0 unless it is fine-tuning data
  int64_t longest_example = 0;  // in tokens
};

// A new model, of the shape that the options give or else one that suits the situation.
ModelConfig choose_model(const TrainOptions& options, const Situation& situation);
// The sequence length for a model that has been trained before.
int64_t choose_tuning_length(const ModelConfig& model, const Situation& situation);

// Fills in the batch, the length in steps, the optimizer and the schedule, for options that have their `seq`.
void choose_training(TrainOptions& options, const ModelConfig& model, const Situation& situation,
                     int64_t sequences_per_epoch);
// Then fills in how often to validate, sample and save.
void choose_cadence(TrainOptions& options, int64_t validation_tokens);

}  // namespace lmsmith
