#include "data/dataset.h"

#include <algorithm>

#include "core/fail.h"
#include "core/hash.h"
#include "core/portable.h"
#include "data/dataset_state.h"

namespace lmsmith {
namespace {

constexpr int64_t kSmallData = 64 * kMiB;  // tokens
constexpr int64_t kStretch = 64 * kKiB;
constexpr int64_t kSamples = 4096;
constexpr int64_t kSampleLength = 256;
constexpr int64_t kAnyId = int64_t{1} << 31;

// Calls `visit(shard, first in it, count)` for each shard that the tokens lie in.
template <class Visit>
void for_each_shard(const DatasetState& state, int64_t first, int64_t count, Visit visit) {
  if (first < 0 || first + count > state.tokens)
    fail("the data has {} tokens, but {} were asked for from {} on", state.tokens, count, first);
  first += state.first;
  for (auto i = std::ranges::upper_bound(state.shard_ends, first) - state.shard_ends.begin(); count > 0; ++i) {
    const int64_t left = state.shard_ends[i] - first;
    const int64_t taken = std::min(count, left);
    visit(state.shards[i], state.shards[i].size() - left, taken);
    first += taken;
    count -= taken;
  }
}

std::vector<Example> find_examples(const DatasetState& state) {
  std::vector<Example> examples;
  std::vector<Token> tokens;
  for (int64_t at = 0; at < state.tokens;) {
    tokens.resize(std::min(kStretch, state.tokens - at));
    state.read_marked(at, tokens, kAnyId);
    for (const Token token : tokens) {
      if (examples.empty() || (token & kExampleStartMark) != 0) examples.push_back({at, 0, 0});
      Example& example = examples.back();
      if ((token & kCountedMark) == 0 && example.prompt_length == example.length) ++example.prompt_length;
      ++example.length;
      ++at;
    }
  }
  return examples;
}

}  // namespace

void DatasetState::read_marked(int64_t from, std::span<Token> out, int64_t vocab) const {
  std::span<Token> rest = out;
  for_each_shard(*this, from, std::ssize(out), [&](const Shard& shard, int64_t start, int64_t count) {
    shard.read(start, rest.first(count), examples.empty() ? vocab : kAnyId);
    rest = rest.subspan(count);
  });
  if (examples.empty()) return;
  for (const Token token : out) {
    if ((token & kIdMask) >= vocab)
      refuse(
          "an example has the id {} of the tokenizer {}, but the vocabulary has {} ids; use the model's own tokenizer",
          token & kIdMask, tokenizer.name(), vocab);
  }
}

Dataset::Dataset() : state_(std::make_shared<const DatasetState>()) {}

int64_t Dataset::tokens() const { return state_->tokens; }
int64_t Dataset::examples() const { return std::ssize(state_->examples); }

int64_t Dataset::longest_example() const {
  int64_t longest = 0;
  for (const Example& example : state_->examples) longest = std::max<int64_t>(longest, example.length - 1);
  return longest;
}

std::vector<std::vector<Token>> Dataset::prompts(int64_t count) const {
  std::vector<std::vector<Token>> prompts;
  for (const Example& example : std::span(state_->examples).first(std::min(count, examples())))
    read(example.first, prompts.emplace_back(example.prompt_length), kAnyId);
  return prompts;
}

uint64_t Dataset::fingerprint() const {
  const bool whole = tokens() <= kSmallData;
  const int64_t reads = whole ? ceil_div(tokens(), kStretch) : kSamples;
  auto hash = static_cast<uint64_t>(tokens());
  std::vector<Token> ids;
  for (int64_t i = 0; i < reads; ++i) {
    const int64_t first = whole ? i * kStretch : (tokens() - kSampleLength) * i / (kSamples - 1);
    ids.resize(whole ? std::min(kStretch, tokens() - first) : kSampleLength);
    state_->read_marked(first, ids, kAnyId);
    hash = hash_bytes({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(Token)}, hash);
  }
  return hash;
}

void Dataset::read(int64_t first, std::span<Token> out, int64_t vocab) const {
  state_->read_marked(first, out, vocab);
  if (examples() == 0) return;
  for (Token& token : out) token &= kIdMask;
}

void Dataset::prefetch(int64_t first, int64_t count) const {
  for_each_shard(*state_, first, count, [](const Shard& shard, int64_t from, int64_t n) { shard.prefetch(from, n); });
}

Dataset make_dataset(std::vector<Shard> shards, const Tokenizer& tokenizer, bool holds_examples) {
  DatasetState state{.shards = std::move(shards), .tokenizer = tokenizer};
  for (const Shard& shard : state.shards) state.shard_ends.push_back(state.tokens += shard.size());
  if (holds_examples) state.examples = find_examples(state);
  return Dataset(std::make_shared<const DatasetState>(std::move(state)));
}

int64_t units_of(const Dataset& data) { return data.examples() > 0 ? data.examples() : data.tokens(); }

Dataset slice(const Dataset& data, int64_t begin, int64_t end) {
  if (begin == end) return {};
  DatasetState state = data.state();
  if (data.examples() > 0) {
    state.examples = std::vector(state.examples.begin() + begin, state.examples.begin() + end);
    begin = state.examples.front().first;
    end = state.examples.back().first + state.examples.back().length;
    for (Example& example : state.examples) example.first -= begin;
  }
  state.first += begin;
  state.tokens = end - begin;
  return Dataset(std::make_shared<const DatasetState>(std::move(state)));
}

void check_ids_if_small(const Dataset& data, int64_t vocab) {
  std::vector<Token> ids;
  for (int64_t at = 0; at < data.tokens() && data.tokens() <= kSmallData; at += kStretch) {
    ids.resize(std::min(kStretch, data.tokens() - at));
    data.state().read_marked(at, ids, vocab);
  }
}

}  // namespace lmsmith
