#include "compat/llmc/loader.h"

#include <algorithm>
#include <numeric>

#include "core/fail.h"
#include "core/portable.h"
#include "platform/glob.h"
#include "platform/random_access_file.h"

namespace lmsmith::llmc {
namespace {

constexpr int64_t kFirstSeed = 42;
constexpr int64_t kBlocksAhead = 4;
constexpr int64_t kCheckedAtStart = 16 * kMiB;  // tokens; larger data is checked as it is read

std::vector<int32_t> identity(int64_t size) {
  std::vector<int32_t> items(size);
  std::iota(items.begin(), items.end(), 0);
  return items;
}

}  // namespace

void permute(std::vector<int32_t>& items, Twister& generator) {
  for (size_t count = items.size(); count > 1; --count) std::swap(items[count - 1], items[generator.draw() % count]);
}

Blocks::Blocks(const std::string& pattern, std::string_view flag, int64_t stripe, int64_t ranks, int64_t vocab)
    : stripe_(stripe), ranks_(ranks), vocab_(vocab) {
  std::vector<std::string> paths;
  for (const fs::path& path : match_paths(pattern, false)) paths.push_back(path.string());
  if (paths.empty())
    refuse("{} {} matches no file; check the path, or make shards with `lmsmith prepare`", flag, pattern);
  std::ranges::sort(paths);
  for (const std::string& path : paths) {
    const Shard& shard = shards_.emplace_back(path);
    if (shard.size() > stripe * ranks) continue;
    refuse("{} has {} tokens, and one batch needs {}; lower -b or -t, or leave that shard out of {}", path,
           shard.size(), stripe * ranks + 1, flag);
  }
  if (tokens() > kCheckedAtStart) return;
  for (const Shard& shard : shards_) {
    std::vector<Token> all(shard.size());
    shard.read(0, all, vocab);
  }
}

int64_t Blocks::count() const {
  int64_t total = 0;
  for (int64_t shard = 0; shard < shards(); ++shard) total += count(shard);
  return total;
}

int64_t Blocks::tokens() const {
  int64_t total = 0;
  for (const Shard& shard : shards_) total += shard.size();
  return total;
}

void Blocks::read(int64_t shard, int64_t block, int64_t rank, std::span<Token> tokens) const {
  shards_[shard].read((block * ranks_ + rank) * stripe_, tokens, vocab_);
}

void Blocks::prefetch(int64_t shard, int64_t block, int64_t rank) const {
  shards_[shard].prefetch((block * ranks_ + rank) * stripe_, stripe_ + 1);
}

Loader::Loader(const Blocks& blocks, int64_t rank, bool shuffles)
    : blocks_(&blocks), rank_(rank), state_{.shuffles = shuffles}, tokens_(blocks.stripe() + 1) {
  if (shuffles) {
    state_.generator = Twister(static_cast<uint32_t>(kFirstSeed + rank));
    state_.shard_order = identity(blocks.shards());
  }
  start_epoch();
}

void Loader::start_epoch() {
  permute(state_.shard_order, state_.generator);
  enter_shard(0);
}

void Loader::enter_shard(int64_t place) {
  state_.shard = place;
  state_.blocks_taken = 0;
  if (state_.shuffles) state_.block_order = identity(blocks_->count(shard()));
  permute(state_.block_order, state_.generator);
}

void Loader::skip() {
  if (state_.blocks_taken == blocks_->count(shard())) {
    state_.shard + 1 == blocks_->shards() ? start_epoch() : enter_shard(state_.shard + 1);
  }
  ++state_.blocks_taken;
}

void Loader::next(std::span<Token> inputs, std::span<Token> targets) {
  skip();
  const int64_t index = state_.blocks_taken - 1;
  if (index + kBlocksAhead < blocks_->count(shard())) blocks_->prefetch(shard(), block(index + kBlocksAhead), rank_);
  blocks_->read(shard(), block(index), rank_, tokens_);
  std::copy(tokens_.begin(), tokens_.end() - 1, inputs.begin());
  std::copy(tokens_.begin() + 1, tokens_.end(), targets.begin());
}

void Loader::restore(const LlmcLoaderState& state, const fs::path& source) {
  if (state.shuffles != state_.shuffles) {
    refuse("{} was saved with -a {}; resume with the same", source.string(), state.shuffles ? 0 : 1);
  }
  if (state.shard_order.size() != state_.shard_order.size() || state.shard >= blocks_->shards()) {
    refuse("{} was saved at shard {} of {}, and the pattern matches {}; resume with the same shards", source.string(),
           state.shard + uint64_t{1}, state.shard_order.size(), blocks_->shards());
  }
  state_ = state;
  const int64_t count = blocks_->count(shard());
  if ((state.shuffles && std::ssize(state.block_order) != count) || state.blocks_taken > count) {
    refuse("{} was saved after batch {} of {} in a shard that now has {}; resume with the same shards, -b and -t",
           source.string(), state.blocks_taken, state.block_order.size(), count);
  }
}

}  // namespace lmsmith::llmc
