// Reads data in blocks that threads can work on apart, and hands their results over in the order of the input.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/files.h"
#include "data/shard_format.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

constexpr size_t kMaxLineBytes = size_t{64} << 20;  // of one record
// Text with no place to cut it for this long, such as one endless word, is cut anyway.
constexpr size_t kMaxUncutBytes = size_t{16} << 20;

struct Block {
  Content content = Content::text;
  std::string source;  // the file's name
  size_t file = 0;     // and its place among the files
  bool opens_file = false;
  std::string bytes;       // a stretch of a text, or whole lines
  int64_t first_line = 1;  // of those lines
  std::vector<Token> ids;  // of a shard
};

// Cuts one file into blocks.
class BlockReader {
 public:
  // Text is cut where that leaves the ids of `tokenizer` as they are.
  BlockReader(StreamPtr stream, Content content, Tokenizer tokenizer);

  bool next(Block& block);
  int64_t file_position() const { return stream_->file_position(); }

 private:
  size_t cut_text();
  size_t cut_lines();
  bool next_ids(Block& block);

  StreamPtr stream_;
  Content content_;
  Tokenizer tokenizer_;
  bool started_ = false;
  int64_t line_ = 1;
  ShardHeader header_{};
};

// Each thread has its own.
class BlockWorker {
 public:
  virtual ~BlockWorker() = default;
  virtual void process(const Block& block) = 0;  // beside the other workers
  virtual void deliver(const Block& block) = 0;  // alone, in the order of the blocks
};

// Shows a progress bar. Of several failures, the one thrown is the first in the input.
void process_blocks(std::span<const DataFile> files, const DataOptions& options, const Tokenizer& tokenizer,
                    const std::string& label, const std::function<std::unique_ptr<BlockWorker>()>& make_worker);

}  // namespace lmsmith
