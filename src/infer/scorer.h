// The loss of each token of a few sequences, and the measures that are built on it.
#pragma once

#include <span>
#include <vector>

#include "data/loader.h"
#include "data/multiple_choice.h"
#include "models/model.h"
#include "runtime/executable.h"

namespace lmsmith {

// Past this many tokens a larger pass is no faster.
constexpr int64_t most_rows_a_pass(bool gpu) { return gpu ? 65536 : 4096; }
// The rows of logits that exist at once, where memory is not short.
int64_t usual_head_chunk(const ModelConfig& model, bool gpu);

struct ScoringRoutine {
  BatchTensors batch;
  Tensor losses;  // [rows, 1] f32
  int routine = -1;
};

ScoringRoutine record_scoring(Program& program, const Parameters& parameters, const ModelConfig& model,
                              const BatchTensors& batch, int64_t head_chunk);

class Scorer {
 public:
  Scorer(Executable& executable, const ScoringRoutine& routine);
  Scorer(const Scorer&) = delete;
  Scorer& operator=(const Scorer&) = delete;
  ~Scorer() = default;

  int64_t sequences() const { return routine_.batch.sequences; }
  int64_t length() const { return routine_.batch.length; }

  // Fill these, `sequences() * length()` tokens each, and then call `run`.
  std::span<Token> inputs() { return rows_.tokens; }
  std::span<Token> targets() { return rows_.targets; }
  // Each position's loss in nats; 0 where the target is kNotCounted.
  std::span<const float> run();

 private:
  Executable& executable_;
  ScoringRoutine routine_;
  Batch batch_;
  Batch::Rows rows_;
  std::vector<float> losses_;
};

struct Score {
  double nats = 0;
  Counted counted;

  Score& operator+=(const Score& other);
  double loss() const { return nats / static_cast<double>(counted.tokens); }
  std::optional<double> bits_per_byte() const;  // where the bytes are known
};

// Told the share of the work that is done; returning false ends it early.
using OnProgress = std::function<bool(double fraction)>;

// The loader's sequences have the scorer's length. Ranks take its batches in turn, and each gets the score of its own.
Score score_text(Scorer& scorer, const EvalLoader& loader, const OnProgress& on_progress = {}, int rank = 0,
                 int ranks = 1);

struct ChoiceScore {
  int64_t items = 0;
  int64_t correct = 0;

  double accuracy() const { return static_cast<double>(correct) / static_cast<double>(items); }
};

// An item is right if its label's ending has the lowest mean loss. What is longer than the scorer's length loses its
// start.
ChoiceScore score_choices(Scorer& scorer, std::span<const ChoiceItem> items, const OnProgress& on_progress = {});

}  // namespace lmsmith
