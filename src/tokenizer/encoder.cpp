#include "tokenizer/encoder.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/fail.h"
#include "core/units.h"
#include "io/log.h"
#include "tokenizer/state.h"

namespace lmsmith {
namespace {

constexpr size_t kMaxCachedWords = size_t{1} << 17;
constexpr size_t kKeyBytes = 16;
constexpr size_t kLookupsInFlight = 16;

static_assert(std::endian::native == std::endian::little, "keys, like shards, are little-endian");

// One fixed-size load and two masks, in place of a copy whose length the processor cannot predict.
std::array<uint64_t, 2> key_of(std::string_view piece, const char* readable_end) {
  std::array<uint64_t, 2> key{};
  if (readable_end - piece.data() >= static_cast<ptrdiff_t>(kKeyBytes)) {
    std::memcpy(key.data(), piece.data(), kKeyBytes);
  } else {
    std::memcpy(key.data(), piece.data(), piece.size());
  }
  const uint64_t partial = (uint64_t{1} << 8 * (piece.size() % 8)) - 1;
  key[0] &= piece.size() < 8 ? partial : ~uint64_t{0};
  key[1] = (piece.size() < 8 ? 0 : key[1] & partial) | uint64_t{piece.size()} << 56;
  return key;
}

void encode_afresh(const Vocabulary& vocabulary, std::string_view piece, std::vector<Token>& out) {
  if (!vocabulary.whole_pieces.empty()) {
    if (const auto whole = vocabulary.whole_pieces.find(std::string(piece)); whole != vocabulary.whole_pieces.end()) {
      out.push_back(whole->second);
      return;
    }
  }
  vocabulary.bpe.encode(piece, out);
}

}  // namespace

Encoder::Encoder(Tokenizer tokenizer, size_t expected_bytes)
    : tokenizer_(std::move(tokenizer)),
      words_(tokenizer_.is_bytes() ? 0 : std::bit_ceil(std::min(expected_bytes / 16, kMaxCachedWords))) {
  if (!tokenizer_.can_decode())
    refuse("there are {} ids but no tokenizer to make them from text; give one with --tokenizer", tokenizer_.size());
  if (!tokenizer_.can_encode())
    refuse("the tokenizer {} has no merges, so it cannot encode text; give --tokenizer a tokenizer.json",
           tokenizer_.name());
}

void Encoder::encode(std::string_view text, Special special, std::vector<Token>& out) {
  if (tokenizer_.is_bytes()) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
    out.insert(out.end(), bytes, bytes + text.size());
    return;
  }
  const Vocabulary& vocabulary = *tokenizer_.state().vocabulary;
  while (!text.empty()) {
    const Vocabulary::Match added = vocabulary.find_added(text, special);
    const std::string_view plain = text.substr(0, added.position);
    if (vocabulary.lacking.any())
      lacking_bytes_ += std::ranges::count_if(plain, [&](uint8_t byte) { return vocabulary.lacking[byte]; });
    encode_plain(plain, out);
    if (added.id == kNoToken) break;
    out.push_back(added.id);
    text.remove_prefix(added.position + vocabulary.pieces[added.id].size());
  }
}

void Encoder::encode_plain(std::string_view text, std::vector<Token>& out) {
  std::array<Lookup, kLookupsInFlight> ring{};
  size_t begun = 0;
  tokenizer_.state().vocabulary->splitter.split(text, [&](std::string_view piece) {
    Lookup& lookup = ring[begun % ring.size()];
    if (begun++ >= ring.size()) finish(lookup, out);
    const Key key = key_of(piece.substr(0, kKeyBytes - 1), text.data() + text.size());
    const uint64_t hash = (key[0] * 0x9E3779B97F4A7C15 + key[1]) * 0xD6E8FEB86659FD93;
    lookup = {piece, key, &words_[hash >> 47 & (words_.size() - 1)]};
    __builtin_prefetch(lookup.word);
  });
  for (size_t i = begun - std::min(begun, ring.size()); i < begun; ++i) finish(ring[i % ring.size()], out);
}

void Encoder::finish(const Lookup& lookup, std::vector<Token>& out) const {
  const Vocabulary& vocabulary = *tokenizer_.state().vocabulary;
  const auto& [piece, key, place] = lookup;
  if (piece.size() >= kKeyBytes) {
    encode_afresh(vocabulary, piece, out);
    return;
  }
  Word& word = *place;
  if (word.key[0] == key[0] && word.key[1] == key[1]) {
    for (size_t i = 0; i < word.ids.size() && word.ids[i] != kNoToken; ++i) out.push_back(word.ids[i]);
    return;
  }
  const auto before = std::ssize(out);
  encode_afresh(vocabulary, piece, out);
  if (std::ssize(out) - before > std::ssize(word.ids)) return;
  word.key = key;
  word.ids.fill(kNoToken);
  std::copy(out.begin() + before, out.end(), word.ids.begin());
}

size_t last_safe_cut(const Tokenizer& tokenizer, std::string_view text, size_t from) {
  if (tokenizer.is_bytes()) return text.size();
  const Vocabulary& vocabulary = *tokenizer.state().vocabulary;
  const auto inside_added_token = [&](size_t at) {
    return std::ranges::any_of(vocabulary.added, [&](Token id) {
      const std::string& token = vocabulary.pieces[id];
      const size_t start = at - std::min(at, token.size() - 1);
      return text.substr(start, at - start + token.size() - 1).find(token) != std::string_view::npos;
    });
  };
  const size_t lookahead = 4 + (vocabulary.added.empty() ? 0 : vocabulary.pieces[vocabulary.added[0]].size());
  for (size_t at = text.size() - std::min(lookahead, text.size()); at > 0 && at >= from; --at) {
    if (always_splits_at(text, at) && !inside_added_token(at)) return at;
  }
  return 0;
}

void warn_of_lacking_bytes(const Tokenizer& tokenizer, int64_t count) {
  if (count == 0) return;
  warn("the tokenizer {} has no token for {} of the text; the ids will not decode to all of it", tokenizer.name(),
       counted(count, "byte"));
}

}  // namespace lmsmith
