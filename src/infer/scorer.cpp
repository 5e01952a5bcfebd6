#include "infer/scorer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/fail.h"
#include "ops/elementwise.h"

namespace lmsmith {
namespace {

// Writes the context and the ending as one sequence, in which only the ending counts. Returns how many targets do.
int64_t lay_out(std::vector<Token> text, std::span<const Token> ending, std::span<Token> inputs,
                std::span<Token> targets) {
  text.insert(text.end(), ending.begin(), ending.end());
  const size_t used = std::min(text.size() - 1, inputs.size());
  const size_t counted = std::min(ending.size(), used);
  std::ranges::copy(std::span(text).last(used + 1).first(used), inputs.begin());
  std::ranges::copy(ending.last(counted), targets.subspan(used - counted).begin());
  return static_cast<int64_t>(counted);
}

double sum_of(std::span<const float> losses) { return std::accumulate(losses.begin(), losses.end(), 0.0); }

bool carries_on(const OnProgress& on_progress, int64_t done, int64_t total) {
  return !on_progress || on_progress(static_cast<double>(done) / static_cast<double>(total));
}

}  // namespace

int64_t usual_head_chunk(const ModelConfig& model, bool gpu) {
  const int64_t least_rows = gpu ? 8192 : 512;
  const int64_t least_logits = gpu ? int64_t{1} << 26 : int64_t{1} << 21;
  return std::max(least_rows, static_cast<int64_t>(std::bit_floor<uint64_t>(least_logits / model.vocab)));
}

static_assert(kNotCounted == kNoTarget);

ScoringRoutine record_scoring(Program& program, const Parameters& parameters, const ModelConfig& model,
                              const BatchTensors& batch, int64_t head_chunk) {
  Recorder r(program, parameters, {.batch = batch});
  const Tensor losses = program.allocate(batch.rows(), 1, DType::f32, Purpose::state);
  r.emit(Convert{.in = head_loss(r, forward(r, model), head_chunk), .out = {losses}});
  return {batch, losses, program.add_routine("score", r.finish())};
}

Scorer::Scorer(Executable& executable, const ScoringRoutine& routine)
    : executable_(executable),
      routine_(routine),
      batch_(routine.batch),
      rows_(batch_.add(routine.batch.sequences)),
      losses_(routine.batch.rows()) {}

std::span<const float> Scorer::run() {
  executable_.upload(routine_.batch.buffer, batch_.finish());
  executable_.run(routine_.routine);
  executable_.download(routine_.losses, losses_.data());
  return losses_;
}

Score& Score::operator+=(const Score& other) {
  nats += other.nats;
  counted.tokens += other.counted.tokens;
  counted.bytes += other.counted.bytes;
  return *this;
}

std::optional<double> Score::bits_per_byte() const {
  if (counted.bytes == 0) return {};
  return nats / std::numbers::ln2 / static_cast<double>(counted.bytes);
}

Score score_text(Scorer& scorer, const EvalLoader& loader, const OnProgress& on_progress, int rank, int ranks) {
  Score score;
  for (int64_t first = rank * scorer.sequences(); first < loader.sequences(); first += ranks * scorer.sequences()) {
    if (!carries_on(on_progress, first, loader.sequences())) break;
    const Counted counted = loader.fill(first, scorer.inputs(), scorer.targets());
    score += {sum_of(scorer.run()), counted};
  }
  return score;
}

ChoiceScore score_choices(Scorer& scorer, std::span<const ChoiceItem> items, const OnProgress& on_progress) {
  std::vector<std::pair<const ChoiceItem*, std::span<const Token>>> rows;
  for (const ChoiceItem& item : items) {
    for (const std::vector<Token>& ending : item.endings) rows.emplace_back(&item, ending);
  }

  const int64_t length = scorer.length();
  std::vector<double> means;  // of each row so far
  while (means.size() < rows.size() && carries_on(on_progress, std::ssize(means), std::ssize(rows))) {
    std::ranges::fill(scorer.inputs(), 0);
    std::ranges::fill(scorer.targets(), kNotCounted);
    std::vector<int64_t> counted(std::min(scorer.sequences(), std::ssize(rows) - std::ssize(means)));
    for (int64_t i = 0; i < std::ssize(counted); ++i) {
      const auto& [item, ending] = rows[means.size() + i];
      counted[i] = lay_out(item->context, ending, scorer.inputs().subspan(i * length, length),
                           scorer.targets().subspan(i * length, length));
    }
    const std::span<const float> losses = scorer.run();
    for (int64_t i = 0; i < std::ssize(counted); ++i) {
      means.push_back(sum_of(losses.subspan(i * length, length)) / static_cast<double>(counted[i]));
      if (!std::isfinite(means.back()))
        fail("an ending's loss is not finite; try --precision fp32, or an earlier model");
    }
  }

  ChoiceScore score;
  std::span<const double> rest = means;
  for (const ChoiceItem& item : items) {
    if (rest.size() < item.endings.size()) break;
    ++score.items;
    if (std::ranges::min_element(rest.first(item.endings.size())) - rest.begin() == item.label) ++score.correct;
    rest = rest.subspan(item.endings.size());
  }
  return score;
}

}  // namespace lmsmith
