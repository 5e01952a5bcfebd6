#include "train/config/defaults.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/fail.h"
#include "core/portable.h"
#include "models/family.h"
#include "optim/optimizer.h"

namespace lmsmith {
namespace {

struct Size {
  int64_t layers, width, seq;

  double block_parameters() const { return 12.0 * static_cast<double>(layers * width * width); }
};

constexpr std::array kSizes{Size{2, 64, 64},   Size{4, 128, 128},   Size{6, 256, 256},
                            Size{8, 512, 512}, Size{12, 768, 1024}, Size{24, 1024, 1024}};

constexpr double kTokensPerParameter = 20;  // the best use of a fixed amount of computing (Hoffmann et al., 2022)
constexpr int64_t kFewestSteps = 100;
constexpr int64_t kFewestTuningSteps = 20;
constexpr int64_t kShortestSeq = 32;

// About an hour on a large GPU, and a quarter of that on a small CPU.
double affordable_flops(const Situation& situation) { return situation.gpu ? 2e18 : 2e14; }

int64_t power_of_two_below(double value) {
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max(value, 1.0))));
}

double parameters_in(const Size& size, int64_t vocab) {
  return size.block_parameters() + static_cast<double>(vocab * size.width);
}

// What a model of this size can use of this data.
double useful_tokens(const Size& size, const Situation& situation) {
  const double wanted = kTokensPerParameter * parameters_in(size, situation.vocab);
  // Repeats still help a little, but on a CPU the user waits for each of them.
  const double most_epochs = situation.gpu ? 2.5 : 1.5;
  return situation.tokens == 0 ? wanted : std::min(wanted, most_epochs * static_cast<double>(situation.tokens));
}

// The largest that has no more weights in its blocks than there are tokens, and that the device can afford to train.
Size size_for(const Situation& situation) {
  Size chosen = kSizes.front();
  for (const Size& size : kSizes) {
    const bool has_data = situation.tokens == 0 || size.block_parameters() <= static_cast<double>(situation.tokens);
    const double flops = 6 * parameters_in(size, situation.vocab) * useful_tokens(size, situation);
    if (has_data && flops <= affordable_flops(situation)) chosen = size;
  }
  return chosen;
}

Size size_near(int64_t Size::*dimension, int64_t value) {
  return std::ranges::min(kSizes, {}, [&](const Size& size) { return std::abs(size.*dimension - value); });
}

int64_t length_for(int64_t usual, const Situation& situation) {
  if (situation.examples > 0) return std::min(round_up(situation.longest_example, 16), int64_t{2048});
  if (situation.tokens == 0) return usual;
  return std::clamp(power_of_two_below(static_cast<double>(situation.tokens) / 64), kShortestSeq, usual);
}

template <class T, class Value>
T fill(std::optional<T>& setting, const Value& value) {
  if (!setting) setting = static_cast<T>(value);
  return *setting;
}

int64_t steps_for(double sequences, int64_t batch) {
  constexpr double kMostSteps = 2e9;
  const double steps = std::ceil(sequences / static_cast<double>(batch) - 1e-9);
  if (steps > kMostSteps) refuse("the run would take {:.3g} steps; give fewer --tokens or --epochs", steps);
  return std::max<int64_t>(std::llround(steps), 1);
}

void choose_length(TrainOptions& o, const ModelConfig& model, const Situation& situation, int64_t sequences_per_epoch) {
  const Size size{model.layers, model.width, o.seq.value_or(model.context)};
  const auto seq = static_cast<double>(size.seq);
  const auto epoch = static_cast<double>(sequences_per_epoch);
  const double useful = useful_tokens(size, situation);

  // Longer runs do best with larger batches: 2,048 tokens a step for 3M in all, and 262,144 for 10B.
  int64_t batch = std::max<int64_t>(power_of_two_below(0.45 * std::pow(useful, 0.6)), 2048) / size.seq;
  if (situation.examples > 0) batch = 8;
  if (!situation.gpu) batch = std::min(batch, 8192 / size.seq);
  if (sequences_per_epoch > 0) batch = std::min(batch, sequences_per_epoch);
  batch = fill(o.batch, std::max<int64_t>(batch, 1));

  if (o.tokens) o.steps = steps_for(static_cast<double>(*o.tokens) / seq, batch);
  if (o.epochs) o.steps = steps_for(*o.epochs * epoch, batch);
  o.tokens.reset();
  o.epochs.reset();
  double sequences = std::min(useful, affordable_flops(situation) / (6 * parameters_in(size, model.vocab))) / seq;
  // A fine-tune reads all of its data, however long that takes.
  if (o.init) sequences = epoch;
  if (situation.examples > 0) sequences = 3 * epoch;
  fill(o.steps, std::max(steps_for(sequences, batch), o.init ? kFewestTuningSteps : kFewestSteps));
}

}  // namespace

ModelConfig choose_model(const TrainOptions& options, const Situation& situation) {
  ModelConfig model = options.model ? named_model(*options.model) : default_model();
  const Preset* preset = preset_named(options.model.value_or(""));
  if (preset == nullptr || !preset->keeps_vocab) model.vocab = 0;
  model.vocab = options.vocab.value_or(std::max(situation.vocab, model.vocab));
  Size size = size_for(situation);
  if (options.layers) size = size_near(&Size::layers, *options.layers);
  if (options.width) size = size_near(&Size::width, *options.width);
  if (model.layers > 0) size = {model.layers, model.width, model.context};

  model.layers = options.layers.value_or(size.layers);
  model.heads = options.heads.value_or(model.heads);
  model.width =
      options.width.value_or(model.width > 0 ? model.width : round_up(size.width, 2 * options.heads.value_or(1)));
  model.context = options.seq.value_or(model.context > 0 ? model.context : length_for(size.seq, situation));
  model.kv_heads = options.kv_heads.value_or(model.kv_heads);
  model.hidden = options.hidden.value_or(model.hidden);
  model.qk_norm = options.qk_norm.value_or(model.qk_norm);
  model.ternary = options.ternary.value_or(false);
  model.tied = options.tied.value_or(model.tied);
  return completed(model);
}

int64_t choose_tuning_length(const ModelConfig& model, const Situation& situation) {
  return std::min(length_for(situation.gpu ? 1024 : 256, situation), model.context);
}

void choose_training(TrainOptions& o, const ModelConfig& model, const Situation& situation,
                     int64_t sequences_per_epoch) {
  choose_length(o, model, situation, sequences_per_epoch);
  const int64_t steps = o.steps.value_or(1);
  const bool tuning = o.init.has_value();
  const TrainingDefaults& family = family_named(model.family).training;
  const bool classic = tuning || !family.muon;
  const bool muon = parse_optimizer(fill(o.opt, classic ? "adamw" : "muon")) == OptimizerKind::muon;
  const auto width = static_cast<double>(model.width);

  // AdamW's best rate falls with the width, and is GPT-2's 6e-4 at 768.
  const double rate = muon ? (width < 512 ? 0.02 : 0.015) : std::min(std::round(46080 / width) / 1e5, 3e-3);
  fill(o.lr, std::max(tuning ? rate / 5 : rate, 1e-5));
  fill(o.schedule, muon && !classic ? "trapezoid" : "cosine");
  fill(o.warmup, muon ? std::min<int64_t>(steps / 50, 100) : std::min<int64_t>(steps / 20, 700));
  fill(o.final_lr_frac, 0);
  fill(o.weight_decay, muon || tuning ? 0 : 0.1);
  const OptimizerConfig usual;
  fill(o.beta1, usual.beta1);
  fill(o.beta2, family.beta2.value_or(usual.beta2));
  fill(o.clip, usual.clip);
  fill(o.dropout, 0);
  fill(o.seed, 0);
  if (!muon) return;
  fill(o.embedding_lr_scale, usual.embedding_rate);
  fill(o.head_lr_scale, usual.head_rate);
  fill(o.vector_lr_scale, usual.vector_rate);
}

void choose_cadence(TrainOptions& o, int64_t validation_tokens) {
  const int64_t steps = o.steps.value_or(1);
  const int64_t cap = fill(o.val_tokens, 10 * kMiB);
  const int64_t read = cap == 0 ? validation_tokens : std::min(cap, validation_tokens);
  // Validating a token costs a third of training on it, so this keeps validation under a tenth of the run.
  const int64_t affordable = ceil_div(4 * read, o.batch.value_or(1) * o.seq.value_or(1));
  fill(o.val_every, std::max(std::clamp<int64_t>(ceil_div(steps, 10), 10, 500), affordable));
  fill(o.sample_every, std::clamp<int64_t>(ceil_div(steps, 4), 200, 2000));
  fill(o.save_every, 0);
  fill(o.keep, 2);
}

}  // namespace lmsmith
