#include "train/loop/ranks.h"

#include "core/fail.h"
#include "core/units.h"
#include "train/config/settings.h"

namespace lmsmith {
namespace {

// It opens no device, since the ranks may be yet to be forked.
int64_t gpus_of(const TrainOptions& options) {
  if (options.gpus || !options.out) return options.gpus.value_or(1);
  const fs::path config = fs::path(*options.out) / kRunConfigName;
  if (!is_saved_settings(config)) return 1;
  const TrainOptions run = read_config_file(config);
  const bool moved = options.device && options.device != "auto" && options.device != run.device;
  return moved ? 1 : run.gpus.value_or(1);
}

// One matrix tells two models apart, and is quick to read.
size_t fingerprint_of(const Model& model) {
  const Parameters parameters = parameters_of(model.config);
  const Parameter& matrix = *std::ranges::find(parameters.list(), Role::matrix, &Parameter::role);
  std::vector<float> values(matrix.size());
  model.weights(matrix, values.data());
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
}

}  // namespace

int rank_count_of(const TrainOptions& options) {
  const int launched = dist::find_place().count;
  return launched > 1 ? launched : static_cast<int>(gpus_of(options));
}

std::optional<int> start_ranks(const TrainOptions& options) {
  if (dist::find_place().count > 1) return {};
  const int count = rank_count_of(options);
  return count > 1 ? dist::start_local_ranks(count) : std::nullopt;
}

void run_on_ranks(const TrainOptions& options, const std::function<void(dist::Ranks&)>& body) {
  const dist::Place place = dist::find_place();
  if (place.count == 1 && options.gpus > 1) {
    refuse("only the lmsmith program starts ranks by --gpus; start this one with mpirun, srun or torchrun instead");
  }
  if (place.count > 1 && std::ranges::count(options.data, "-") + std::ranges::count(options.val, "-") > 0) {
    refuse("several ranks cannot all read standard input; save it in a file, and give that");
  }
  dist::Ranks::run({.place = place,
                    .rendezvous = options.rendezvous.value_or(""),
                    .folder = options.out.value_or("."),
                    .timeout = options.timeout.value_or(dist::kUsualTimeout)},
                   body);
}

void compare_recipes(dist::Ranks& ranks, const Recipe& recipe, const SavedSettings& saved, int64_t steps_done) {
  if (ranks.count() == 1) return;
  // The same files may have other names on another machine, so data and weights are known by their contents.
  TrainOptions settings = saved.flags();
  settings.out.reset();
  settings.init.reset();
  std::vector<std::string> facts;
  for (const Setting& setting : train_settings()) {
    const Section section = setting.section;
    if (section != Section::data && section != Section::device && section != Section::ranks)
      facts.push_back(setting.shown(settings));
  }
  const auto known_as = [](const char* flag, const Dataset& data) {
    return fmt::format("{} of {} tokens with the fingerprint {:x}", flag, data.tokens(), data.fingerprint());
  };
  facts.insert(facts.end(),
               {known_as("--data", recipe.train), known_as("--val", recipe.validation),
                fmt::format("--precision {}", name_of(recipe.step.precision)),
                fmt::format("--zero {}", recipe.step.sharing.zero), counted(steps_done, "step") + " saved in --out"});
  facts.push_back(saved.flags().init
                      ? fmt::format("--init weights with the fingerprint {:x}", fingerprint_of(recipe.start))
                      : "no --init");
  ranks.compare(facts);
}

StepProgram agree_on_plan(dist::Ranks& ranks, StepProgram own, const Target& target) {
  if (ranks.count() == 1) return own;
  Strategy agreed = own.layout.strategy;
  for (const Strategy& other : ranks.all_values_of(own.layout.strategy)) {
    agreed = {std::min(agreed.micro_batch, other.micro_batch),   std::min(agreed.head_chunk, other.head_chunk),
              std::max(agreed.recompute, other.recompute),       std::max(agreed.offload, other.offload),
              std::min(agreed.micro_tokens, other.micro_tokens), std::min(agreed.resident_bytes, other.resident_bytes),
              std::min(agreed.kept_bytes, other.kept_bytes)};
  }
  return build_step_program(own.layout.config, agreed, target);
}

}  // namespace lmsmith
