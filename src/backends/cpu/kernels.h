// What the CPU's kernels are given, and the table that they join.
#pragma once

#include "backends/cpu/pool.h"
#include "backends/cpu/simd.h"
#include "backends/cpu/units.h"
#include "runtime/kernel_table.h"

namespace lmsmith::cpu {

// The floats that a kernel wants beside its operands.
struct Scratch {
  int64_t per_thread = 0;
  int64_t per_part = 0;  // for each of `most_parts`
  int64_t shared = 0;
};

// A run of rows or elements. How the work is cut depends on its size and the number of threads alone.
struct Part {
  int64_t index, begin, end;
  int thread;

  int64_t size() const { return end - begin; }
};

constexpr int64_t most_parts(int threads) { return threads == 1 ? 1 : 4 * int64_t{threads}; }

constexpr int64_t kWorkspaceFloats = 512 * kKiB;

struct Context {
  Context(int threads, Units for_bf16) : pool(threads), bf16_units(for_bf16) {}

  Units units_for(DType type) const { return type == DType::bf16 ? bf16_units : Units::fp32; }

  // This op's Scratch, aligned for vectors.
  float* of_thread(int thread) const { return scratch + thread * wanted.per_thread; }
  float* of_part(int64_t part) const { return of_thread(pool.threads()) + part * wanted.per_part; }
  // A matrix in its shared part, after `before`.
  Tensor shared(DType type, int64_t rows, int64_t cols, const Tensor& before = {}) const;
  // kWorkspaceFloats that are the same for every op, and so stay in the thread's cache.
  float* workspace(int thread) const { return workspaces + thread * kWorkspaceFloats; }

  // Calls body(Part) over `count` items that touch `elements` each. Returns the number of parts.
  template <class Body>
  int64_t split(int64_t count, int64_t elements, const Body& body) {
    constexpr int64_t kWorthAThread = 8 * kKiB;
    const int64_t parts =
        std::clamp<int64_t>(std::min(count, count * elements / kWorthAThread), 1, most_parts(pool.threads()));
    pool.run(parts, [&](int64_t i, int thread) { body(Part{i, count * i / parts, count * (i + 1) / parts, thread}); });
    return parts;
  }

  // The same over the elements of a flat array, cut between cache lines.
  template <class Body>
  int64_t split(int64_t size, const Body& body) {
    return split(ceil_div(size, kCacheLine), kCacheLine, [&](Part part) {
      body(Part{part.index, part.begin * kCacheLine, std::min(part.end * kCacheLine, size), part.thread});
    });
  }

  // Adds up, in order, what the first `parts` parts left at `offset` in their scratch.
  void gather(int64_t parts, int64_t offset, const Total& total) const;

  Pool pool;
  Units bf16_units;
  float* workspaces = nullptr;
  float* scratch = nullptr;
  Scratch wanted;
};

class Kernels : public KernelTable<Context> {
 public:
  using KernelTable::add;

  template <class T>
  void add(void (*kernel)(const T&, Context&), Scratch (*scratch)(const T&)) {
    add(kernel);
    scratch_[T::kName] = [scratch](const Op& op) { return scratch(*op.as<T>()); };
  }

  Scratch scratch_for(const Op& op) const;

 private:
  std::map<std::string, std::function<Scratch(const Op&)>, std::less<>> scratch_;
};

// Each in the file of its name.
void add_adapter_kernels(Kernels& kernels);
void add_attention_kernels(Kernels& kernels);
void add_decoding_kernels(Kernels& kernels);
void add_elementwise_kernels(Kernels& kernels);
void add_embed_kernels(Kernels& kernels);
void add_fp8_kernels(Kernels& kernels);
void add_loss_kernels(Kernels& kernels);
void add_low_bit_kernels(Kernels& kernels);
void add_matmul_kernels(Kernels& kernels);
void add_norm_kernels(Kernels& kernels);
void add_rotary_kernels(Kernels& kernels);
void add_rwkv_kernels(Kernels& kernels);
void add_sparse_attention_kernels(Kernels& kernels);
void add_update_kernels(Kernels& kernels);

}  // namespace lmsmith::cpu
