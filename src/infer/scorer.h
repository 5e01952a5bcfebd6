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

// One pass's tokens, on the device.
struct TokenBatch {
  int64_t sequences = 0;
  int64_t length = 0;
  Tensor ids;     // the inputs and then the targets, so that one copy brings both
  Tensor losses;  // [rows, 1] f32

  static TokenBatch allocate(Program& program, int64_t sequences, int64_t length);
  int64_t rows() const { return sequences * length; }
  Tensor inputs() const { return ids.slice_rows(0, rows()); }
  Tensor targets() const { return ids.slice_rows(rows(), rows()); }
};

struct ScoringRoutine {
  TokenBatch batch;
  int routine = -1;
};

ScoringRoutine record_scoring(Program& program, const Parameters& parameters, const ModelConfig& model,
                              const TokenBatch& batch, int64_t head_chunk);

class Scorer {
 public:
  Scorer(Executable& executable, const ScoringRoutine& routine);

  int64_t sequences() const { return routine_.batch.sequences; }
  int64_t length() const { return routine_.batch.length; }

  // Fill these, `sequences() * length()` tokens each, and then call `run`.
  std::span<Token> inputs() { return std::span(ids_).first(losses_.size()); }
  std::span<Token> targets() { return std::span(ids_).last(losses_.size()); }
  // Each position's loss in nats; 0 where the target is kNotCounted.
  std::span<const float> run();

 private:
  Executable& executable_;
  ScoringRoutine routine_;
  std::vector<Token> ids_;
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
