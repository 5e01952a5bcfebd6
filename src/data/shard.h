// Token shards. llm.c's have a header of 256 int32 slots, then 16- or 32-bit ids; RWKV's have the ids alone.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "platform/file.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

class RandomAccessFile;

// Reads go through the page cache, so a shard of any size costs no memory. Cheap to copy; safe to share between
// threads.
class Shard {
 public:
  // A wrong magic number, version or length is an InputError.
  explicit Shard(const fs::path& path);
  // A file that is nothing but ids of `width` bytes from byte `offset` on; at width 1 that is any text.
  static Shard headless(const fs::path& path, int width, int64_t offset = 0);
  // Has errors name the text that these tokens were made from, in place of the file that holds them.
  void made_from(std::string text) { text_ = std::move(text); }

  int64_t size() const { return size_; }  // in tokens

  std::string stamp() const;  // changes whenever the file does
  uint64_t checksum() const;  // of the tokens, which it reads

  // Tokens from `first` on. An id of `vocab` or more is an InputError that names the file, the offset and the id.
  void read(int64_t first, std::span<Token> out, int64_t vocab) const;
  // Asks the system to fetch these tokens from the disk, and returns at once.
  void prefetch(int64_t first, int64_t count) const;

 private:
  Shard() = default;

  fs::path path_;
  std::string text_;
  std::shared_ptr<const RandomAccessFile> file_;
  int64_t offset_ = 0;
  int64_t size_ = 0;
  int width_ = 0;  // bytes a token
};

}  // namespace lmsmith
