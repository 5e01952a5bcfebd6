#include "data/loader.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/fail.h"
#include "core/random.h"
#include "core/units.h"
#include "data/dataset_state.h"
#include "io/log.h"

namespace lmsmith {
namespace {

constexpr uint32_t kShuffleStream = 0x53485546;  // keeps these draws apart from others with the same seed

// Where a seeded permutation of [0, count) sends `index`, in constant memory: a Feistel network permutes the next power
// of four, and is applied again until it lands in range.
int64_t permuted(int64_t index, int64_t count, uint64_t seed, int64_t epoch) {
  const int half = std::max(static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1)) + 1) / 2, 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    for (uint32_t round = 0; round < 8; ++round) {
      const auto low = static_cast<uint32_t>(value & mask);
      const uint32_t noise = philox(seed, low, round, static_cast<uint32_t>(epoch), kShuffleStream).word[0];
      value = uint64_t{low} << half | (((value >> half) + noise) & mask);
    }
  } while (value >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(value);
}

}  // namespace

// A dataset cut into sequences. Each spans one token more than it has inputs.
class Windows {
 public:
  // `targets` is how many of them the windows cover at most.
  Windows(Dataset data, int64_t seq, int64_t vocab, int64_t targets)
      : data_(std::move(data)),
        seq_(seq),
        vocab_(vocab),
        targets_(targets),
        spread_(data_.state().is_sample && targets < data_.tokens() - 1) {
    if (seq < 1) refuse("--seq is {}; it must be at least 1", seq);
    check_ids_if_small(data_, vocab);
    if (data_.examples() > 0) choose_examples();
  }

  const Dataset& data() const { return data_; }
  int64_t seq() const { return seq_; }
  int64_t count() const { return data_.examples() > 0 ? std::ssize(examples_) : ceil_div(targets_, seq_); }

  double mean_length() const {
    double tokens = 0;
    for (const Extent& example : examples_) tokens += static_cast<double>(example.length);
    return examples_.empty() ? static_cast<double>(seq_) : tokens / static_cast<double>(examples_.size());
  }

  // Fills row `row` of both spans, and returns how many targets count. A window past the last is padding.
  int64_t fill(int64_t window, int64_t row, std::span<Token> inputs, std::span<Token> targets) const {
    inputs = inputs.subspan(row * seq_, seq_);
    targets = targets.subspan(row * seq_, seq_);
    std::ranges::fill(inputs, 0);
    std::ranges::fill(targets, kNotCounted);
    if (window >= count()) return 0;

    const Extent extent = extent_of(window);
    std::vector<Token> tokens(extent.length);
    data_.state().read_marked(extent.first, tokens, vocab_);
    const bool marked = data_.examples() > 0;
    const Token mask = marked ? kIdMask : ~0;
    int64_t counted = 0;
    for (int64_t i = 0; i + 1 < extent.length; ++i) {
      inputs[i] = tokens[i] & mask;
      if (marked && (tokens[i + 1] & kCountedMark) == 0) continue;
      targets[i] = tokens[i + 1] & mask;
      ++counted;
    }
    return counted;
  }

  void prefetch(int64_t window) const { data_.prefetch(extent_of(window).first, extent_of(window).length); }

 private:
  struct Extent {
    int64_t first;
    int64_t length;
  };

  Extent extent_of(int64_t window) const {
    if (data_.examples() > 0) return examples_[window];
    const int64_t place = spread_ ? window * ((data_.tokens() - 1) / seq_) / count() : window;
    return {std::max(place, window) * seq_, std::min(seq_, targets_ - window * seq_) + 1};
  }

  void choose_examples() {
    int64_t cut = 0;
    int64_t dropped = 0;
    int64_t covered = 0;
    for (int64_t i = 0; i < data_.examples() && covered < targets_; ++i) {
      const Example& example = data_.state().examples[spread_ ? permuted(i, data_.examples(), 0, 0) : i];
      if (example.prompt_length > seq_) {
        ++dropped;
        continue;
      }
      cut += static_cast<int64_t>(example.length > seq_ + 1);
      examples_.push_back({example.first, std::min<int64_t>(example.length, seq_ + 1)});
      covered += examples_.back().length - example.prompt_length;
    }
    if (examples_.empty())
      refuse("no answer of the {} examples starts within --seq {}; --seq {} fits them all", dropped, seq_,
             data_.longest_example());
    const auto report = [&](int64_t count, std::string_view fate) {
      if (count == 0) return;
      warn("{} of {} {}: longer than --seq {}; --seq {} fits them all", counted(count, "example"), data_.examples(),
           fate, seq_, data_.longest_example());
    };
    report(cut, "cut");
    report(dropped, "dropped");
  }

  Dataset data_;
  int64_t seq_;
  int64_t vocab_;
  int64_t targets_;
  bool spread_;  // over the data, where they cover only some of it
  std::vector<Extent> examples_;
};

TrainLoader::TrainLoader(const Dataset& data, const LoaderOptions& options) : options_(options) {
  const int64_t seq = std::max<int64_t>(options.seq, 1);
  for (const auto& [name, weight, part] :
       data.sources().empty() ? std::vector{Source{"the training data", 1, data}} : data.sources()) {
    if (part.examples() == 0 && part.tokens() <= seq)
      refuse("{} has {} tokens, but --seq {} needs {}; give more data or a smaller --seq", name, part.tokens(), seq,
             seq + 1);
    const int64_t targets = part.examples() > 0 ? part.tokens() : (part.tokens() - 1) / seq * seq;
    const auto windows = std::make_shared<const Windows>(part, options.seq, options.vocab, targets);
    streams_.push_back({windows, weight / windows->mean_length()});
  }
  double rest = 0;
  for (auto stream = streams_.rbegin(); stream != streams_.rend(); ++stream) {
    rest += stream->share;
    stream->share /= rest;
  }
}

int64_t TrainLoader::sequences_per_epoch() const {
  int64_t count = 0;
  for (const Stream& stream : streams_) count += stream.windows->count();
  return count;
}

// A stream takes a sequence whenever its share of those so far reaches another whole one, and passes on the others.
std::pair<const Windows*, int64_t> TrainLoader::window_of(int64_t sequence) const {
  size_t index = 0;
  for (; index + 1 < streams_.size(); ++index) {
    const auto taken = [&](int64_t of) { return std::llround(static_cast<double>(of) * streams_[index].share); };
    const int64_t before = taken(sequence);
    const bool takes = taken(sequence + 1) > before;
    sequence = takes ? before : sequence - before;
    if (takes) break;
  }
  const Windows& windows = *streams_[index].windows;
  const int64_t count = windows.count();
  return {&windows, options_.shuffle ? permuted(sequence % count, count, options_.seed + index, sequence / count)
                                     : sequence % count};
}

int64_t TrainLoader::fill(int64_t first, std::span<Token> inputs, std::span<Token> targets) const {
  int64_t counted = 0;
  for (int64_t row = 0; row < std::ssize(inputs) / options_.seq; ++row) {
    const auto [windows, window] = window_of(first + row);
    counted += windows->fill(window, row, inputs, targets);
  }
  return counted;
}

int64_t TrainLoader::counted(int64_t first, int64_t count) const {
  if (streams_[0].windows->data().examples() == 0) return count * options_.seq;
  std::vector<Token> inputs(options_.seq);
  std::vector<Token> targets(options_.seq);
  int64_t counted = 0;
  for (int64_t i = 0; i < count; ++i) counted += fill(first + i, inputs, targets);
  return counted;
}

void TrainLoader::prefetch(int64_t first, int64_t count) const {
  for (int64_t i = 0; i < count; ++i) {
    const auto [windows, window] = window_of(first + i);
    windows->prefetch(window);
  }
}

EvalLoader::EvalLoader(const Dataset& data, int64_t seq, int64_t vocab, int64_t max_tokens) {
  const int64_t all = std::max<int64_t>(data.tokens() - 1, 0);
  windows_ = std::make_shared<const Windows>(data, seq, vocab, max_tokens > 0 ? std::min(max_tokens, all) : all);
}

int64_t EvalLoader::sequences() const { return windows_->count(); }

Counted EvalLoader::fill(int64_t first, std::span<Token> inputs, std::span<Token> targets) const {
  const int64_t rows = std::ssize(inputs) / windows_->seq();
  Counted counted;
  for (int64_t row = 0; row < rows; ++row) counted.tokens += windows_->fill(first + row, row, inputs, targets);
  const Tokenizer& tokenizer = windows_->data().state().tokenizer;
  for (const Token target : targets.first(rows * windows_->seq())) counted.bytes += tokenizer.text_length(target);
  return counted;
}

}  // namespace lmsmith
