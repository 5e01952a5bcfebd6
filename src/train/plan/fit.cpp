#include "train/plan/fit.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/fail.h"
#include "core/units.h"
#include "train/plan/micro_batches.h"
#include "train/plan/step_cost.h"

namespace lmsmith {
namespace {

constexpr int64_t kSmallestHeadChunk = 128;
// Each chunk is a few ops of the program, and planning takes time with their square.
constexpr int64_t kMostHeadChunks = 1024;
// A guess at the graphs of the sizes of pass that a sketch leaves out, which usually saves searching again.
constexpr int64_t kGraphBytesALayer = 3 * kMiB;
constexpr int64_t kMostTokensAPass = int64_t{1} << 21;
// Streaming needs much of the host's memory and a fast bus, so it has to promise this much more speed to be chosen.
constexpr double kStreamingHandicap = 1.05;

enum class HeadSize : uint8_t { large, usual, quarter_of_pass, smallest };

// Each chunk adds to the head's whole gradient, so a GPU with memory to spare gains from having few.
int64_t large_head_chunk(const ModelConfig& model) {
  constexpr int64_t kMostRows = 32768;
  const int64_t rows = std::min(kMostRows, INT32_MAX / round_up(model.vocab, 128));
  return static_cast<int64_t>(std::bit_floor<uint64_t>(rows));
}

struct PassSize {
  int64_t micro_batch;
  int64_t micro_tokens = 0;
};

// From the smallest up: the sizes that share a step out most evenly over some number of passes.
std::vector<PassSize> even_sizes(const StepConfig& config, const FitRequest& request, bool gpu) {
  const int64_t batch = config.batch_a_rank();
  if (request.micro_batch > 0) return {{std::min(request.micro_batch, batch)}};
  if (request.micro_tokens > 0) return {{std::clamp<int64_t>(request.micro_tokens / config.seq, 1, batch)}};
  const int64_t most = std::clamp<int64_t>(most_rows_a_pass(gpu) / config.seq, 1, batch);
  std::vector<PassSize> sizes;
  for (int64_t size = 1; size <= most; ++size) {
    const int64_t passes = ceil_div(batch, size);
    const bool nearly_even = 25 * (passes * size - batch) <= batch;
    if (size == ceil_div(batch, passes) && nearly_even) sizes.push_back({size});
  }
  return sizes;
}

// From the smallest up, to that which takes a whole step of the sample, or is too large to gain from more.
std::vector<PassSize> packed_sizes(const StepConfig& config, const FitRequest& request, bool gpu) {
  const int64_t batch = config.batch_a_rank();
  const int64_t examples = request.micro_batch > 0 ? std::min(request.micro_batch, batch) : batch;
  const auto length = static_cast<int64_t>(std::ceil(config.mean_length()));
  const auto size_of = [&](int64_t rows) -> PassSize {
    // Kernels look at every sequence that a pass has room for.
    return {request.micro_batch > 0 ? examples : std::min(examples, ceil_div(3 * rows, length)), rows};
  };
  int64_t rows = config.workload.largest.rows;
  if (request.micro_tokens > 0) return {size_of(round_rows(std::min(request.micro_tokens, examples * rows)))};
  for (const MicroBatch& pass : sample_micro_batches(config, {.micro_batch = examples, .micro_tokens = INT64_MAX / 2}))
    rows = std::max(rows, std::min(pass.extent.rows, most_rows_a_pass(gpu)));
  std::vector sizes{size_of(round_rows(rows))};
  while (round_rows(rows = rows * 3 / 4) >= std::max<int64_t>(std::min<int64_t>(length, 1024), 128))
    sizes.insert(sizes.begin(), size_of(round_rows(rows)));
  return sizes;
}

class Search {
 public:
  Search(const StepConfig& config, const FitRequest& request, const Budget& budget, const Target& target)
      : config_(config),
        request_(request),
        budget_(budget),
        target_(target),
        sizes_((config.packs() ? packed_sizes : even_sizes)(config, request, budget.gpu)) {
    if (request.recompute) recomputes_ = {*request.recompute};
    if (request.offload || !budget.gpu) offloads_ = {request.offload.value_or(Offload::none)};
  }

  std::optional<StepProgram> fastest() {
    const auto fits_whole = [&](HeadSize head) {
      return consider(sizes_.back(), head, recomputes_.front(), offloads_.front());
    };
    // Only a plan that is left to us takes a chunk that less memory would soon change.
    const bool free = budget_.gpu && request_.micro_batch == 0;
    if ((free && fits_whole(HeadSize::large)) || fits_whole(HeadSize::usual)) return std::move(best_);
    std::erase_if(offloads_, [&](Offload offload) { return !fits(leanest(offload), budget_); });
    // Adapters are for modest hosts too, so frozen weights stay on the device if they can.
    if (config_.lora && offloads_.size() > 1) std::erase(offloads_, Offload::weights);
    for (const HeadSize head : {HeadSize::usual, HeadSize::quarter_of_pass, HeadSize::smallest}) {
      // The head's chunk changes bits, so a micro-batch that the user has fixed keeps it for as long as it can.
      if (best_ && (request_.micro_batch > 0 || head == HeadSize::smallest)) break;
      // A saving is worth its cost only for a micro-batch that does not fit without it, or to repeat fewer products.
      std::map<Recompute, size_t> with_less_offload;
      for (const Offload offload : offloads_) {
        size_t fitting = 0;
        for (const Recompute recompute : recomputes_) {
          size_t& known = with_less_offload[recompute];
          const bool keeps_more = offload == Offload::optimizer && known > 0 && keeps_products(recompute);
          if (keeps_more) consider(sizes_.front(), head, recompute, offload);
          known = fitting = widen(std::max(fitting, known), head, recompute, offload);
        }
      }
    }
    if (free && best_) {  // the next size of pass may be too large, and yet leave room for that
      const Strategy chosen = best_->layout.strategy;
      if (chosen.recompute == Recompute::none && chosen.offload == Offload::none)
        consider({chosen.micro_batch, chosen.micro_tokens}, HeadSize::large, chosen.recompute, chosen.offload);
    }
    return std::move(best_);
  }

  // The host may be too small for the leanest plan, and yet not be needed at all.
  bool possible() const {
    return std::ranges::any_of(offloads_, [&](Offload offload) { return fits(leanest(offload), budget_); });
  }

  // Of a run that is not possible: the first plan that only the host is too small for, or else the last that it holds.
  StepProgram nearest() const {
    StepProgram held = leanest(offloads_.front());
    for (const Offload offload : offloads_) {
      StepProgram step = leanest(offload);
      if (peak_bytes(step, budget_) <= budget_.device) return step;
      if (host_bytes_to_offload(step) <= budget_.host) held = std::move(step);
    }
    return held;
  }

 private:
  StepProgram leanest(Offload offload) const {
    return build(sizes_.front(), HeadSize::smallest, recomputes_.back(), offload);
  }

  StepProgram build(const PassSize& size, HeadSize head, Recompute recompute, Offload offload) const {
    const int64_t rows =
        config_.packs() ? size.micro_tokens : round_up(size.micro_batch * config_.seq, target_.row_multiple());
    int64_t chunk = usual_head_chunk(config_.model, budget_.gpu);
    if (head == HeadSize::large) chunk = std::max(chunk, large_head_chunk(config_.model));
    if (head == HeadSize::quarter_of_pass) chunk = std::min(chunk, round_up(ceil_div(rows, 4), kSmallestHeadChunk));
    if (head == HeadSize::smallest) chunk = kSmallestHeadChunk;
    if (request_.head_chunk > 0) chunk = request_.head_chunk;
    chunk = std::max(chunk, ceil_div(std::max(rows, config_.workload.largest.rows), kMostHeadChunks));
    const Strategy strategy{size.micro_batch, std::min(chunk, rows), recompute, offload, size.micro_tokens};
    return build_step_program(config_, strategy, target_, true);
  }

  // With no weight gradients, a repeated product is a large part of a step, so spare memory keeps some blocks' results.
  bool keeps_products(Recompute recompute) const {
    return config_.lora && budget_.gpu && recompute == Recompute::selective;
  }

  void keep_more(StepProgram& step) const {
    Strategy strategy = step.layout.strategy;
    strategy.kept_bytes = (budget_.device - peak_bytes(step, budget_)) / 16 * 15;  // buffers do not pack perfectly
    StepProgram fuller = build_step_program(config_, strategy, target_, true);
    if (fits(fuller, budget_)) step = std::move(fuller);
  }

  bool consider(const PassSize& size, HeadSize head, Recompute recompute, Offload offload) {
    StepProgram step = build(size, head, recompute, offload);
    if (!fits(step, budget_)) return false;
    // Unless the user has asked for recomputation that is not needed.
    if (keeps_products(recompute) &&
        !(request_.recompute && fits(build(size, head, Recompute::none, offload), budget_)))
      keep_more(step);
    const double seconds = expected_seconds(step, Rates::typical(budget_.gpu, config_.precision)) *
                           (offload >= Offload::gradients ? kStreamingHandicap : 1);
    if (!best_ || seconds < best_seconds_) {
      best_ = std::move(step);
      best_seconds_ = seconds;
    }
    return true;
  }

  // How many of the sizes fit, given that the first `fitting` do. It gallops, since few fit when memory is short.
  size_t widen(size_t fitting, HeadSize head, Recompute recompute, Offload offload) {
    size_t end = sizes_.size();
    for (size_t stride = 1; fitting < end; stride *= 2) {
      const size_t probe = fitting + std::min(stride - 1, (end - fitting) / 2);
      if (consider(sizes_[probe], head, recompute, offload)) {
        fitting = probe + 1;
      } else {
        end = probe;
      }
    }
    return fitting;
  }

  const StepConfig& config_;
  const FitRequest& request_;
  const Budget& budget_;
  const Target& target_;
  std::vector<PassSize> sizes_;
  std::vector<Recompute> recomputes_{Recompute::none, Recompute::selective, Recompute::full};
  std::vector<Offload> offloads_{Offload::none, Offload::optimizer, Offload::master, Offload::gradients,
                                 Offload::weights};
  std::optional<StepProgram> best_;
  double best_seconds_ = 0;
};

// The flag that decides how large the passes are.
std::string size_flag_of(const StepLayout& layout) {
  return layout.config.packs() ? fmt::format("--micro-tokens {}", layout.strategy.micro_tokens)
                               : fmt::format("--micro-batch {}", layout.strategy.micro_batch);
}

// The same run with its examples cut to that length.
StepConfig cut_to(StepConfig config, int64_t seq) {
  config.seq = seq;
  const auto cut = [&](Extent& example) {
    example.rows = std::min(example.rows, example.sequences * seq);
    example.counted = std::min(example.counted, example.rows);
  };
  std::ranges::for_each(config.workload.sample, cut);
  std::ranges::for_each(config.workload.held_out, cut);
  cut(config.workload.largest);
  return config;
}

// The changes of one flag that are enough.
std::vector<std::string> remedies(const StepConfig& config, const FitRequest& request, const Budget& budget,
                                  const Target& target) {
  const auto fits = [&](const StepConfig& changed, const FitRequest& asked) {
    return Search(changed, asked, budget, target).possible();
  };
  std::vector<std::string> found;
  if (const FitRequest free; fits(config, free)) {
    if (const std::optional<StepProgram> step = Search(config, free, budget, target).fastest()) {
      const bool only_size = !request.recompute && !request.offload && request.head_chunk == 0;
      return {fmt::format("{}{}, which keeps the same batch", size_flag_of(step->layout),
                          only_size ? "" : " with no --recompute, --offload or --head-chunk")};
    }
  }
  StepConfig changed = config;
  changed.precision = Precision::bf16;
  if (storage_type(config.precision) == DType::f32 && fits(changed, request)) found.emplace_back("--precision bf16");
  for (const OptimizerKind leaner : {OptimizerKind::muon, OptimizerKind::sr4}) {
    if (config.optimizer.kind != OptimizerKind::adamw) break;
    changed = config;
    changed.optimizer.kind = leaner;
    if (fits(changed, request)) found.push_back(fmt::format("--opt {}", name_of(leaner)));
  }
  for (changed = config; config.sharing.ranks > 1 && ++changed.sharing.zero <= 3;) {
    if (fits(changed, request)) found.push_back(fmt::format("--zero {}", changed.sharing.zero));
  }
  for (changed = config; changed.seq > 64;) {
    changed = cut_to(changed, changed.seq / 2);
    if (!fits(changed, request)) continue;
    found.push_back(fmt::format("--seq {}", changed.seq));
    break;
  }
  return found;
}

// Adapters change what is learnt, so they are an offer apart, with what each kind needs.
std::string adapter_offers(StepConfig config, const Budget& budget, const Target& target) {
  if (config.lora.nf4 || config.model.ternary) return {};
  const auto needs = [&] {
    const StepProgram step = Search(config, {}, budget, target).nearest();
    const int64_t host = budget.gpu ? host_bytes_to_offload(step) : 0;
    return format_bytes(peak_bytes(step, budget)) +
           (host > 0 ? fmt::format(" with {} on the host", format_bytes(host)) : "");
  };
  std::string offers = "; --quantize nf4 needs ";
  if (!config.lora) {
    config.lora = {.rank = 16, .alpha = 16, .modules = target_modules(config.model)};
    config.optimizer.kind = OptimizerKind::adamw;
    offers = fmt::format("; to fine-tune, --lora 16 needs {}, and --lora 16 --quantize nf4 needs ", needs());
  }
  config.lora.nf4 = true;
  return offers + needs();
}

[[noreturn]] void refuse_to_fit(const StepConfig& config, const FitRequest& request, const Budget& budget,
                                const Target& target) {
  const StepProgram leanest = Search(config, request, budget, target).nearest();
  const int64_t needed = peak_bytes(leanest, budget);
  std::vector<std::string> ways = remedies(config, request, budget, target);
  if (needed > budget.device && budget.from_limit) {
    ways.push_back(fmt::format("--memory-limit {}MiB", ceil_div(needed, kMiB) + (budget.gpu ? 0 : 8)));
  }
  ways.emplace_back("a smaller --model, --layers or --width");
  if (needed <= budget.device) {
    refuse("this run fits the GPU only with {} in the host's memory, but the host has {} free; use {}{}",
           format_bytes(host_bytes_to_offload(leanest)), format_bytes(budget.host), fmt::join(ways, ", or "),
           adapter_offers(config, budget, target));
  }
  refuse("this run needs at least {} {}, but {} {}; use {}{}", format_bytes(needed),
         config.packs() ? fmt::format("with examples of up to {} tokens", config.workload.largest.rows)
                        : fmt::format("at micro-batch {}", leanest.layout.strategy.micro_batch),
         budget.from_limit ? "--memory-limit allows" : (budget.gpu ? "the GPU has" : "this machine has"),
         format_bytes(budget.device), fmt::join(ways, ", or "), adapter_offers(config, budget, target));
}

// What the device has to spare keeps frozen weights off the host and the bus. Those that stay need no room for their
// copies, so the first try takes the largest to be free.
StepProgram with_residents(StepProgram step, const Budget& budget, const Target& target) {
  constexpr int kTries = 3;
  Strategy strategy = step.layout.strategy;
  const int64_t spare = budget.device - peak_bytes(step, budget);
  int64_t largest = 0;
  for (const Parameter& p : step.layout.parameters.list())
    largest = std::max(largest, p.frozen ? p.padded(p.working).bytes() : 0);
  // With room for everything, weights are streamed because the user has asked for that.
  if (strategy.offload < Offload::weights || largest == 0 || spare >= step.memory.host_bytes) return step;
  strategy.resident_bytes = spare + largest;
  for (int i = 0; i < kTries && strategy.resident_bytes > 0; ++i) {
    StepProgram fuller = build_step_program(step.layout.config, strategy, target);
    const int64_t excess = peak_bytes(fuller, budget) - budget.device;
    if (excess <= 0) return fuller;
    strategy.resident_bytes -= 2 * excess;
  }
  return step;
}

// Planning takes time and memory itself, so what is far beyond any device is refused without it.
void check_plannable(const StepConfig& config, const FitRequest& request, const Budget& budget) {
  const int64_t size = config.packs() ? 1 : std::clamp<int64_t>(request.micro_batch, 1, config.batch_a_rank());
  const int64_t length = config.packs() ? config.workload.largest.rows : config.seq;
  if (size * length > kMostTokensAPass) {
    refuse("a micro-batch of {} x {} tokens is past the limit of {}; use {}", size, length, kMostTokensAPass,
           length > kMostTokensAPass ? "a smaller --seq" : "a smaller --micro-batch, which keeps the same batch");
  }
  const int64_t weights = config.model.layers * config.model.width * config.model.width;  // far fewer than there are
  if (weights > std::max(budget.device, int64_t{1} << 40)) {
    refuse("this run needs at least {}, but there is {}; use a smaller --model, --layers or --width",
           format_bytes(weights), format_bytes(budget.device));
  }
}

}  // namespace

StepProgram fit_step(const StepConfig& config, const FitRequest& request, const Budget& budget, const Target& target) {
  check_plannable(config, request, budget);
  Budget left = budget;
  if (config.packs() && budget.gpu) left.reserve += config.model.layers * kGraphBytesALayer;
  for (;;) {
    std::optional<StepProgram> sketch = Search(config, request, left, target).fastest();
    if (!sketch) refuse_to_fit(config, request, left, target);
    const int64_t sketched = peak_bytes(*sketch, budget);
    const bool exact = !config.packs() && config.workload.held_out.empty();
    StepProgram step = exact ? std::move(*sketch) : build_step_program(config, sketch->layout.strategy, target);
    if (peak_bytes(step, budget) <= budget.device) return with_residents(std::move(step), budget, target);
    left.reserve = budget.reserve + peak_bytes(step, budget) - sketched;
  }
}

}  // namespace lmsmith
