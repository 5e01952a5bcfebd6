#include "data/dataset.h"

#include <algorithm>

#include "core/fail.h"
#include "core/hash.h"
#include "core/portable.h"
#include "data/cache.h"
#include "data/dataset_state.h"
#include "io/log.h"
#include "platform/interruption.h"

namespace lmsmith {
namespace {

constexpr int64_t kSmallData = 64 * kMiB;  // tokens
constexpr int64_t kStretch = 64 * kKiB;
constexpr int64_t kSamples = 4096;
constexpr int64_t kSampleLength = 256;
constexpr int64_t kAnyId = int64_t{1} << 31;

// Calls `visit(shard, first in it, count)` for each stretch of a shard that the tokens lie in.
template <class Visit>
void for_each_shard(const DatasetState& state, int64_t first, int64_t count, Visit visit) {
  if (first < 0 || first + count > state.tokens)
    fail("the data has {} tokens, but {} were asked for from {} on", state.tokens, count, first);
  auto extent = std::ranges::upper_bound(state.extents, first, {}, &DatasetState::Extent::end);
  for (; count > 0; ++extent) {
    const int64_t begin = extent == state.extents.begin() ? 0 : std::prev(extent)->end;
    const int64_t taken = std::min(count, extent->end - first);
    visit(extent->shard, extent->first + first - begin, taken);
    first += taken;
    count -= taken;
  }
}

std::vector<Example> find_examples(const DatasetState& state) {
  std::vector<Example> examples;
  std::vector<Token> tokens;
  std::vector<Token> ids;  // of the example so far
  for (int64_t at = 0; at < state.tokens;) {
    tokens.resize(std::min(kStretch, state.tokens - at));
    state.read_marked(at, tokens, kAnyId);
    for (const Token token : tokens) {
      if (examples.empty() || (token & kExampleStartMark) != 0) examples.push_back({at, 0, 0});
      Example& example = examples.back();
      if ((token & kCountedMark) == 0 && example.prompt_length == example.length) ++example.prompt_length;
      if ((token & kRejectedStartMark) != 0) example.chosen_length = example.length;
      ids.resize(example.length++);
      const int32_t place = static_cast<int32_t>(ids.size()) - example.chosen_length;
      if (place == example.shared_length && place < example.chosen_length && ids[place] == (token & kIdMask))
        ++example.shared_length;
      ids.push_back(token & kIdMask);
      ++at;
    }
  }
  const size_t all = examples.size();
  if (const auto pairs = std::ranges::count_if(examples, &Example::chosen_length); pairs > 0) {
    if (pairs < std::ssize(examples))
      refuse("{} of the {} examples are preference pairs; train on those and on the others in separate runs", pairs,
             all);
    std::erase_if(examples, [](const Example& pair) { return 2 * pair.shared_length == pair.length; });
    if (examples.empty())
      refuse(R"(in all {} pairs "chosen" and "rejected" are the same; give two different answers)", all);
    if (examples.size() < all)
      notice("leaving out {} of {} pairs, whose two answers are the same", all - examples.size(), all);
    return examples;
  }
  std::erase_if(examples, [](const Example& example) { return example.prompt_length == example.length; });
  if (examples.empty())
    refuse(
        "none of the {} examples has an answer to learn: each has a \"weight\" of 0 or a \"label\" of false; add some",
        all);
  if (examples.size() < all)
    notice("leaving out {} of {} examples, whose \"weight\" is 0 or whose \"label\" is false", all - examples.size(),
           all);
  return examples;
}

}  // namespace

void DatasetState::read_marked(int64_t from, std::span<Token> out, int64_t vocab) const {
  std::span<Token> rest = out;
  for_each_shard(*this, from, std::ssize(out), [&](size_t shard, int64_t start, int64_t count) {
    shards[shard].read(start, rest.first(count), examples.empty() ? vocab : kAnyId);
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
bool Dataset::has_pairs() const { return examples() > 0 && state_->examples[0].chosen_length > 0; }

int64_t Dataset::longest_example() const {
  int64_t longest = 0;
  for (const Example& example : state_->examples)
    longest = std::max<int64_t>({longest, example.chosen_length - 1, example.length - example.chosen_length - 1});
  return longest;
}

std::vector<std::vector<Token>> Dataset::prompts(int64_t count) const {
  std::vector<std::vector<Token>> prompts;
  for (const Example& example : std::span(state_->examples).first(std::min(count, examples())))
    read(example.first, prompts.emplace_back(example.prompt_length), kAnyId);
  return prompts;
}

const std::vector<Source>& Dataset::sources() const { return state_->sources; }

uint64_t Dataset::fingerprint() const {
  if (!sources().empty()) {
    std::string parts;
    for (const Source& source : sources()) parts += fmt::format("{} {};", source.weight, source.data.fingerprint());
    return hash_bytes(parts);
  }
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
  if (whole || state_->version == 1) return hash;
  // The samples tell how the files were divided, but would miss an edit between them.
  ProgressBar bar("checking the data", static_cast<double>(state_->shards.size()));
  for (double done = 0; const Shard& shard : state_->shards) {
    hash = hash_bytes(std::to_string(cached_checksum(shard)), hash);
    bar.update(++done);
    interruption_point();
  }
  return hash;
}

void Dataset::read(int64_t first, std::span<Token> out, int64_t vocab) const {
  state_->read_marked(first, out, vocab);
  if (examples() == 0) return;
  for (Token& token : out) token &= kIdMask;
}

void Dataset::prefetch(int64_t first, int64_t count) const {
  for_each_shard(*state_, first, count,
                 [&](size_t shard, int64_t from, int64_t n) { state_->shards[shard].prefetch(from, n); });
}

Dataset make_dataset(std::vector<Shard> shards, const Tokenizer& tokenizer, bool holds_examples, int version) {
  DatasetState state{.shards = std::move(shards), .tokenizer = tokenizer, .version = version};
  for (size_t i = 0; i < state.shards.size(); ++i)
    state.extents.push_back({i, 0, state.tokens += state.shards[i].size()});
  if (holds_examples) state.examples = find_examples(state);
  return Dataset(std::make_shared<const DatasetState>(std::move(state)));
}

Dataset mixture_of(std::vector<Source> sources) {
  std::erase_if(sources, [](const Source& source) { return source.data.empty(); });
  DatasetState state;
  for (const Source& source : sources) {
    const DatasetState& part = source.data.state();
    if (state.tokens > 0 && state.examples.empty() != part.examples.empty()) refuse_mixed_data(source.name);
    if (source.data.has_pairs() != sources[0].data.has_pairs())
      refuse("only one of {} and {} has preference pairs; train on them in separate runs", sources[0].name,
             source.name);
    for (const DatasetState::Extent& extent : part.extents)
      state.extents.push_back({state.shards.size() + extent.shard, extent.first, state.tokens + extent.end});
    for (const Example& example : part.examples) state.examples.emplace_back(example).first += state.tokens;
    state.shards.insert(state.shards.end(), part.shards.begin(), part.shards.end());
    state.tokens += part.tokens;
    state.tokenizer = part.tokenizer;
  }
  state.sources = std::move(sources);
  return Dataset(std::make_shared<const DatasetState>(std::move(state)));
}

int64_t units_of(const Dataset& data) { return data.examples() > 0 ? data.examples() : data.tokens(); }

Dataset select(const Dataset& data, std::span<const UnitRange> units, bool is_sample) {
  const DatasetState& whole = data.state();
  DatasetState state{
      .shards = whole.shards, .tokenizer = whole.tokenizer, .version = whole.version, .is_sample = is_sample};
  for (UnitRange range : units) {
    if (range.begin == range.end) continue;
    if (data.examples() > 0) {
      const auto examples = std::span(whole.examples).subspan(range.begin, range.end - range.begin);
      range = {examples.front().first, examples.back().first + examples.back().length};
      for (const Example& example : examples) state.examples.emplace_back(example).first += state.tokens - range.begin;
    }
    for_each_shard(whole, range.begin, range.end - range.begin, [&](size_t shard, int64_t first, int64_t count) {
      state.extents.push_back({shard, first, state.tokens += count});
    });
  }
  return state.tokens == 0 ? Dataset() : Dataset(std::make_shared<const DatasetState>(std::move(state)));
}

void check_ids_if_small(const Dataset& data, int64_t vocab) {
  std::vector<Token> ids;
  for (int64_t at = 0; at < data.tokens() && data.tokens() <= kSmallData; at += kStretch) {
    ids.resize(std::min(kStretch, data.tokens() - at));
    data.state().read_marked(at, ids, vocab);
  }
}

}  // namespace lmsmith
