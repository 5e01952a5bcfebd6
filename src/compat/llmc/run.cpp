#include "compat/llmc/run.h"

#include "compat/llmc/plan.h"
#include "compat/llmc/sampler.h"
#include "core/fail.h"
#include "core/units.h"
#include "io/log.h"
#include "train/checkpoint/saver.h"
#include "train/loop/ranks.h"
#include "train/loop/trainer.h"
#include "train/plan/fit.h"

namespace lmsmith::llmc {
namespace {

constexpr int64_t kMostBadStepsInARow = 20;  // fp16 may need 16 to find its loss scale
constexpr double kRateMemory = 0.95;

dist::JobOptions job_of(const Options& options) {
  constexpr int kPort = 12345;  // llm.c's
  dist::JobOptions job{
      .place = dist::find_place(), .folder = options.out.empty() ? "." : options.out, .timeout = options.timeout};
  if (options.timeout < 1) refuse("--timeout is {}; use 1 or more", options.timeout);
  if (options.start_method == "mpi") {
    if (options.processes > job.place.count)
      refuse("-pn {} needs -pi tcp or -pi fs; with -pi mpi, start it by mpirun", options.processes);
    return job;
  }
  if (options.rank >= options.processes)
    refuse("-pr {} is not below -pn {}; ranks count from 0", options.rank, options.processes);
  job.place = {.rank = static_cast<int>(options.rank),
               .count = static_cast<int>(options.processes),
               .local_rank = static_cast<int>(options.rank % options.gpus_per_node),
               .several_machines = job.place.several_machines || options.processes > options.gpus_per_node,
               .job = job.place.job};
  if (options.start_method == "fs") {
    if (options.shared_folder.empty() && options.processes > 1) refuse("-pi fs needs -pf, a folder that all ranks see");
    job.folder = options.shared_folder;
    return job;
  }
  const os::Address usual{options.server.empty() ? os::kLoopback : options.server, kPort};
  job.rendezvous = os::Address::parse(options.server).value_or(usual).text();
  return job;
}

StepProgram program_of(const Options& options, const Plan& plan, dist::Ranks& processes) {
  if (options.zero > 2) notice("-z {} is not offered, so nothing is sharded; -z 2 shards the most", options.zero);
  const ModelConfig& model = plan.start.model.config;
  const StepConfig config{
      .model = model,
      .optimizer = {.weight_decay = options.weight_decay},
      .precision = plan.device.precision,
      .seq = options.length,
      .batch = plan.step_tokens / options.length,
      .sample_capacity = options.sample_every > 0 ? std::min(options.sample_length, model.context) : 0,
      .sharing = Sharing::of(processes.rank(), processes.count(), options.zero > 2 ? 0 : options.zero)};
  if (config.batch_a_rank() < options.rows) {
    refuse("-d {} is less than a micro-batch for each of {} processes; start fewer", plan.step_tokens,
           processes.count());
  }
  const FitRequest request{.micro_batch = options.rows,
                           .head_chunk = plan.start.extra ? plan.start.extra->head_chunk : 0};
  try {
    const Backend& backend = *plan.device.backend;
    const Budget budget = Budget::of(backend, 0, processes.local_count());
    StepProgram step = agree_on_plan(processes, fit_step(config, request, budget, backend.target()), backend.target());
    for (const std::string& why : step.slow_paths) notice("slow: {}", why);
    return step;
  } catch (const InputError& error) {
    refuse("{} (under llmc the micro-batch is -b)", error.what());
  }
}

std::vector<Loader> loaders_of(const Options& options, const Plan& plan) {
  std::vector<Loader> loaders;
  const LlmcState& saved = plan.start.state;
  for (int64_t rank = 0; rank < plan.ranks; ++rank) {
    loaders.emplace_back(plan.train, rank, options.overfit == 0);
    if (!saved.loaders.empty())
      loaders.back().restore(saved.loaders[rank], llmc_state_path(options.out, saved.step, rank));
  }
  return loaders;
}

// The times of this process's steps. The first is left out of both averages, since it warms the device up.
class Speed {
 public:
  // Returns a moving average of the steps a second.
  double add(double seconds) {
    last_ = seconds;
    if (++later_steps_ == 0) return 1 / seconds;
    total_ += seconds;
    average_ = kRateMemory * average_ + (1 - kRateMemory) / seconds;
    return average_ / (1 - std::pow(kRateMemory, later_steps_));
  }
  double mean_seconds() const { return later_steps_ > 0 ? total_ / static_cast<double>(later_steps_) : last_; }

 private:
  int64_t later_steps_ = -1;
  double last_ = 0, total_ = 0, average_ = 0;
};

class LlmcTrainer : public Trainer {
 public:
  LlmcTrainer(const Options& options, const Plan& plan, TrainStep& device, dist::Ranks& processes, const Print& print)
      : Trainer(device, processes,
                {plan.schedule, {options.val_every, options.sample_every, options.save_every}, INFINITY, true},
                {.step = plan.start.state.step}),
        options_(options),
        print_(print),
        plan_(plan),
        loaders_(loaders_of(options, plan)),
        extra_(plan.start.extra.value_or(Extra{.counters = device.counters()})) {
    load();
    processes.barrier();  // all have read the folder
    if (!options.out.empty() && processes.leads()) folder_.emplace(options, progress_.step);
  }

  Ending run() {
    print_settings();
    const os::StopSignals signals;
    // llm.c validates and samples before a step, so a resumed run repeats what its checkpoint's step had.
    const int64_t first = progress_.step;
    const auto due = [&](int64_t every) { return every > 0 && (finished() || (first > 0 && first % every == 0)); };
    if (first == 0 || due(options_.val_every)) score(due(options_.val_every));
    if (due(options_.sample_every) && ranks_.leads()) sample();
    if (first == 0 && finished()) save({});
    std::optional<Ending> ending = finished() ? std::optional(Ending::finished) : std::nullopt;
    while (!ending) ending = step();
    if (finished()) say("total average iteration time: {:f} ms", 1000 * speed_.mean_seconds());
    ranks_.barrier();
    return *ending;
  }

 private:
  bool finished() const { return progress_.step == plan_.schedule.steps; }
  bool stopping() const { return !finished() && os::StopSignals::request() != os::StopRequest::none; }
  Backend& backend() const { return *plan_.device.backend; }
  const ModelConfig& config() const { return plan_.start.model.config; }
  DType file_type() const { return storage_type(plan_.device.precision) == DType::bf16 ? DType::bf16 : DType::f32; }

  template <class... Args>
  void say(fmt::format_string<Args...> line, Args&&... args) {
    if (ranks_.leads()) print_(fmt::format(line, std::forward<Args>(args)...) + "\n");
  }

  const Tensor& moment(const Parameter& parameter, std::string_view which) const {
    const std::vector<CarriedTensor>& carried = device_.layout().carried;
    const auto found = std::ranges::find(carried, fmt::format("{}.{}", parameter.name, which), &CarriedTensor::name);
    if (found == carried.end()) fail("the optimizer keeps no {} of {}", which, parameter.name);
    return found->tensor;
  }

  void load() {
    const LlmcState& state = plan_.start.state;
    // llm.c's master copy starts from the weights as they are rounded.
    const WeightSource rounded = [&](const Parameter& parameter, float* values) {
      plan_.start.model.weights(parameter, values);
      if (file_type() != DType::bf16) return;
      for (float& value : std::span(values, parameter.size())) value = from_bf16(to_bf16(value));
    };
    device_.load(state.master ? state.master : rounded);
    if (!state.first_moment) return;
    for (const Parameter& parameter : device_.parameters().list()) {
      std::vector<float> values(parameter.size());
      state.first_moment(parameter, values.data());
      device_.executable().write(moment(parameter, "first_moment"), values.data());
      state.second_moment(parameter, values.data());
      device_.executable().write(moment(parameter, "second_moment"), values.data());
    }
    count_updates(progress_.step, plan_.device.precision == Precision::fp16 ? extra_.counters : device_.counters());
  }

  // llm.c's bias correction counts steps, skipped ones included.
  void count_updates(int64_t updates, StepCounters counters) {
    counters.updates = updates;
    device_.set_counters(counters);
  }

  void save(const SaveRequest& /*request*/) override {
    if (options_.out.empty() || (finished() && options_.save_every == 0)) return;
    write_through_rank_0(device_, ranks_, [&](const ReadTensor& read) { write(read); });
  }

  void write(const ReadTensor& read) {
    if (!folder_) return;
    OutputFolder& folder = *folder_;
    say("Writing checkpoint at step {}", progress_.step);
    const auto moments = [&](std::string_view which) {
      return [&, which](const Parameter& p, float* values) { read(moment(p, which), values); };
    };
    const WeightSource weights = weights_from(device_.parameters(), read);
    LlmcState state{progress_.step, moments("first_moment"), moments("second_moment")};
    if (options_.master_weights == 1 || file_type() != DType::f32) state.master = weights;
    for (const Loader& loader : loaders_) state.loaders.push_back(loader.state());
    extra_.data_tokens = plan_.train.tokens();
    extra_.head_chunk = device_.layout().strategy.head_chunk;
    extra_.counters = device_.counters();
    folder.save({Model{config(), plan_.tokenizer, weights}, file_type(), state, extra_});
  }

  void print_settings() {
    const auto row = [&](std::string_view name, const auto& value) { say("| {:<24} | {:<52} |", name, value); };
    const ModelConfig& c = config();
    row("device", plan_.device.description());
    row("weights", plan_.start.model.origin.empty() ? options_.model : plan_.start.model.origin.string());
    row("shape", fmt::format("{} layers, {} wide, {} heads, {} ids", c.layers, c.width, c.heads, c.vocab));
    row("num_parameters", padded_parameters_);
    row("training tokens", plan_.train.tokens());
    row("micro batch size B", options_.rows);
    row("sequence length T", options_.length);
    row("total batch size", plan_.step_tokens);
    row("data ranks", plan_.ranks);
    row("train_num_batches", plan_.schedule.steps);
    row("val_num_batches", plan_.validation_batches);
    row("learning rate",
        fmt::format("{:e}, {}, {} warm-up steps", options_.rate, options_.schedule, plan_.schedule.warmup));
    row("weight decay", options_.weight_decay);
    row("output folder", options_.out.empty() ? "none" : options_.out);
  }

  void validate(StepMetrics& /*metrics*/) override {
    if (ranks_.sum_of(stopping() ? 1 : 0) == 0) score(true);
  }

  void score(bool with_hellaswag) {
    Scorer& scorer = device_.scorer();
    double nats = 0;
    for (int64_t rank = ranks_.rank(); rank < plan_.ranks; rank += ranks_.count()) {
      Loader loader(plan_.validation, rank, false);
      for (int64_t batch = 0; batch < plan_.validation_batches; ++batch) {
        const Batch::Rows rows = scorer.start().add(options_.rows);
        loader.next(rows.tokens, rows.targets);
        for (const float loss : scorer.run()) nats += loss;
      }
    }
    const double loss =
        ranks_.sum_of(nats) / static_cast<double>(plan_.ranks * plan_.validation_batches * plan_.validation.stripe());
    say("val loss {:f}", loss);
    if (folder_) folder_->log(progress_.step, fmt::format("tel:{:.4f}", loss));
    if (!std::isfinite(loss))
      fail("the validation loss is not finite after step {}; lower -l or raise -u", progress_.step);

    if (!with_hellaswag || plan_.hellaswag.empty()) return;
    const auto start_of = [&](int rank) {
      return plan_.hellaswag.begin() + std::ssize(plan_.hellaswag) * rank / ranks_.count();
    };
    const ChoiceScore own = score_choices(device_.scorer(), {start_of(ranks_.rank()), start_of(ranks_.rank() + 1)});
    const ChoiceScore score{ranks_.sum_of(own.items), ranks_.sum_of(own.correct)};
    say("HellaSwag: {}/{} = {:f}", score.correct, score.items, score.accuracy());
    if (folder_) folder_->log(progress_.step, fmt::format("eval:{:.4f}", score.accuracy()));
  }

  void sample() override {
    if (stopping()) return;
    say("generating:\n---\n{}\n---", sample_text(device_.decoder(), plan_.tokenizer, options_.sample_length));
  }

  bool is_outlier(const StepOutcome& outcome) {
    loss_z_ = extra_.losses.add(outcome.loss);
    norm_z_ = extra_.norms.add(outcome.grad_norm);
    const bool by_loss = options_.skip_loss_z != 0 && loss_z_ > options_.skip_loss_z;
    const bool by_norm = options_.skip_norm_z != 0 && norm_z_ > options_.skip_norm_z;
    if (by_loss || by_norm)
      say("skipping update due to {} z-score of {:f}", by_loss ? "loss" : "grad", by_loss ? loss_z_ : norm_z_);
    return by_loss || by_norm;
  }

  // The loaders give the step's micro-batches in turn, and every process moves all of them on.
  void skip_to(int64_t sequence) {
    while (turn_ < sequence / options_.rows) loaders_[turn_++ % plan_.ranks].skip();
  }

  StepRequest next_batch() override {
    if (options_.overfit == 1) std::ranges::for_each(loaders_, &Loader::start_epoch);
    loss_z_ = norm_z_ = NAN;
    turn_ = 0;
    const auto fill = [this](int64_t first, int64_t count, Batch& batch) {
      skip_to(first);
      const Batch::Rows rows = batch.add(count);
      loaders_[turn_++ % plan_.ranks].next(rows.tokens, rows.targets);
    };
    return {.counted_tokens = plan_.step_tokens, .fill = fill, .veto = [this](const StepOutcome& seen) {
              return is_outlier(seen);
            }};
  }

  void after_update(const StepMetrics& metrics) override {
    skip_to(device_.layout().config.batch);
    if (device_.counters().updates != metrics.step) count_updates(metrics.step, device_.counters());
    if (metrics.skipped) say("skipping update due to a loss or gradient that is not finite");
    report(metrics);
    bad_steps_ = metrics.skipped ? bad_steps_ + 1 : 0;
    if (bad_steps_ == kMostBadStepsInARow || (!std::isfinite(metrics.loss) && finished())) {
      fail("the loss or gradient has not been finite since step {}; lower -l or raise -u",
           metrics.step + 1 - bad_steps_);
    }
  }

  void report(const StepMetrics& m) {
    const double seconds = m.ms / 1000;
    // llm.c's count of the work, so that the figures compare.
    const auto tokens = static_cast<double>(plan_.step_tokens);
    const double flops =
        6 * tokens * static_cast<double>(padded_parameters_ + config().layers * config().width * options_.length);
    const double peak = ranks_.count() * backend().peak_flops(plan_.device.precision);
    say("step {:4}/{} | loss {:7.6f} ({:+.2f}z)| norm {:6.4f} ({:+.2f}z)| lr {:.2e} | {:.2f} ms | {:.1f}% bf16 MFU | "
        "{:.0f} tok/s",
        m.step, plan_.schedule.steps, m.loss, loss_z_, m.grad_norm, norm_z_, m.lr, m.ms,
        peak > 0 ? 100 * flops / (seconds * peak) : 0, tokens * speed_.add(seconds));
    if (folder_) folder_->log(m.step - 1, fmt::format("trl:{:.4f} lr:{:.6f} norm:{:.2f}", m.loss, m.lr, m.grad_norm));
    if (options_.status_every > 0 && m.step % options_.status_every == 0) {
      const MemoryUse memory = backend().memory();
      say("{:18}{} | memory {} used, {} free", "", backend().info().name, format_bytes(memory.process),
          format_bytes(memory.free));
    }
  }

  const Options& options_;
  const Print& print_;
  const Plan& plan_;
  std::vector<Loader> loaders_;  // one a rank
  Extra extra_;
  std::optional<OutputFolder> folder_;
  int64_t padded_parameters_ = LlmcLayout(config()).size;
  int64_t turn_ = 0;  // the step's next micro-batch
  int64_t bad_steps_ = 0;
  double loss_z_ = NAN, norm_z_ = NAN;
  Speed speed_;
};

}  // namespace

Ending run(const Options& options, const Print& print) {
  Ending ending = Ending::finished;
  dist::Ranks::run(job_of(options), [&](dist::Ranks& processes) {
    const Plan plan(options, processes);
    TrainStep device(*plan.device.backend, program_of(options, plan, processes));
    ending = LlmcTrainer(options, plan, device, processes, print).run();
  });
  return ending;
}

}  // namespace lmsmith::llmc
