// The header that opens every .bin of llm.c's, and its tokenizer file.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "tokenizer/tokenizer.h"

namespace lmsmith {

struct BinHeader {
  static constexpr int64_t kBytes = 1024;
  static constexpr int32_t kGpt2Shard = 20240520;
  static constexpr int32_t kWideShard = 20240801;
  static constexpr int32_t kMultipleChoice = 20240522;
  static constexpr int32_t kTokenizer = 20240328;
  static constexpr int32_t kModel = 20240326;
  static constexpr int32_t kOptimizerState = 20240527;

  int32_t magic = 0;
  int32_t version = 0;
  std::array<int32_t, 254> values{};

  // Of a file that starts with these bytes; what they do not reach is 0.
  static BinHeader peek(std::string_view bytes) {
    BinHeader header;
    bytes.copy(reinterpret_cast<char*>(&header), kBytes);
    return header;
  }
  std::string_view bytes() const { return {reinterpret_cast<const char*>(this), kBytes}; }
};
static_assert(sizeof(BinHeader) == BinHeader::kBytes);

// The file has no merges. GPT-2's follow from the order of its ids, so that one can encode; others only decode.
Tokenizer parse_llmc_tokenizer(std::string_view bytes, const std::string& name);
std::string write_llmc_tokenizer(const Tokenizer& tokenizer);

}  // namespace lmsmith
