// llm.c's optimizer state: one file a rank, with AdamW's moments, the master weights and the loader's place.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "formats/llmc_model.h"

namespace lmsmith {

// MT19937, laid out as in the file.
struct Twister {
  static constexpr int kWords = 624;

  Twister() = default;
  explicit Twister(uint32_t seed);
  uint32_t draw();
  bool operator==(const Twister&) const = default;

  uint64_t unused = 0;
  int32_t left = 1;  // the draw that brings this to 0 renews the words first
  uint32_t next = 0;
  std::array<uint32_t, kWords> words{};
  std::array<uint32_t, 2> matrix{0, 0x9908b0df};
};

struct LlmcLoaderState {
  bool shuffles = false;
  int64_t shard = 0;  // a place in `shard_order`
  int64_t blocks_taken = 0;
  // Only where it shuffles.
  std::vector<int32_t> shard_order, block_order;
  Twister generator;

  bool operator==(const LlmcLoaderState&) const = default;
};

struct LlmcState {
  int64_t step = 0;
  WeightSource first_moment, second_moment;
  WeightSource master;                   // may be empty
  std::vector<LlmcLoaderState> loaders;  // one a rank
};

// An output folder holds each checkpoint as a model, the states, and then an empty file that marks it as whole.
fs::path llmc_model_path(const fs::path& folder, int64_t step);
fs::path llmc_done_path(const fs::path& folder, int64_t step);
std::vector<int64_t> llmc_checkpoint_steps(const fs::path& folder);  // of the marked ones, oldest first
fs::path llmc_state_path(const fs::path& folder, int64_t step, int64_t rank);

// Opens and checks the files of all ranks. The sources give whole tensors, whether or not ZeRO-1 cut them up.
LlmcState read_llmc_state(const fs::path& folder, int64_t step, const LlmcLayout& layout);

// With `sliced`, as ZeRO-1 has it, provided that every tensor divides among the ranks.
void write_llmc_state(const fs::path& folder, const LlmcState& state, const LlmcLayout& layout, bool sliced);

}  // namespace lmsmith
