// Token shards in llm.c's order. A shard is cut into blocks, and each rank reads its own stripe of one block at a time.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "data/shard.h"
#include "formats/llmc_state.h"

namespace lmsmith::llmc {

// The shards that a pattern matches, and how ranks share them out.
class Blocks {
 public:
  // `flag` names the pattern in errors. A shard that is shorter than one block is an InputError.
  Blocks(const std::string& pattern, std::string_view flag, int64_t stripe, int64_t ranks, int64_t vocab);

  int64_t stripe() const { return stripe_; }  // tokens
  int64_t shards() const { return std::ssize(shards_); }
  int64_t count(int64_t shard) const { return (shards_[shard].size() - 1) / (stripe_ * ranks_); }
  int64_t count() const;
  int64_t tokens() const;

  // `stripe() + 1` tokens.
  void read(int64_t shard, int64_t block, int64_t rank, std::span<Token> tokens) const;
  void prefetch(int64_t shard, int64_t block, int64_t rank) const;

 private:
  std::vector<Shard> shards_;
  int64_t stripe_, ranks_, vocab_;
};

// One rank's way through the blocks, which must outlive it.
class Loader {
 public:
  Loader(const Blocks& blocks, int64_t rank, bool shuffles);

  void start_epoch();
  // `stripe()` tokens each.
  void next(std::span<Token> inputs, std::span<Token> targets);
  void skip();  // a batch that another process reads

  const LlmcLoaderState& state() const { return state_; }
  // A state that belongs to other shards or another block size is an InputError that names `source`.
  void restore(const LlmcLoaderState& state, const fs::path& source);

 private:
  int64_t shard() const { return state_.shuffles ? state_.shard_order[state_.shard] : state_.shard; }
  int64_t block(int64_t index) const { return state_.shuffles ? state_.block_order[index] : index; }
  void enter_shard(int64_t place);

  const Blocks* blocks_;
  int64_t rank_;
  LlmcLoaderState state_;
  std::vector<Token> tokens_;
};

void permute(std::vector<int32_t>& items, Twister& generator);

}  // namespace lmsmith::llmc
