// Carries out `train`: from options to a run folder, step by step.
#include <cmath>

#include "core/fail.h"
#include "core/stopwatch.h"
#include "data/inspect.h"
#include "formats/manifest.h"
#include "infer/generator.h"
#include "lmsmith/train.h"
#include "platform/glob.h"
#include "train/checkpoint/saver.h"
#include "train/config/settings.h"
#include "train/log/monitor.h"
#include "train/loop/launch.h"
#include "train/loop/ranks.h"
#include "train/plan/step_cost.h"

namespace lmsmith {
namespace {

constexpr double kSecondsBetweenSaves = 600;
constexpr double kLongestWaitToStop = 5;  // seconds of a validation, after which a signal cuts it short
constexpr int kMostSkipsInARow = 10;

Pace pace_of(const StepProgram& program, const Device& device) {
  const Backend& backend = *device.backend;
  // What ranks spend on the network is not foreseen.
  const bool tuned = backend.info().kind != DeviceKind::reference && program.layout.config.sharing.ranks == 1;
  return {.ideal_seconds = ideal_seconds(program.layout.config, backend),
          .expected_seconds = tuned ? expected_seconds(program, Rates::of(backend, device.precision)) : 0,
          .gpu = device.is_gpu()};
}

std::optional<EvalLoader> validation_of(const Recipe& recipe) {
  if (recipe.validation.empty()) return {};
  EvalLoader loader(recipe.validation, recipe.step.seq, recipe.step.model.vocab,
                    recipe.settings.val_tokens.value_or(0));
  return loader.sequences() > 0 ? std::optional(loader) : std::nullopt;
}

TrainResult result_of(const Recipe& recipe, const Progress& progress, Ending ending) {
  return {.ending = progress.step >= recipe.schedule.steps ? Ending::finished : ending,
          .step = progress.step,
          .steps = recipe.schedule.steps,
          .loss = progress.loss,
          .val_loss = progress.val_loss,
          .val_bpb = progress.val_bpb,
          .best_val_loss = progress.best_val_loss,
          .skipped = progress.skipped,
          .checkpoint = checkpoint_path(recipe.settings.out.value_or(""), progress.step)};
}

// The permissions that all the data's files have in common.
fs::perms readers_of(const Recipe& recipe) {
  fs::perms common = fs::perms::all;
  for (const auto& specs : {recipe.settings.data, recipe.settings.val}) {
    for (const std::string& spec : specs) {
      for (const fs::path& path : fs::exists(spec) ? std::vector<fs::path>{spec} : match_paths(spec)) {
        common &= fs::status(path).permissions();
        std::error_code skipped;
        for (const fs::directory_entry& entry :
             fs::recursive_directory_iterator(path, fs::directory_options::skip_permission_denied, skipped))
          common &= entry.status(skipped).permissions();
      }
    }
  }
  return common;
}

// What rank 0 alone writes.
struct Record {
  Record(const RunFolder& folder, const Recipe& recipe, int64_t done, TrainStep& step, Snapshot& snapshot)
      : journal(folder.path(), done, recipe.settings.tensorboard.value_or(false), readers_of(recipe)),
        saver(folder, journal, recipe, step, snapshot) {}

  Journal journal;
  Saver saver;
};

class Trainer {
 public:
  Trainer(const Recipe& recipe, const TrainLoader& loader, std::optional<EvalLoader> validation, TrainStep& step,
          const RunFolder* folder, const Progress& progress, const Pace& pace, dist::Ranks& ranks)
      : recipe_(recipe),
        settings_(recipe.settings),
        loader_(loader),
        validation_(std::move(validation)),
        step_(step),
        progress_(progress),
        ranks_(ranks),
        snapshot_(step, ranks),
        record_(folder == nullptr ? nullptr
                                  : std::make_unique<Record>(*folder, recipe, progress.step, step, snapshot_)),
        monitor_(progress.step, recipe.schedule.steps, pace) {}

  TrainResult run(const TrainHooks& hooks) {
    try {
      return run_steps(hooks);
    } catch (const InputError&) {
      // A bad token deep in a large corpus is met only when its turn comes, and should not cost the steps before it.
      if (unsaved_ && ranks_.count() == 1) save(false, true, true);
      throw;
    }
  }

 private:
  TrainResult run_steps(const TrainHooks& hooks) {
    std::optional<double> initial;
    if (const std::optional<Score> score = settings_.init && progress_.step == 0 ? score_held_out() : std::nullopt) {
      initial = score->loss();
      notice("before step 1: validation loss {:.4f}", score->loss());
    }
    for (watch_.lap();;) {
      const int64_t number = progress_.step + 1;
      const bool last = number == recipe_.schedule.steps;
      const auto due = [&](const TrainOptions::Count& every) { return every > 0 && number % every.value_or(1) == 0; };
      const bool validates = validation_ && (last || overdue_ || due(settings_.val_every));
      const bool samples = recipe_.step.sample_capacity > 0 && (last || due(settings_.sample_every));
      const bool saves = last || overdue_ || due(settings_.save_every);
      const bool pauses = validates || samples || saves;

      ranks_.set_step(number);
      StepMetrics metrics = take_step(pauses);
      metrics.initial_val_loss = std::exchange(initial, {});
      unsaved_ = false;
      const bool best = validates && validate(metrics);
      if (record_) record_->journal.add(metrics);
      monitor_.add(metrics);
      const std::optional<Ending> ending = ending_after(metrics, hooks);
      const bool sound = check_soundness(metrics, ending.has_value());
      unsaved_ = sound && !saves;
      if (samples && sound && record_) sample();
      if (sound && (best || saves || ending)) save(best, saves || ending, ending.has_value());
      if (ending) return result_of(recipe_, progress_, *ending);
      if (record_) record_->saver.check();
      if (pauses) watch_.lap();
    }
  }

  // A step's time runs from the end of the one before, whose update the device was then still making.
  StepMetrics take_step(bool wait_for_update) {
    const int64_t batch = recipe_.step.batch;
    const int64_t first = progress_.step * batch;
    const StepRequest request{.step = progress_.step,
                              .rate = recipe_.schedule.rate(progress_.step),
                              .counted_tokens = loader_.counted(first, batch),
                              .fill =
                                  [&](int64_t at, int64_t count, Batch& pass) {
                                    const Batch::Rows rows = pass.add(count);
                                    loader_.fill(first + at, rows.tokens, rows.targets);
                                  },
                              .meanwhile = [&] { loader_.prefetch(first + batch, batch); }};
    const StepOutcome outcome = step_.run(request);
    if (wait_for_update) step_.executable().backend().synchronize();
    const double seconds = watch_.lap();

    // In fp16 an overflow is how the loss scale finds its level, and no cause for alarm while the scale can fall.
    const bool rescaling = std::isfinite(outcome.loss) && progress_.counters.loss_scale > 1;
    skips_in_a_row_ = outcome.finite || rescaling ? 0 : skips_in_a_row_ + 1;
    ++progress_.step;
    progress_.tokens += request.counted_tokens;
    progress_.skipped += outcome.finite ? 0 : 1;
    progress_.counters = step_.counters();
    if (outcome.finite) progress_.loss = outcome.loss;
    return {.step = progress_.step,
            .loss = outcome.loss,
            .lr = request.rate,
            .grad_norm = outcome.grad_norm,
            .tokens = progress_.tokens,
            .ms = 1e3 * seconds,
            .tok_per_s = static_cast<double>(batch * recipe_.step.seq) / seconds,
            .skipped = !outcome.finite};
  }

  // Nothing if there is no validation data, or a signal cuts it short.
  std::optional<Score> score_held_out() {
    if (!validation_) return {};
    const Stopwatch watch;
    ProgressBar bar("validate", 1);
    bool whole = true;
    const auto carries_on = [&](double fraction) {
      if (watch.seconds() > 1) bar.update(fraction);
      whole = os::StopSignals::request() == os::StopRequest::none || watch.seconds() < kLongestWaitToStop;
      return whole;
    };
    const Score own = score_text(step_.scorer(), *validation_, carries_on, ranks_.rank(), ranks_.count());
    const Score score = ranks_.sum_of(own);
    return ranks_.sum_of(whole ? 0 : 1) > 0 || score.counted.tokens == 0 ? std::nullopt : std::optional(score);
  }

  // Returns whether these are the best weights so far.
  bool validate(StepMetrics& metrics) {
    const std::optional<Score> score = score_held_out();
    if (!score) return false;
    progress_.val_loss = metrics.val_loss = score->loss();
    progress_.val_bpb = metrics.val_bpb = score->bits_per_byte();
    if (!(score->loss() < progress_.best_val_loss.value_or(INFINITY))) return false;
    progress_.best_val_loss = score->loss();
    return true;
  }

  // Clocks, signals and hooks differ between ranks, so all act on what any of them has seen.
  std::optional<Ending> ending_after(const StepMetrics& metrics, const TrainHooks& hooks) {
    struct Seen {
      bool wanted;
      os::StopRequest signal;
      bool overdue;
    };
    Seen seen{!hooks.on_step || hooks.on_step(metrics), os::StopSignals::request(),
              settings_.save_every == 0 && since_save_.seconds() > kSecondsBetweenSaves};
    for (const Seen& other : ranks_.all_values_of(seen)) {
      seen = {seen.wanted && other.wanted, std::max(seen.signal, other.signal), seen.overdue || other.overdue};
    }
    overdue_ = seen.overdue;
    if (metrics.step == recipe_.schedule.steps) return Ending::finished;
    if (seen.signal == os::StopRequest::interrupt) return Ending::interrupted;
    if (seen.signal == os::StopRequest::terminate) return Ending::terminated;
    if (!seen.wanted || metrics.step == settings_.stop_after) return Ending::stopped;
    return {};
  }

  // Whether the weights still give finite losses, and so are worth saving. A run that cannot recover is an Error.
  bool check_soundness(const StepMetrics& metrics, bool ending) const {
    const bool sound = std::isfinite(metrics.val_loss.value_or(metrics.loss));
    if (skips_in_a_row_ == 1) warn("step {} was skipped: its loss or gradient is not finite", metrics.step);
    if (skips_in_a_row_ < kMostSkipsInARow && (sound || !(ending || metrics.val_loss))) return sound;
    fail(
        "training has diverged: nothing is finite from step {} on, and step {} was not saved; start again with another "
        "--out and a lower --lr than {:g}, a longer --warmup or --clip 1{}",
        metrics.step - std::max(skips_in_a_row_ - 1, 0), metrics.step, recipe_.schedule.peak,
        recipe_.step.precision == Precision::fp16 || recipe_.step.precision == Precision::fp8
            ? ", or in a wider --precision"
            : "");
  }

  void sample() {
    const Tokenizer& tokenizer = recipe_.start.tokenizer;
    const Sampling sampling{.max_tokens = sample_tokens(tokenizer), .seed = recipe_.step.seed};
    try {
      for (const std::vector<Token>& ids : recipe_.prompts) {
        const std::string prompt = tokenizer.decode(ids);
        const std::string text = tokenizer.decode(generate(step_.decoder(), tokenizer, ids, sampling));
        record_->journal.add_sample(progress_.step, prompt, text);
        Monitor::show_sample(progress_.step, prompt + text);
      }
    } catch (const Error& error) {  // a sample is never worth the save that follows it
      warn("there is no sample at step {}: {}", progress_.step, error.what());
    }
  }

  void save(bool best, bool checkpoint, bool last) {
    record_ ? record_->saver.save({progress_, best, checkpoint, last}) : snapshot_.take(checkpoint);
    if (!checkpoint) return;
    since_save_.lap();
    overdue_ = false;
  }

  const Recipe& recipe_;
  const TrainOptions& settings_;
  const TrainLoader& loader_;
  std::optional<EvalLoader> validation_;
  TrainStep& step_;
  Progress progress_;
  dist::Ranks& ranks_;
  Snapshot snapshot_;
  std::unique_ptr<Record> record_;
  Monitor monitor_;
  Stopwatch watch_;
  Stopwatch since_save_;
  int skips_in_a_row_ = 0;
  bool overdue_ = false;  // a save
  bool unsaved_ = false;  // the last step is whole, sound and in the journal, but in no checkpoint
};

TrainResult train_on(dist::Ranks& ranks, const fs::path& out, const TrainOptions& options, const TrainHooks& hooks) {
  const std::unique_ptr<RunFolder> folder = ranks.leads() ? std::make_unique<RunFolder>(options) : nullptr;
  Launch launch = prepare_launch(options, ranks);
  const Recipe& recipe = launch.recipe;
  if (!launch.program || !recipe.loader) {
    const bool finished = launch.progress.step >= recipe.schedule.steps;
    notice("the run in {} has already {} step {}; {}", out.string(), finished ? "finished, at" : "done",
           launch.progress.step, finished ? "a larger --steps extends it" : "leave out --stop-after to go on");
    return result_of(recipe, launch.progress, Ending::stopped);
  }

  const std::string config = stored_config_text(recipe.settings);
  std::optional<EvalLoader> validation = validation_of(recipe);
  notice("{}", describe_launch(launch));
  if (launch.checkpoint.empty()) show_first_example(launch.recipe.train);
  const Pace pace = pace_of(*launch.program, launch.device);
  TrainStep step(*launch.device.backend, std::move(*launch.program), run_options_of(recipe.settings));
  step.load(std::exchange(launch.recipe.start.weights, {}));
  if (!launch.checkpoint.empty()) load_carried(launch.checkpoint, launch.progress.counters, step);
  launch.progress.counters = step.counters();

  std::optional<os::StopSignals> signals;
  if (hooks.catch_signals) signals.emplace();
  ranks.barrier();  // every rank has read the folder, and can run
  if (folder) folder->open(launch.progress.step, config);
  Trainer trainer(recipe, *recipe.loader, std::move(validation), step, folder.get(), launch.progress, pace, ranks);
  TrainResult result = trainer.run(hooks);
  ranks.barrier();  // a second signal must not end a rank while rank 0 saves
  return result;
}

}  // namespace

TrainResult train(const TrainOptions& options, const TrainHooks& hooks) {
  check_settings(options);
  if (!options.out) refuse("--out is missing; give a folder for the run, such as --out runs/first");
  const fs::path out = *options.out;
  TrainResult result;
  run_on_ranks(options, [&](dist::Ranks& ranks) { result = train_on(ranks, out, options, hooks); });
  return result;
}

}  // namespace lmsmith
