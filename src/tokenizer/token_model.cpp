#include "tokenizer/token_model.h"

#include <algorithm>

#include "tokenizer/utf8.h"

namespace lmsmith {

[[gnu::flatten, gnu::noinline]] int64_t TokenModel::encode(std::string_view piece, std::vector<Token>& out) const {
  if (!greedy.empty()) {
    for (Trie::Found found; !piece.empty(); piece.remove_prefix(found.length)) {
      found = greedy.longest_prefix(piece);  // every byte is a token
      out.push_back(found.value);
    }
    return 0;
  }
  if (!whole_pieces.empty()) {
    if (const auto whole = whole_pieces.find(std::string(piece)); whole != whole_pieces.end()) {
      out.push_back(whole->second);
      return 0;
    }
  }

  const size_t first = out.size();
  int64_t lacking = 0;
  size_t after_unknown = SIZE_MAX;
  const auto add_unknown = [&](int length) {
    lacking += length;
    if (unknown != kNoToken && !(fuse_unknown && after_unknown == out.size())) out.push_back(unknown);
    after_unknown = out.size();
  };
  if (byte_level) {
    for (const uint8_t byte : piece) {
      if (byte_ids[byte] == kNoToken) {
        add_unknown(1);
      } else {
        out.push_back(byte_ids[byte]);
      }
    }
  } else {
    for (Utf8Char c{}; !piece.empty(); piece.remove_prefix(c.length)) {
      c = first_char(piece);
      const std::string_view bytes = piece.substr(0, c.length);
      if (const auto known = character_ids.find(c.code); known != character_ids.end()) {
        out.push_back(known->second);
      } else if (std::ranges::none_of(bytes, [&](uint8_t byte) { return byte_ids[byte] == kNoToken; })) {
        for (const uint8_t byte : bytes) out.push_back(byte_ids[byte]);
      } else {
        add_unknown(c.length);
      }
    }
  }
  bpe.merge(out, first);
  return lacking;
}

}  // namespace lmsmith
