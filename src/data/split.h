// How much of the data goes to validation and test. Counts are of tokens, or of fine-tuning examples.
#pragma once

#include <cstdint>
#include <string_view>

namespace lmsmith {

constexpr int64_t kMaxHeldOutTokens = 10'000'000;

void check_val_fraction(double fraction);
// Rounded down and capped; 0 where a single token would be all, since nothing can be predicted from that.
int64_t held_out_tokens(int64_t tokens, double fraction);
int64_t share_of(int64_t count, double fraction);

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
