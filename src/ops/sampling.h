// Choosing the next token from its logits. The method is written once, for the host and the GPU.
//
// Top-p and min-p keep a run of the likeliest tokens, and finding its end would take a sort. So a token is drawn from
// all, and then tested. If it is not kept, nor is any less likely one, and the next is drawn from those above it.
// That gives the exact distribution, usually at the first try.
#pragma once

#include <cmath>
#include <cstring>

#include "core/random.h"
#include "ir/op.h"

namespace lmsmith {
namespace sampler {

constexpr int kMostListed = 20;
constexpr int32_t kNone = -1;

// What is wanted of one row. The steps come in Transformers' order: the penalty, the temperature, top-k, top-p, min-p.
struct Query {
  uint64_t seed = 0;
  uint32_t index = 0;  // of the token, among those that the seed gives
  int32_t slot = 0;
  int32_t given = 0;       // the token, or kNone to draw it
  int32_t listed = kNone;  // how many of the likeliest to list, or kNone for no log-probabilities at all
  float penalty = 1;
  float temperature = 0;
  int32_t top_k = 0;
  float top_p = 1, min_p = 0;
};

struct Answer {
  int32_t token;  // kNone if the logits are not finite
  float logprob;
  int32_t listed_ids[kMostListed];
  float listed_logprobs[kMostListed];
};

}  // namespace sampler

struct SampleTokens {
  static constexpr const char* kName = "sample_tokens";
  int64_t vocab;
  float soft_cap;
  Tensor logits;            // f32, with the vocabulary's padding
  Tensor queries, answers;  // one for each row
  Tensor seen;              // i32: for each slot, a bit for each id that the penalty is on. A drawn token joins them.

  void operands(Operands& o) { o.reads(logits, queries).writes(answers).updates(seen); }
};

namespace sampler {

// Puts all tokens in order: the likelier is higher, and of two equals the one with the lower id.
using Rank = uint64_t;
constexpr uint32_t kSignBit = 0x80000000U;

LMSMITH_HOST_DEVICE inline Rank rank_of(float logit, int id) {
  uint32_t bits = 0;
  logit += 0.0F;  // no -0
  memcpy(&bits, &logit, sizeof bits);
  const uint32_t flipped = (0 - (bits >> 31)) | kSignBit;  // all of a negative number; a branch would be a coin toss
  return Rank{bits ^ flipped} << 32 | ~static_cast<uint32_t>(id);
}
LMSMITH_HOST_DEVICE inline int id_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

constexpr int kParts = 32;
struct PartSums {
  const float* of;

  LMSMITH_HOST_DEVICE float total() const {
    float sum = 0;
    for (int part = 0; part < kParts; ++part) sum += of[part];
    return sum;
  }
};

// A `Sweep` goes over one row. It calls `f(id, logit)`, and offers
//   float at(id)
//   Rank highest(f), Rank kth_highest(k, f)
//   PartSums sums(first, end, part_size, f)      of exp(f), which last until its next call
//   bool leads()                                 true in one of the threads that share it
//   void wait()                                  for all of them

template <class Sweep, class LogWeight>
LMSMITH_HOST_DEVICE float total_of(Sweep& sweep, int vocab, const LogWeight& log_weight) {
  return sweep.sums(0, vocab, (vocab + kParts - 1) / kParts, log_weight).total();
}

// The id at which the running sum of the weights passes `share` of their total.
struct Located {
  int id;
  float total;
};
template <class Sweep, class LogWeight>
LMSMITH_HOST_DEVICE Located locate(Sweep& sweep, int vocab, float share, const LogWeight& log_weight) {
  Located found{0, 0};
  for (int end = vocab; end - found.id > 1 || found.total == 0;) {
    const int size = (end - found.id + kParts - 1) / kParts;
    const PartSums sums = sweep.sums(found.id, end, size, log_weight);
    const float total = sums.total();
    if (found.total == 0) found.total = total;
    int chosen = 0;
    float left = share * total;
    for (int part = 0; part < kParts; ++part) {
      if (left >= 0 && sums.of[part] > 0) {
        chosen = part;
        share = left;
      }
      left -= sums.of[part];
    }
    share /= sums.of[chosen];
    found.id += chosen * size;
    end = found.id + size < end ? found.id + size : end;
  }
  return found;
}

struct Problem {
  int vocab;
  float soft_cap;
  const Query* queries;
  Answer* answers;
  uint32_t* seen;
  int64_t seen_words;

  explicit Problem(const SampleTokens& op)
      : vocab(static_cast<int>(op.vocab)),
        soft_cap(op.soft_cap),
        queries(op.queries.data<Query>()),
        answers(op.answers.data<Answer>()),
        seen(op.seen.data<uint32_t>()),
        seen_words(op.seen.cols) {}

  LMSMITH_HOST_DEVICE float capped(float logit) const {
    return soft_cap == 0 ? logit : soft_cap * tanhf(logit / soft_cap);
  }
};

// The likeliest token, or kNone if any logit is not finite.
template <class Sweep, class Logit>
LMSMITH_HOST_DEVICE int likeliest(Sweep& sweep, const Logit& logit) {
  constexpr Rank kBad = ~Rank{0};
  const Rank best =
      sweep.highest([&](int id, float x) { return fabsf(x) < INFINITY ? rank_of(logit(id, x), id) : kBad; });
  return best == kBad ? kNone : id_of(best);
}

template <class Sweep, class Logit>
LMSMITH_HOST_DEVICE int draw(Sweep& sweep, int vocab, const Query& query, const Logit& logit) {
  constexpr float kColdest = 1e-6F;  // below it a tie would be all that is left to chance
  const int best = likeliest(sweep, logit);
  if (best == kNone || query.temperature < kColdest) return best;

  const float top = logit(best, sweep.at(best));
  const float sharpness = 1 / query.temperature;
  const auto rank = [&](int id, float x) { return rank_of(logit(id, x), id); };
  const auto log_weight = [=](int id, float x) { return (logit(id, x) - top) * sharpness; };
  Rank lowest = query.top_k > 0 && query.top_k < vocab ? sweep.kth_highest(query.top_k, rank) : 0;
  const auto if_left = [&](int id, float x) {
    const float exponent = log_weight(id, x);
    return rank(id, x) >= lowest ? exponent : -INFINITY;
  };

  const auto attempt = [&](uint32_t round) {
    return locate(sweep, vocab, uniform(philox(query.seed, query.index, round, 0, 0).word[0]), if_left);
  };
  Located drawn = attempt(0);
  const float nucleus = query.top_p * drawn.total;
  for (uint32_t round = 1; drawn.id != best; ++round) {
    const float x = sweep.at(drawn.id);
    const bool likely = expf(log_weight(drawn.id, x)) >= query.min_p;
    if (likely && query.top_p >= 1) break;
    lowest = rank(drawn.id, x) + 1;
    if (likely && total_of(sweep, vocab, if_left) < nucleus) break;
    drawn = attempt(round);
  }
  return drawn.id;
}

// Returns false if the logits are not finite.
template <class Sweep>
LMSMITH_HOST_DEVICE bool list_logprobs(Sweep& sweep, const Problem& p, int token, int listed, Answer& answer) {
  int id = likeliest(sweep, [](int, float x) { return x; });
  if (id == kNone) return false;
  const float top = p.capped(sweep.at(id));
  const float log_sum = logf(total_of(sweep, p.vocab, [&](int, float x) { return p.capped(x) - top; }));
  if (sweep.leads()) answer.logprob = p.capped(sweep.at(token)) - top - log_sum;
  for (int i = 0; i < listed; ++i) {
    const Rank last = rank_of(sweep.at(id), id);
    if (i > 0)
      id = id_of(sweep.highest([&](int other, float x) { return rank_of(x, other) < last ? rank_of(x, other) : 0; }));
    if (!sweep.leads()) continue;
    answer.listed_ids[i] = id;
    answer.listed_logprobs[i] = p.capped(sweep.at(id)) - top - log_sum;
  }
  return true;
}

template <class Sweep>
LMSMITH_HOST_DEVICE void answer_row(Sweep& sweep, const Problem& p, int64_t row) {
  const Query query = p.queries[row];
  uint32_t* seen = p.seen + query.slot * p.seen_words;
  const auto adjusted = [&](int id, float x) {
    x = p.capped(x);
    if (query.penalty == 1 || (seen[id / 32] >> (id % 32) & 1) == 0) return x;
    return x > 0 ? x / query.penalty : x * query.penalty;
  };
  int token = query.given;
  if (token == kNone && query.penalty == 1 && p.soft_cap == 0) {  // the usual case gets loops of its own
    token = draw(sweep, p.vocab, query, [](int, float x) { return x; });
  } else if (token == kNone) {
    token = draw(sweep, p.vocab, query, adjusted);
    sweep.wait();
    if (token != kNone && sweep.leads()) seen[token / 32] |= 1U << (token % 32);
  }
  if (token != kNone && query.listed != kNone && !list_logprobs(sweep, p, token, query.listed, p.answers[row]))
    token = kNone;
  if (sweep.leads()) p.answers[row].token = token;
}

}  // namespace sampler
}  // namespace lmsmith
