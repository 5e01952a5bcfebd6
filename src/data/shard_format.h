// The header and the ids of a token shard, for its readers and its writer.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "tokenizer/tokenizer.h"

namespace lmsmith {

struct ShardHeader {
  int width;  // bytes a token
  int64_t tokens;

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
