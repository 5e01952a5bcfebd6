// Attention over the paged KV cache, and sampling.
#include "ops/decoding.h"

#include "backends/cpu/attention.h"
#include "backends/cpu/functions.h"
#include "backends/cpu/kernels.h"
#include "ops/host_sweep.h"
#include "ops/sparse_attention.h"

namespace lmsmith::cpu {
namespace {

// One query head of one sequence, and the keys that it reads.
class PagedHead {
 public:
  PagedHead(const PagedAttention& op, int64_t task)
      : op_(op),
        slots_(op.slots.view()),
        sequence_(task / op.heads.queries),
        size_(op.heads.size),
        width_(op.heads.keys * size_),
        column_(task % op.heads.queries / (op.heads.queries / op.heads.keys) * size_),
        queries_(Matrix(op.qkv).from(sequence_ * slots_.length, task % op.heads.queries * size_)),
        out_(Matrix(op.out).from(sequence_ * slots_.length, task % op.heads.queries * size_)) {}

  static bool in_groups(const PagedAttention& op) { return op.slots.length() > 4 && !op.means; }

  static Scratch scratch(const PagedAttention& op) {
    const int64_t padded = padded_size(op.heads);
    if (!in_groups(op)) return {2 * padded + kPage};
    const int64_t positions = std::min(op.slots.page_table.cols * kPage, op.heads.reach() + op.slots.length());
    return {2 * positions * padded + floats_to_attend(op.heads, positions)};
  }

  void attend(float* scratch) const {
    if (in_groups(op_)) return attend_to_copies(scratch);
    for (int t = 0; t < slots_.length; ++t) attend_in_place(t, scratch);
  }

 private:
  // The keys from `first` to the end of its page, or up to `end`.
  struct Run {
    Matrix keys;
    int count;
  };
  Run run_from(int first, int end) const {
    return {Matrix(op_.cache).from(slots_.cache_row(sequence_, first), column_),
            std::min(kPage - first % kPage, end - first)};
  }

  void attend_to_copies(float* keys) const {
    const int64_t padded = padded_size(op_.heads);
    const int start = slots_.start(sequence_);
    const int end = start + slots_.length;
    const auto lowest = static_cast<int>(op_.heads.first_key(start));
    float* values = keys + (end - lowest) * padded;
    for (int first = lowest; first < end;) {
      const Run run = run_from(first, end);
      widen(run.keys, keys + (first - lowest) * padded, padded, run.count, size_);
      widen(run.keys.from(0, width_), values + (first - lowest) * padded, padded, run.count, size_);
      first += run.count;
    }
    attend_in_groups(op_.heads, {queries_, out_, nullptr, slots_.length, start - lowest, keys, values},
                     values + (end - lowest) * padded, {});
  }

  struct Softmax {
    float *query, *out, *scores;
    float top = -INFINITY, sum = 0;
  };

  void attend_in_place(int t, float* scratch) const {
    const int64_t padded = padded_size(op_.heads);
    const int end = slots_.start(sequence_) + t + 1;
    Softmax softmax{scratch, scratch + padded, scratch + 2 * padded};
    widen(queries_.from(t, 0), softmax.query, 0, 1, size_, score_scale(op_.heads));
    std::fill_n(softmax.out, padded, 0.0F);
    if (op_.means) {
      for (const int page : choose(softmax.query, (end - 1) / kPage).chunk) {
        if (page >= 0) add_run(softmax, run_from(page * kPage, end));
      }
    } else {
      for (auto first = static_cast<int>(op_.heads.first_key(end - 1)); first < end; first += kPage - first % kPage)
        add_run(softmax, run_from(first, end));
    }
    copy_rows({softmax.out, 0}, out_.from(t, 0), 1, size_, 1 / softmax.sum);
  }

  sparse::Choice choose(float* query, int own) const {
    sparse::Chooser chooser(own);
    for (int page = std::max(own - static_cast<int>(op_.reach), 0); page < own; ++page)
      chooser.offer(page, dot(query, Matrix(op_.means)[slots_.page(sequence_, page)] + column_, size_));
    return chooser.choice;
  }

  // A head's rows are too far apart for the processor to foresee.
  HWY_INLINE void fetch(Array row) const {
    for (int64_t i = 0; i < size_ * row.element_bytes(); i += kCacheLine) __builtin_prefetch(row.bytes() + i, 0, 2);
  }

  void add_run(Softmax& softmax, const Run& run) const {
    constexpr int kKeysAhead = 12;
    const Matrix values = run.keys.from(0, width_);
    for (int s = 0; s < std::min(kKeysAhead, run.count); ++s) fetch(run.keys[s]);
    float top = softmax.top;
    for (int s = 0; s < run.count; ++s) {
      if (s + kKeysAhead < run.count) fetch(run.keys[s + kKeysAhead]);
      fetch(values[s]);
      Vec products = splat(0);
      for_lanes(size_, [&, key = run.keys[s]](Lanes at)
                           LMSMITH_INLINE { products += load(softmax.query + at.first) * key[at]; });
      softmax.scores[s] = sum_of(products);
      top = std::max(top, softmax.scores[s]);
    }
    Vec sum = splat(0);
    for_lanes(run.count, [&](Lanes at) LMSMITH_INLINE {
      const Vec weights = at.only(exp(load(softmax.scores + at.first) - top));
      store(softmax.scores + at.first, weights);
      sum += weights;
    });
    const float kept = std::exp(softmax.top - top);
    softmax.top = top;
    softmax.sum = kept * softmax.sum + sum_of(sum);
    for_lanes(size_, [&](Lanes at) LMSMITH_INLINE {
      const auto term = [&](int s) LMSMITH_INLINE { return softmax.scores[s] * values[s][at]; };
      Vec mixed = kept * load(softmax.out + at.first);
      int s = 0;
      for (; s + 4 <= run.count; s += 4) mixed += (term(s) + term(s + 1)) + (term(s + 2) + term(s + 3));
      for (; s < run.count; ++s) mixed += term(s);
      store(softmax.out + at.first, mixed);
    });
  }

  const PagedAttention& op_;
  SlotView slots_;
  int64_t sequence_, size_, width_, column_;
  Matrix queries_, out_;
};

void attend_to_cache(const PagedAttention& op, Context& context) {
  const SlotView slots = op.slots.view();
  for (int64_t row = 0; row < op.qkv.rows; ++row) {
    const int64_t place = slots.cache_row(row / slots.length, slots.positions[row]);
    copy_rows(Matrix(op.qkv).from(row, op.heads.key_column()), Matrix(op.cache).from(place, 0), 1, op.cache.cols);
    if (!op.means || place % kPage != kPage - 1) continue;
    float* mean = Matrix(op.means)[place / kPage].floats();
    std::fill_n(mean, op.means.cols, 0.0F);
    for (int64_t s = place + 1 - kPage; s <= place; ++s)
      add_scaled(mean, 1.0F / kPage, Matrix(op.cache)[s], op.means.cols);
  }
  context.pool.run(op.slots.sequences() * op.heads.queries,
                   [&](int64_t task, int thread) { PagedHead(op, task).attend(context.of_thread(thread)); });
}

double sum_of_exp(std::span<float> exponents) {
  Vec sum = splat(0);
  const Array from(exponents.data());
  for_lanes(std::ssize(exponents), [&](Lanes at) LMSMITH_INLINE { sum += at.only(exp(from[at])); });
  return sum_of(sum);
}

void sample_tokens(const SampleTokens& op, Context& context) {
  context.pool.run(op.logits.rows, [&](int64_t row, int /*thread*/) { sampler::answer_on_host(op, row, sum_of_exp); });
}

}  // namespace

void add_decoding_kernels(Kernels& kernels) {
  kernels.add(attend_to_cache, PagedHead::scratch);
  kernels.add(sample_tokens);
}

}  // namespace lmsmith::cpu
