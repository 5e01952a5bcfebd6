// Sampling: see ops/sampling.h. A row is read a few times from the L2 cache, by one block, or from Hopper on by a
// cluster. Each warp hands its results to every block, so that all threads take the same way.
#include "backends/cuda/decode/cluster.cuh"
#include "backends/cuda/decode/decode.h"
#include "backends/cuda/kernels/overlap.cuh"
#include "ops/sampling.h"

namespace lmsmith::cuda {
namespace {

using namespace sampler;

constexpr int kMostThreads = 512;
constexpr int kMostWarps = kLargestCluster * kMostThreads / kWarp;
constexpr int kInFlight = 10;  // loads of one thread
constexpr int kDigitBits = 11;
constexpr int kDigits = 1 << kDigitBits;

struct Shared {
  Rank ranks[2][kMostWarps];  // sweeps take turns, so that each needs one barrier
  float slices[2][kMostWarps];
  float sums[kParts];
  int own_counts[kDigits], counts[kDigits];
  int digit, above;
};

class ClusterSweep {
 public:
  __device__ ClusterSweep(const float* logits, int vocab, Shared& shared)
      : logits_(logits), vocab_(vocab), shared_(shared) {}

  __device__ float at(int id) const { return logits_[id]; }
  __device__ static bool leads() { return thread_index() == 0; }
  __device__ static void wait() { await_cluster(); }

  template <class F>
  __device__ Rank highest(const F& f) {
    Rank best = 0;
    over_row([&](int id, float x) { best = std::max(best, f(id, x)); });
    best = warp_highest(best);
    turn_ ^= 1;
    if (lane() < cluster_blocks()) in_block(lane(), shared_).ranks[turn_][own_warp()] = best;
    wait();
    for (int i = lane(); i < warps(); i += kWarp) best = std::max(best, shared_.ranks[turn_][i]);
    return warp_highest(best);
  }

  // A radix select. It stops at a digit all of whose tokens are wanted, with a bound that lets the same ones through.
  template <class F>
  __device__ Rank kth_highest(int k, const F& f) {
    Rank prefix = 0;
    for (int known = 64, shift = 0;; known = shift) {
      shift = max(known - kDigitBits, 0);
      wait();
      for (unsigned i = threadIdx.x; i < kDigits; i += blockDim.x) shared_.own_counts[i] = shared_.counts[i] = 0;
      __syncthreads();
      over_row([&](int id, float x) {
        const Rank digit = (f(id, x) ^ prefix) >> shift;
        if (digit < (1U << (known - shift))) atomicAdd(&shared_.own_counts[digit], 1);
      });
      wait();
      for (unsigned i = threadIdx.x; i < kDigits; i += blockDim.x) {
        for (int block = 0; block < cluster_blocks(); ++block)
          shared_.counts[i] += in_block(block, shared_).own_counts[i];
      }
      wait();
      if (warp() == 0) find_digit(k);
      __syncthreads();
      prefix |= static_cast<Rank>(shared_.digit) << shift;
      k -= shared_.above;
      if (shared_.counts[shared_.digit] == k) return prefix;
    }
  }

  template <class F>
  __device__ PartSums sums(int first, int end, int part_size, const F& f) {
    if (cluster_blocks() == 1 || part_size <= kInFlight * kWarp) return sums_in_block(first, end, part_size, f);
    const int slices = max(warps() / kParts, 1);  // of a part
    turn_ ^= 1;
    for (int slice = own_warp(); slice < slices * kParts; slice += warps()) {
      const int start = first + slice % kParts * part_size;
      const float sum = warp_sum(start + slice / kParts * kWarp, min(start + part_size, end), slices * kWarp, f);
      if (lane() < cluster_blocks()) in_block(lane(), shared_).slices[turn_][slice] = sum;
    }
    wait();
    if (warp() == 0) {
      float sum = 0;
      for (int i = 0; i < slices; ++i) sum += shared_.slices[turn_][i * kParts + lane()];
      shared_.sums[lane()] = sum;
    }
    __syncthreads();
    return {shared_.sums};
  }

 private:
  static_assert(kParts == kWarp);

  __device__ static int warps() { return cluster_blocks() * warps_per_block(); }
  __device__ static int own_warp() { return static_cast<int>(thread_index() / kWarp); }

  template <class Body>
  __device__ void over(int first, int end, int step, const Body& body) const {
    for (; first < end; first += kInFlight * step) {
      float x[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) x[i] = logits_[min(first + i * step, end - 1)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * step < end) body(first + i * step, x[i]);
      }
    }
  }
  template <class Body>
  __device__ void over_row(const Body& body) const {
    over(static_cast<int>(thread_index()), vocab_, warps() * kWarp, body);
  }

  template <class F>
  __device__ float warp_sum(int first, int end, int step, const F& f) const {
    float sum = 0;
    over(first + lane(), end, step, [&](int id, float x) { sum += expf(f(id, x)); });
    return warp_reduce(sum);
  }

  // Sharing out a short range would take longer than going over it in every block.
  template <class F>
  __device__ PartSums sums_in_block(int first, int end, int part_size, const F& f) {
    __syncthreads();
    for (int part = warp(); part < kParts; part += warps_per_block()) {
      const int start = first + part * part_size;
      const float sum = warp_sum(start, min(start + part_size, end), kWarp, f);
      if (lane() == 0) shared_.sums[part] = sum;
    }
    __syncthreads();
    return {shared_.sums};
  }

  __device__ static Rank warp_highest(Rank rank) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      rank = std::max(rank, __shfl_xor_sync(kAllLanes, rank, distance));
    return rank;
  }

  // One warp finds the digit of the k-th highest, and the number of tokens with a higher one.
  __device__ void find_digit(int k) {
    constexpr int kEach = kDigits / kWarp;
    int digit = kDigits - 1 - lane() * kEach;
    int own = 0;
    for (int i = 0; i < kEach; ++i) own += shared_.counts[digit - (i + lane()) % kEach];
    int above = 0;
    for (int other = 0; other < kWarp; ++other) above += __shfl_sync(kAllLanes, own, other) * (other < lane() ? 1 : 0);
    if (above >= k || above + own < k) return;
    while (above + shared_.counts[digit] < k) above += shared_.counts[digit--];
    shared_.digit = digit;
    shared_.above = above;
  }

  const float* logits_;
  int vocab_;
  Shared& shared_;
  int turn_ = 0;
};

__global__ void __launch_bounds__(kMostThreads, 1) sample_kernel(Problem p, const float* logits, int64_t stride) {
  __shared__ Shared shared;
  await_cluster();  // a block must have started before another writes to it
  await_earlier_kernels();
  ClusterSweep sweep(logits + blockIdx.y * stride, p.vocab, shared);
  answer_row(sweep, p, blockIdx.y);
}

void sample(const SampleTokens& op, Context& context) {
  const Abilities& gpu = context.abilities;
  const int threads = fit(context, sample_kernel, kMostThreads).threads;
  unsigned blocks = gpu.capability >= 90 ? kLargestCluster : 1;
  while (blocks > 1 && (blocks * op.logits.rows > gpu.multiprocessors || op.vocab < int64_t{4} * blocks * threads))
    blocks /= 2;
  launch_early_in_clusters(context, sample_kernel, {dim3(blocks, op.logits.rows), threads}, blocks, Problem(op),
                           op.logits.data<float>(), op.logits.cols);
}

}  // namespace

void add_sampling_kernels(Kernels& kernels) { kernels.add(sample); }

}  // namespace lmsmith::cuda
