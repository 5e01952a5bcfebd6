// The header and the ids of a token shard, for its readers and its writer.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "io/stream.h"
#include "tokenizer/llmc_bin.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

struct ShardHeader {
  int width;  // bytes a token
  int64_t tokens;
  int64_t offset = BinHeader::kBytes;  // of the first

  // RWKV's and Megatron's .bin has no header, but an .idx beside it. Empty for a file without one.
  static std::optional<ShardHeader> from_index_of(const fs::path& path);
  // Of either kind. Nothing is taken from the stream.
  static ShardHeader of(Stream& stream);

  static bool has_magic(std::string_view head);
  // From the first 1,024 bytes of a file, or all of a shorter one.
  static ShardHeader parse(std::string_view head, const std::string& name);
  std::string bytes() const;

  int64_t file_size() const;
  void check_file_size(int64_t size, const std::string& name) const;
};

// Ids of 1, 2 or 4 bytes each.
void unpack_ids(std::string_view bytes, int width, std::span<Token> out);
void pack_ids(std::span<const Token> ids, int width, std::string& out);

// `ids` are those from token `first` on of a file whose tokens start at byte `offset`; a `width` of 0 is for text.
void check_ids(std::span<const Token> ids, int64_t vocab, const std::string& name, int64_t first, int width,
               int64_t offset);

}  // namespace lmsmith
