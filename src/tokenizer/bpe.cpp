#include "tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <queue>

namespace lmsmith {
namespace {

constexpr size_t kShortPiece = 64;
constexpr size_t kFirstWindow = 4096;
constexpr size_t kFilterBits = size_t{1} << 20;

uint64_t pack(int32_t high, int32_t low) {
  return uint64_t{static_cast<uint32_t>(high)} << 32 | static_cast<uint32_t>(low);
}

size_t hash_of(uint64_t pair) { return pair * 0x9E3779B97F4A7C15 >> 36; }

}  // namespace

Bpe::Bpe(std::vector<Merge> merges)
    : merges_(std::move(merges)), slots_(std::bit_ceil(2 * merges_.size() + 1)), may_merge_(kFilterBits) {
  for (int32_t rank = 0; const Merge& merge : merges_) {
    const uint64_t pair = pack(merge.left, merge.right);
    slots_[slot_of(pair)] = {pair, pack(rank++, merge.result)};
    may_merge_[hash_of(pair) % kFilterBits] = true;
  }
}

size_t Bpe::slot_of(uint64_t pair) const {
  const size_t mask = slots_.size() - 1;
  size_t i = hash_of(pair) & mask;
  while (slots_[i].rule != kNoRule && slots_[i].pair != pair) i = (i + 1) & mask;
  return i;
}

inline Bpe::Rule Bpe::rule_for(Token left, Token right) const {
  const uint64_t pair = pack(left, right);
  return may_merge_[hash_of(pair) % kFilterBits] ? slots_[slot_of(pair)].rule : kNoRule;
}

void Bpe::merge(std::vector<Token>& ids, size_t first) const {
  if (const size_t count = ids.size() - first; count <= kShortPiece) {
    ids.resize(first + merge_short(ids.data() + first, static_cast<int>(count)));
    return;
  }
  const std::vector<Token> piece(ids.data() + first, ids.data() + ids.size());
  ids.resize(first);
  for (size_t window = kFirstWindow; !merge_in_windows(piece, window, ids); window *= 4) ids.resize(first);
}

int Bpe::merge_short(Token* ids, int count) const {
  Rule rules[kShortPiece];  // for each id with the next
  for (int i = 0; i + 1 < count; ++i) rules[i] = rule_for(ids[i], ids[i + 1]);
  while (count > 1) {
    const auto best = static_cast<int>(std::min_element(rules, rules + count - 1) - rules);
    if (rules[best] == kNoRule) break;
    ids[best] = static_cast<Token>(rules[best]);
    --count;
    for (int i = best + 1; i < count; ++i) ids[i] = ids[i + 1];
    for (int i = best + 1; i + 1 < count; ++i) rules[i] = rules[i + 1];
    if (best > 0) rules[best - 1] = rule_for(ids[best - 1], ids[best]);
    if (best + 1 < count) rules[best] = rule_for(ids[best], ids[best + 1]);
  }
  return count;
}

// A list of tokens is the encoding of its text exactly if each two neighbours are the encoding of theirs. So a window's
// tokens are kept up to a quarter from its end, and the next window, which starts there, joins on if it opens with the
// token that came next. Returns false if it does not, which takes a merge that reaches further than that quarter.
bool Bpe::merge_in_windows(std::span<const Token> piece, size_t window, std::vector<Token>& out) const {
  for (Token expected = kNoToken; !piece.empty();) {
    const std::vector<Symbol> symbols = merge_with_heap(piece.first(std::min(window, piece.size())));
    if (expected != kNoToken && symbols[0].id != expected) return false;
    const size_t keep = piece.size() <= window ? piece.size() : window - window / 4;
    size_t at = 0;
    for (; at < keep; at = symbols[at].next) out.push_back(symbols[at].id);
    if (at == piece.size()) break;
    if (at == symbols.size()) return false;
    expected = symbols[at].id;
    piece = piece.subspan(at);
  }
  return true;
}

// A symbol for each id. Those that start a token are linked, from the first.
std::vector<Bpe::Symbol> Bpe::merge_with_heap(std::span<const Token> ids) const {
  const auto size = static_cast<int32_t>(ids.size());
  std::vector<Symbol> symbols(size);
  for (int32_t i = 0; i < size; ++i) symbols[i] = {ids[i], i - 1, i + 1};

  using Candidate = std::pair<Rule, int32_t>;  // and its position
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto rule_at = [&](int32_t i) {
    return i < 0 || symbols[i].next == size ? kNoRule : rule_for(symbols[i].id, symbols[symbols[i].next].id);
  };
  const auto offer = [&](int32_t i) {
    if (const Rule rule = rule_at(i); rule != kNoRule) candidates.emplace(rule, i);
  };
  for (int32_t i = 0; i < size; ++i) offer(i);

  while (!candidates.empty()) {
    const auto [rule, i] = candidates.top();
    candidates.pop();
    if (symbols[i].id == kNoToken || rule_at(i) != rule) continue;  // overtaken by another merge
    Symbol& right = symbols[symbols[i].next];
    symbols[i].id = static_cast<Token>(rule);
    symbols[i].next = right.next;
    right.id = kNoToken;
    if (right.next < size) symbols[right.next].previous = i;
    offer(symbols[i].previous);
    offer(i);
  }
  return symbols;
}

}  // namespace lmsmith
