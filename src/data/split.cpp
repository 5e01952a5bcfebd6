#include "data/split.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <vector>

#include "core/fail.h"

namespace lmsmith {

void check_val_fraction(double fraction) {
  if (fraction >= 0 && fraction < 1) return;
  refuse("--val-fraction is {}; it must be at least 0 and below 1", fraction);
}

int64_t share_of(int64_t count, double fraction) {
  // The nudge gives 0.29 of 100 as 29, although the product of the two doubles is just below.
  return std::min(count, static_cast<int64_t>(static_cast<double>(count) * fraction * (1 + 1e-15)));
}

int64_t held_out_tokens(int64_t tokens, double fraction) {
  const int64_t count = std::min({share_of(tokens, fraction), kMaxHeldOutTokens, tokens - 1});
  return count < 2 ? 0 : count;
}

Split::Split(std::string_view text) {
  std::vector<double> parts;
  double sum = 0;
  bool valid = true;
  for (size_t at = 0; at <= text.size() && valid;) {
    const char* const end = text.data() + std::min(text.find('/', at), text.size());
    const auto [stop, status] = std::from_chars(text.data() + at, end, parts.emplace_back());
    valid = status == std::errc() && stop == end && parts.back() >= 0;
    sum += parts.back();
    at = end - text.data() + 1;
  }
  if (!valid || parts.size() < 2 || parts.size() > 3 || parts[0] == 0 || std::abs(sum - 100) > 1e-9)
    refuse("--split is '{}'; give train, validation and test as percentages that add up to 100, such as 90/5/5", text);
  train_ = parts[0];
  validation_ = parts[1];
}

}  // namespace lmsmith
