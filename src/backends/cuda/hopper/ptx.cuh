// Hopper's instructions, as functions: mbarriers, TMA and WGMMA.
#pragma once

#include <cuda.h>

#include "backends/cuda/kernels/device.cuh"

namespace lmsmith::cuda::hopper {

constexpr int kWarpgroup = 128;
constexpr int kWarpsAGroup = kWarpgroup / kWarp;
constexpr int kSwizzleBytes = 128;  // a row of every tile in shared memory

// Shared memory is named by 32-bit addresses throughout. Swizzled tiles must start on 1024 bytes.
__device__ inline uint32_t shared_start() {
  extern __shared__ uint4 shared[];
  return (static_cast<uint32_t>(__cvta_generic_to_shared(shared)) + 1023) & ~1023U;
}

// The compiler then knows that all lanes agree, and keeps what follows from it in uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int uniform_warp() { return uniform(warp()); }

// True in one lane of a whole warp. Unlike a test of the lane's number, it lets TMA be driven in line.
__device__ inline bool elected() {
  uint32_t chosen = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(chosen));
  return chosen != 0;
}

// An mbarrier in shared memory, which counts arrivals and TMA's bytes.
struct Barrier {
  uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }
  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // At the same barrier of another block in the cluster.
  __device__ void arrive_in(int block) const {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }
  // Until the phase of this parity has ended. On a new barrier, parity 1 has.
  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Lets the tensor cores and TMA see what this thread has stored in shared memory.
__device__ inline void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Each warpgroup has a barrier of its own, counted from `first_id`.
__device__ inline void sync_warpgroup(int first_id = 1) {
  asm volatile("bar.sync %0, 128;" ::"r"(first_id + warp() / 4) : "memory");
}

// Named barriers between two warpgroups.
__device__ inline void named_barrier_sync(int id) { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
__device__ inline void named_barrier_arrive(int id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

template <int kRegisters>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// For swizzled boxes of `box_rows` rows of 32, 64 or 128 bytes. What lies outside the matrix reads as zeros, and is not
// written.
CUtensorMap tensor_map(const Tensor& matrix, int box_rows, int box_bytes = kSwizzleBytes);
// For loads that deal each 16 rows out to two groups of eight, `run` rows at a time. It takes whole sixteens.
CUtensorMap dealing_tensor_map(const Tensor& matrix, int box_rows, int run);
// For rows that are made of heads. What lies past the end of a head reads as zeros too.
CUtensorMap head_tensor_map(const Tensor& matrix, int64_t head_size, int box_rows);

__device__ inline void tma_load(uint32_t to, const CUtensorMap& map, int col, int row, Barrier arrived) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(&map), "r"(col), "r"(row), "r"(arrived.address)
      : "memory");
}

__device__ inline void tma_load_head(uint32_t to, const CUtensorMap& map, int channel, int head, int row,
                                     Barrier arrived) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(channel), "r"(head), "r"(row), "r"(arrived.address)
      : "memory");
}

// The same for what is read once, and so may leave the cache first.
__device__ inline void tma_stream_head(uint32_t to, const CUtensorMap& map, int channel, int head, int row,
                                       Barrier arrived) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "  cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      "  [%0], [%1, {%2, %3, %4}], [%5], policy; }" ::"r"(to),
      "l"(&map), "r"(channel), "r"(head), "r"(row), "r"(arrived.address)
      : "memory");
}

// To the same place, and barrier, in both blocks of a cluster.
__device__ inline void tma_multicast(uint32_t to, const CUtensorMap& map, int col, int row, Barrier arrived) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(arrived.address), "h"(uint16_t{3})
      : "memory");
}

// The same two, with a dealing map.
__device__ inline void tma_load_dealt(uint32_t to, const CUtensorMap& map, int col, int row, Barrier arrived) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, 0, 0, 0, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(col), "r"(row >> 4), "r"(arrived.address)
      : "memory");
}
__device__ inline void tma_multicast_dealt(uint32_t to, const CUtensorMap& map, int col, int row, Barrier arrived) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, 0, 0, 0, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(col), "r"(row >> 4), "r"(arrived.address), "h"(uint16_t{3})
      : "memory");
}

__device__ inline void tma_store(const CUtensorMap& map, int col, int row, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(col),
               "r"(row), "r"(from)
               : "memory");
}
// Until this thread's stores have read their shared memory.
__device__ inline void await_store_reads() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

__device__ inline void load_bytes(uint32_t to, const void* from, int bytes, Barrier arrived) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(arrived.address)
               : "memory");
}

__device__ inline void store_bytes(void* to, uint32_t from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}
__device__ inline void add_floats(float* to, uint32_t from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}
// Until what this thread began with those two has landed.
__device__ inline void await_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

// A count in global memory, which orders TMA's work for one block before its work for another.
__device__ inline void publish_count(int* count, int value) {
  asm volatile("fence.proxy.async.global; st.release.gpu.global.b32 [%0], %1;" ::"l"(count), "r"(value) : "memory");
}
__device__ inline void await_count(const int* count, int value) {
  for (int seen = -1; seen != value;)  // NOLINT(bugprone-infinite-loop): it cannot read PTX
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// 128 bytes that nobody will read again, so that the cache need not write them to memory.
__device__ inline void discard_line(void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

// One thread's 16 bytes, or zeros, without passing through registers.
__device__ inline void copy_async(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}
__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four words that will not be read for a long time. Under a branch, the compiler would move their making there too.
__device__ inline void store_streaming(void* to, const uint32_t* words, bool wanted) {
  asm volatile("{ .reg .pred on; setp.ne.b32 on, %5, 0; @on st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(static_cast<int>(wanted)));
}

template <class SixteenBytes = Pack<Bf16>>
__device__ SixteenBytes load_shared(uint32_t from) {
  SixteenBytes pack;
  auto& words = reinterpret_cast<uint4&>(pack);
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(from)
               : "memory");
  return pack;
}

template <class SixteenBytes>
__device__ void store_shared(uint32_t to, const SixteenBytes& pack) {
  const auto& words = reinterpret_cast<const uint4&>(pack);
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words.x), "r"(words.y), "r"(words.z),
               "r"(words.w));
}

// Four 8 x 8 matrices as the tensor cores hold them. Lane l names where row l % 8 of matrix l / 8 goes.
__device__ inline void store_matrices(uint32_t to, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

__device__ inline void store_transposed_matrices(uint32_t to, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}
__device__ inline void load_matrices(uint32_t (&words)[4], uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(from)
               : "memory");
}
__device__ inline void load_transposed_matrices(uint32_t (&words)[4], uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(from)
               : "memory");
}

__device__ inline float2 widen_pair(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
}
__device__ inline uint32_t round_pair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// The descriptor of a swizzled WGMMA operand. Groups of eight rows are `group_bytes` apart; where the summed dimension
// runs down the rows, each further 64 columns are a box `box_bytes` on.
__device__ inline uint64_t wgmma_descriptor(uint32_t start, uint32_t group_bytes = 1024, uint32_t box_bytes = 16) {
  return uint64_t{1} << 62 | uint64_t{group_bytes >> 4} << 32 | (box_bytes >> 4) << 16 | (start & 0x3ffff) >> 4;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kLeft>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeft) : "memory");
}

// Keeps the compiler from moving uses of these registers across the waits above. It does not always unroll a
// loop over a range, and the array would then lie in memory.
template <int N>
__device__ void pin(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int N>
__device__ void pin(uint32_t (&words)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

// clang-format off
#define LMSMITH_SUMS_8(d, i) \
  "+f"((d)[i]), "+f"((d)[(i) + 1]), "+f"((d)[(i) + 2]), "+f"((d)[(i) + 3]), \
  "+f"((d)[(i) + 4]), "+f"((d)[(i) + 5]), "+f"((d)[(i) + 6]), "+f"((d)[(i) + 7])
#define LMSMITH_SUMS_32(d, i) \
  LMSMITH_SUMS_8(d, i), LMSMITH_SUMS_8(d, (i) + 8), LMSMITH_SUMS_8(d, (i) + 16), LMSMITH_SUMS_8(d, (i) + 24)
#define LMSMITH_NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LMSMITH_NAMES_64 LMSMITH_NAMES_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LMSMITH_NAMES_96 LMSMITH_NAMES_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
// clang-format on

}  // namespace lmsmith::cuda::hopper
