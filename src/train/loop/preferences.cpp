#include "train/loop/preferences.h"

#include <algorithm>

#include "core/fail.h"
#include "formats/safetensors.h"
#include "io/log.h"
#include "ops/preference.h"
#include "platform/interruption.h"
#include "train/loop/lockstep.h"

namespace lmsmith {
namespace {

constexpr const char* kReferenceName = "reference.safetensors";

TensorInfo gaps_info(const std::string& name, int64_t pairs) { return {name, DType::f32, {pairs}}; }
std::string validation_name(size_t loader) { return fmt::format("validation.{}", loader); }

}  // namespace

PairScore& PairScore::operator+=(const PairScore& other) {
  return *this = {pairs + other.pairs, loss + other.loss, margin + other.margin, wins + other.wins};
}

Preferences::Preferences(const Recipe& recipe, const TrainLoader& loader, TrainStep& step, dist::Ranks& ranks,
                         const fs::path& checkpoint)
    : recipe_(recipe),
      loader_(loader),
      step_(step),
      ranks_(ranks),
      held_out_(fmt::format("{:016x} {}", recipe.validation.fingerprint(), recipe.val_tokens)) {
  checkpoint.empty() ? score_reference() : load(checkpoint);
}

std::vector<float> Preferences::gaps_of(const EvalLoader& loader, const OnProgress& on_progress) {
  std::vector<float> gaps(loader.sequences());
  in_lockstep(step_, ranks_,
              [&] { score_text(step_.scorer(), loader, on_progress, ranks_.rank(), ranks_.count(), gaps); });
  const Tensor all{
      .buffer = 0, .rows = std::ssize(gaps), .cols = 1, .address = reinterpret_cast<std::byte*>(gaps.data())};
  if (ranks_.count() > 1) ranks_.run_on_host({Collective::Kind::sum, all});
  return gaps;
}

void Preferences::score_reference() {
  const auto scored = [&](const EvalLoader& loader) {
    ProgressBar bar("scoring the reference", 1);
    std::vector<float> gaps = gaps_of(loader, [&](double fraction) {
      interruption_point();
      bar.update(fraction);
      return true;
    });
    if (!std::ranges::all_of(gaps, [](float gap) { return std::isfinite(gap); }))
      fail("the loss of the --init model is not finite on these pairs; try --precision fp32, or an earlier model");
    return gaps;
  };
  for (const EvalLoader& source : loader_.in_order()) std::ranges::copy(scored(source), std::back_inserter(training_));
  std::ranges::transform(recipe_.val_loaders, std::back_inserter(validation_), scored);
}

void Preferences::load(const fs::path& checkpoint) {
  const SafetensorsReader file(checkpoint / kReferenceName);
  if (!recipe_.val_loaders.empty() && file.metadata() != Metadata{{"validation", held_out_}}) {
    refuse(
        "the run in {} scored its reference model on other validation pairs; resume it with the --val and "
        "--val-tokens that it had",
        recipe_.data.out.string());
  }
  const auto read = [&](const std::string& name, int64_t pairs) {
    std::vector<float> gaps(pairs);
    file.read(gaps_info(name, pairs), gaps.data());
    return gaps;
  };
  training_ = read("training", loader_.sequences_per_epoch());
  for (const EvalLoader& loader : recipe_.val_loaders)
    validation_.push_back(read(validation_name(validation_.size()), loader.sequences()));
}

void Preferences::save(const fs::path& checkpoint) const {
  std::vector tensors{gaps_info("training", std::ssize(training_))};
  for (const std::vector<float>& gaps : validation_)
    tensors.push_back(gaps_info(validation_name(tensors.size() - 1), std::ssize(gaps)));
  SafetensorsWriter file(checkpoint / kReferenceName, tensors, {{"validation", held_out_}});
  file.write_floats(training_.data(), std::ssize(training_), DType::f32);
  for (const std::vector<float>& gaps : validation_) file.write_floats(gaps.data(), std::ssize(gaps), DType::f32);
  file.commit();
}

StepRequest Preferences::request_for(int64_t step) const {
  StepRequest request = request_from(loader_, step, recipe_.step.batch);
  request.fill = [this, first = step * recipe_.step.batch](int64_t at, int64_t count, Batch& batch) {
    for (int64_t pair = first + at; pair < first + at + count; ++pair) {
      loader_.fill(pair, 1, batch);
      batch.set_reference_gap(training_[loader_.place_of(pair)]);
    }
  };
  return request;
}

PairScore Preferences::validate(size_t loader, const OnProgress& on_progress) {
  PairScore score;
  for (size_t pair = 0; const float gap : gaps_of(recipe_.val_loaders[loader], on_progress)) {
    const PairTerms terms = PairTerms::of(gap, validation_[loader][pair++], recipe_.step.dpo_beta);
    score += {1, terms.loss, terms.margin, terms.win};
  }
  return score;
}

}  // namespace lmsmith
