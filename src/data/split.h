// Dividing data into parts for training, validation and tests. Counts are of tokens, or of fine-tuning examples.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "data/dataset_state.h"

namespace lmsmith {

constexpr int64_t kMaxHeldOutTokens = 10'000'000;

void check_val_fraction(double fraction);
int64_t share_of(int64_t count, double fraction);

struct Division {
  std::vector<UnitRange> train, validation;  // in the order of the data
};

// Holds out `fraction` of the data, rounded down and capped, in stretches from all over it. Every file keeps a good
// part of itself for training. `file_ends` are in tokens, and stretches keep to whole documents where those are short.
Division hold_out(const Dataset& data, std::span<const int64_t> file_ends, double fraction,
                  std::optional<Token> boundary);

// Percentages such as "90/5/5", or "90/10" without a test part.
class Split {
 public:
  explicit Split(std::string_view text);

  int64_t train_end(int64_t count) const { return share_of(count, train_ / 100); }
  int64_t validation_end(int64_t count) const { return share_of(count, (train_ + validation_) / 100); }

 private:
  double train_ = 0;
  double validation_ = 0;
};

}  // namespace lmsmith
