#include "tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <queue>

namespace lmsmith {
namespace {

constexpr size_t kShortPiece = 64;
constexpr size_t kFirstWindow = 4096;

uint64_t pack(int32_t high, int32_t low) {
  return uint64_t{static_cast<uint32_t>(high)} << 32 | static_cast<uint32_t>(low);
}

}  // namespace

Bpe::Bpe(const ByteIds& byte_ids, std::vector<Merge> merges)
    : byte_ids_(byte_ids), merges_(std::move(merges)), slots_(std::bit_ceil(2 * merges_.size() + 1)) {
  for (int32_t rank = 0; const Merge& merge : merges_)
    slots_[slot_of(merge.left, merge.right)] = {pack(merge.left, merge.right), rank++};
  for (const Token left : byte_ids_) {
    for (const Token right : byte_ids_) byte_pair_ranks_.push_back(rank_of(left, right));
  }
}

size_t Bpe::slot_of(Token left, Token right) const {
  const uint64_t pair = pack(left, right);
  const size_t mask = slots_.size() - 1;
  size_t i = (pair * 0x9E3779B97F4A7C15 >> 38) & mask;
  while (slots_[i].rank != kNoRank && slots_[i].pair != pair) i = (i + 1) & mask;
  return i;
}

void Bpe::encode(std::string_view piece, std::vector<Token>& out) const {
  if (piece.size() <= kShortPiece) {
    encode_short(piece, out);
    return;
  }
  std::string known(piece);
  std::erase_if(known, [&](uint8_t byte) { return byte_ids_[byte] == kNoToken; });
  const size_t before = out.size();
  for (size_t window = kFirstWindow; !encode_in_windows(known, window, out); window *= 4) out.resize(before);
}

void Bpe::encode_short(std::string_view piece, std::vector<Token>& out) const {
  Token ids[kShortPiece];
  int32_t ranks[kShortPiece];  // of each id with the next
  int count = 0;
  for (size_t previous = 0; const uint8_t byte : piece) {
    if (byte_ids_[byte] == kNoToken) continue;
    if (count > 0) ranks[count - 1] = byte_pair_ranks_[previous << 8 | byte];
    ids[count++] = byte_ids_[byte];
    previous = byte;
  }
  while (count > 1) {
    const auto best = static_cast<int>(std::min_element(ranks, ranks + count - 1) - ranks);
    if (ranks[best] == kNoRank) break;
    ids[best] = merges_[ranks[best]].result;
    --count;
    for (int i = best + 1; i < count; ++i) ids[i] = ids[i + 1];
    for (int i = best + 1; i + 1 < count; ++i) ranks[i] = ranks[i + 1];
    if (best > 0) ranks[best - 1] = rank_of(ids[best - 1], ids[best]);
    if (best + 1 < count) ranks[best] = rank_of(ids[best], ids[best + 1]);
  }
  out.insert(out.end(), ids, ids + count);
}

// A list of tokens is the encoding of its text exactly if each two neighbours are the encoding of theirs. So a window's
// tokens are kept up to a quarter from its end, and the next window, which starts there, joins on if it opens with the
// token that came next. Returns false if it does not, which takes a merge that reaches further than that quarter.
bool Bpe::encode_in_windows(std::string_view piece, size_t window, std::vector<Token>& out) const {
  for (Token expected = kNoToken; !piece.empty();) {
    const std::vector<Symbol> symbols = merge_with_heap(piece.substr(0, window));
    if (expected != kNoToken && symbols[0].id != expected) return false;
    const size_t keep = piece.size() <= window ? piece.size() : window - window / 4;
    size_t at = 0;
    for (; at < keep; at = symbols[at].next) out.push_back(symbols[at].id);
    if (at == piece.size()) break;
    if (at == symbols.size()) return false;
    expected = symbols[at].id;
    piece.remove_prefix(at);
  }
  return true;
}

// A symbol for each byte. Those that start a token are linked, from the first.
std::vector<Bpe::Symbol> Bpe::merge_with_heap(std::string_view text) const {
  const auto size = static_cast<int32_t>(text.size());
  std::vector<Symbol> symbols(size);
  for (int32_t i = 0; i < size; ++i) symbols[i] = {byte_ids_[static_cast<uint8_t>(text[i])], i - 1, i + 1};

  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> candidates;  // rank, then position
  const auto rank_at = [&](int32_t i) {
    return i < 0 || symbols[i].next == size ? kNoRank : rank_of(symbols[i].id, symbols[symbols[i].next].id);
  };
  const auto offer = [&](int32_t i) {
    if (const int32_t rank = rank_at(i); rank != kNoRank) candidates.push(pack(rank, i));
  };
  for (int32_t i = 0; i < size; ++i) offer(i);

  while (!candidates.empty()) {
    const auto rank = static_cast<int32_t>(candidates.top() >> 32);
    const auto i = static_cast<int32_t>(candidates.top());
    candidates.pop();
    if (symbols[i].id == kNoToken || rank_at(i) != rank) continue;  // overtaken by another merge
    Symbol& right = symbols[symbols[i].next];
    symbols[i].id = merges_[rank].result;
    symbols[i].next = right.next;
    right.id = kNoToken;
    if (right.next < size) symbols[right.next].previous = i;
    offer(symbols[i].previous);
    offer(i);
  }
  return symbols;
}

}  // namespace lmsmith
