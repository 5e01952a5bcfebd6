#include "tokenizer/encoder.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/fail.h"
#include "core/text.h"
#include "core/units.h"
#include "io/log.h"
#include "tokenizer/state.h"

namespace lmsmith {
namespace {

constexpr size_t kMaxCachedWords = size_t{1} << 17;
constexpr size_t kKeyBytes = 16;
constexpr size_t kLookupsInFlight = 16;
constexpr size_t kCutContext = 512;  // bytes on each side of a cut that is tried
constexpr int kMaxTriedCuts = 64;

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

// Appends the added tokens of `text`, and has `between` append the rest.
template <class Between>
void around_tokens(const AddedTokens& tokens, std::string_view text, Special special, std::vector<Token>& out,
                   Place place, const Between& between) {
  for (size_t at = 0; at < text.size(); place = Place::after_token) {
    const AddedTokens::Match match = tokens.find(text, at, special);
    if (match.begin > at) between(text.substr(at, match.begin - at), place);
    if (match.id != kNoToken) out.push_back(match.id);
    at = match.end;
  }
}

// Whether only a Splitter and added tokens without flags decide where pieces end.
bool has_known_cuts(const Vocabulary& vocabulary) {
  const auto has_flags = [](const AddedToken& token) { return token.lstrip || token.rstrip || token.single_word; };
  return vocabulary.normalizer.steps.empty() && vocabulary.pre_tokenizer.steps.empty() &&
         vocabulary.pre_tokenizer.splitter && std::ranges::none_of(vocabulary.added.list(), has_flags);
}

// Whether a cut changes no id of the text around it. It is tried from several starts, so that a pattern that counts
// characters from far back cannot pass by chance.
bool survives_cut(const Tokenizer& tokenizer, std::string_view text, size_t at) {
  Encoder encoder(tokenizer, 0);
  const std::string_view after = text.substr(at, kCutContext);
  for (size_t context = kCutContext; context < kCutContext + 8; ++context) {
    const size_t start = at - std::min(at, context);
    const Special special = context % 2 == 0 ? Special::allowed : Special::as_text;
    std::vector<Token> whole;
    std::vector<Token> halves;
    encoder.encode(text.substr(start, at - start + after.size()), special, whole);
    encoder.encode(text.substr(start, at - start), special, halves);
    encoder.encode(after, special, halves, Place::continued);
    if (whole != halves) return false;
  }
  return true;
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

void Encoder::encode(std::string_view text, Special special, std::vector<Token>& out, Place place) {
  around_tokens(tokenizer_.state().vocabulary->added_raw, text, special, out, place,
                [&](std::string_view part, Place where) { encode_between(part, special, out, where); });
}

void Encoder::encode_between(std::string_view text, Special special, std::vector<Token>& out, Place place) {
  if (tokenizer_.is_bytes()) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
    out.insert(out.end(), bytes, bytes + text.size());
    return;
  }
  const Vocabulary& vocabulary = *tokenizer_.state().vocabulary;
  std::string normalized;
  if (!vocabulary.normalizer.steps.empty()) text = normalized = vocabulary.normalizer.apply(text, place);
  around_tokens(vocabulary.added_normalized, text, special, out, place,
                [&](std::string_view part, Place where) { encode_normalized(part, out, where); });
}

void Encoder::encode_normalized(std::string_view text, std::vector<Token>& out, Place place) {
  const Vocabulary& vocabulary = *tokenizer_.state().vocabulary;
  const PreTokenizer& pre_tokenizer = vocabulary.pre_tokenizer;
  TextPieces pieces;
  if (!pre_tokenizer.steps.empty()) {
    pieces = pre_tokenizer.apply_steps(text, place);
    text = pieces.text;
  }

  std::array<Lookup, kLookupsInFlight> ring{};
  size_t begun = 0;
  const auto begin = [&](std::string_view piece) {
    Lookup& lookup = ring[begun % ring.size()];
    if (begun++ >= ring.size()) finish(lookup, out);
    const Key key = key_of(piece.substr(0, kKeyBytes - 1), text.data() + text.size());
    const uint64_t hash = (key[0] * 0x9E3779B97F4A7C15 + key[1]) * 0xD6E8FEB86659FD93;
    lookup = {piece, key, &words_[hash >> 47 & (words_.size() - 1)]};
    __builtin_prefetch(lookup.word);
  };
  for (size_t i = 0; i < std::max<size_t>(pieces.ends.size(), 1); ++i) {
    std::string_view piece = pieces.ends.empty() ? text : pieces[i];
    if (pre_tokenizer.splitter) {
      pre_tokenizer.splitter->split(piece, begin);
      continue;
    }
    for (size_t length = 0; !piece.empty(); piece.remove_prefix(length)) {
      length = vocabulary.model.first_word(piece);
      begin(piece.substr(0, length));
    }
  }
  for (size_t i = begun - std::min(begun, ring.size()); i < begun; ++i) finish(ring[i % ring.size()], out);
}

// Flattened, since GCC stops inlining in a unit as large as this folder.
[[gnu::flatten]] void Encoder::finish(const Lookup& lookup, std::vector<Token>& out) {
  const auto& [piece, key, place] = lookup;
  Word& word = *place;
  const bool fits = piece.size() < kKeyBytes;
  if (fits && word.key[0] == key[0] && word.key[1] == key[1]) {
    for (size_t i = 0; i < word.ids.size() && word.ids[i] != kNoToken; ++i) out.push_back(word.ids[i]);
    return;
  }
  const auto before = std::ssize(out);
  const int64_t lacking = tokenizer_.state().vocabulary->model.encode(piece, out);
  lacking_bytes_ += lacking;
  if (!fits || lacking > 0 || std::ssize(out) - before > std::ssize(word.ids)) return;
  word.key = key;
  word.ids.fill(kNoToken);
  std::copy(out.begin() + before, out.end(), word.ids.begin());
}

size_t last_safe_cut(const Tokenizer& tokenizer, std::string_view text, size_t from) {
  if (tokenizer.is_bytes() || !tokenizer.can_encode()) return text.size();
  const Vocabulary& vocabulary = *tokenizer.state().vocabulary;
  const auto inside_added_token = [&](size_t at) {
    return std::ranges::any_of(vocabulary.added.list(), [&](const AddedToken& token) {
      const size_t start = at - std::min(at, token.content.size() - 1);
      return contains(text.substr(start, at - start + token.content.size() - 1), token.content);
    });
  };
  const bool known = has_known_cuts(vocabulary);
  const size_t lookahead = (known ? 4 : kCutContext) + vocabulary.added.longest();
  int tries = 0;
  for (size_t at = text.size() - std::min(lookahead, text.size()); at > 0 && at >= from && tries < kMaxTriedCuts;
       --at) {
    if (!always_splits_at(text, at) || inside_added_token(at)) continue;
    if (known || survives_cut(tokenizer, text, at)) return at;
    ++tries;
  }
  return 0;
}

void warn_of_lacking_bytes(const Tokenizer& tokenizer, int64_t count) {
  if (count == 0) return;
  warn("the tokenizer {} has no token for {} of the text; the ids will not decode to all of it", tokenizer.name(),
       counted(count, "byte"));
}

}  // namespace lmsmith
