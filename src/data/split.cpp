#include "data/split.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>
#include <vector>

#include "core/fail.h"
#include "core/hash.h"
#include "core/portable.h"

namespace lmsmith {
namespace {

int64_t held_out_units(const Dataset& data, double fraction) {
  const int64_t share = std::min(share_of(units_of(data), fraction), units_of(data) - 1);
  if (data.examples() == 0) return share < 2 ? 0 : std::min(share, kMaxHeldOutTokens);  // one token predicts nothing
  const auto& examples = data.state().examples;
  const auto within_cap = std::ranges::lower_bound(examples, data.tokens() - kMaxHeldOutTokens, {}, &Example::first);
  return std::min(share, examples.end() - within_cap);
}

// Text is joined where a stretch was cut out, and a model cannot predict across a join, so stretches are long.
int64_t stretch_count(const Dataset& data, int64_t held_out) {
  if (data.examples() > 0) return std::min(held_out, data.examples() - held_out);
  return std::clamp<int64_t>(held_out / 2048, std::clamp<int64_t>(held_out / 64, 1, 8), 256);
}

std::vector<int64_t> ends_in_units(const Dataset& data, std::span<const int64_t> file_ends) {
  if (data.examples() == 0) return {file_ends.begin(), file_ends.end()};
  if (2 * std::ssize(file_ends) > data.examples()) return {data.examples()};  // an example a file: they are no sources
  const auto& examples = data.state().examples;
  std::vector<int64_t> ends;
  for (const int64_t end : file_ends)
    ends.push_back(std::ranges::lower_bound(examples, end, {}, &Example::first) - examples.begin());
  return ends;
}

// The stretch, moved a little so that it starts and ends between documents, if it can do that before `limit`.
UnitRange on_boundaries(const Dataset& data, UnitRange stretch, int64_t limit, Token boundary) {
  const int64_t length = stretch.end - stretch.begin;
  std::vector<Token> ids(std::min(2 * length, limit - stretch.begin));
  data.read(stretch.begin, ids, INT32_MAX);
  const int64_t begin = std::ranges::find(ids, boundary) - ids.begin();
  for (int64_t end = std::min(begin + length, std::ssize(ids) - 1); end > begin + length / 2; --end) {
    if (ids[end] == boundary) return {stretch.begin + begin, stretch.begin + end};
  }
  return stretch;
}

}  // namespace

void check_val_fraction(double fraction) {
  if (fraction >= 0 && fraction < 1) return;
  refuse("--val-fraction is {}; it must be at least 0 and below 1", fraction);
}

int64_t share_of(int64_t count, double fraction) {
  // The nudge gives 0.29 of 100 as 29, although the product of the two doubles is just below.
  return std::min(count, static_cast<int64_t>(static_cast<double>(count) * fraction * (1 + 1e-15)));
}

// Files are cut into pieces, and each piece gives up what is owed so far. Runs depend on the result: to change it,
// raise `kDataVersion`.
Division hold_out(const Dataset& data, std::span<const int64_t> file_ends, double fraction,
                  std::optional<Token> boundary) {
  const int64_t total = units_of(data);
  const int64_t wanted = held_out_units(data, fraction);
  if (wanted == 0 || data.state().version == 1) return {{{0, total - wanted}}, {{total - wanted, total}}};

  const double share = static_cast<double>(wanted) / static_cast<double>(total);
  const int64_t stretches = stretch_count(data, wanted);
  Division division;
  int64_t held = 0;
  int64_t trained_from = 0;
  const auto take_from = [&](UnitRange piece) {
    const int64_t size = piece.end - piece.begin;
    const int64_t owed = std::llround(share * static_cast<double>(piece.end)) - held;
    const int64_t length = std::min({owed, share_of(size, (1 + share) / 2), size - 1});
    if (length < 1 || (owed < wanted / stretches / 2 && piece.end < total)) return;
    // Not at a fixed place, which could fall in step with a pattern in the data.
    const auto offset = static_cast<int64_t>(hash_bytes(std::to_string(piece.begin)) % (size - length + 1));
    UnitRange stretch{piece.begin + offset, piece.begin + offset + length};
    if (boundary && data.examples() == 0 && piece.end < total)
      stretch = on_boundaries(data, stretch, piece.end, *boundary);
    division.train.push_back({std::exchange(trained_from, stretch.end), stretch.begin});
    division.validation.push_back(stretch);
    held += stretch.end - stretch.begin;
  };
  for (int64_t begin = 0; const int64_t end : ends_in_units(data, file_ends)) {
    const int64_t pieces = ceil_div(end - begin, ceil_div(total, stretches));
    for (int64_t i = 0; i < pieces; ++i)
      take_from({begin + (end - begin) * i / pieces, begin + (end - begin) * (i + 1) / pieces});
    begin = end;
  }
  division.train.push_back({trained_from, total});
  return division;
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
