// The innermost matrix product, on floats that are already in a cache.
#pragma once

#include <array>

#include "backends/cpu/simd.h"
#include "backends/cpu/units.h"

namespace lmsmith::cpu {

// The sums of one tile fill three quarters of the registers.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = kLanes == 16 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kAmxSquare = 32;

// Memory that will be needed soon. A product fetches it a line at a time between its multiplications, which hides the
// wait that a burst of prefetches would still have.
class Lookahead {
 public:
  // What is left of a block: the lines from `next` to `end`, and then `rows` more rows.
  struct Run {
    const std::byte* next = nullptr;
    const std::byte* end = nullptr;
    int64_t rows = 0, gap = 0, stride = 0;
  };

  void add(Matrix block, int64_t rows, int64_t cols) {
    if (!block || rows <= 0 || cols <= 0) return;
    const int64_t bytes = round_up(cols * block.start.element_bytes(), kCacheLine);
    const int64_t stride = block.stride * block.start.element_bytes();
    const std::byte* first = block.start.bytes();
    blocks_[count_++] = stride == bytes ? Run{first, first + rows * bytes}
                                        : Run{first, first + bytes, rows - 1, stride - bytes, stride};
  }

  HWY_INLINE void fetch_line(Run& run) {
    if (run.next == run.end) {
      if (run.rows > 0) {
        --run.rows;
        run.next += run.gap;
        run.end += run.stride;
      } else if (current_ < count_) {
        run = blocks_[current_++];
      } else {
        return;
      }
    }
    __builtin_prefetch(run.next, 0, 2);
    run.next += kCacheLine;
  }

  Run run;  // a tile works on a copy, which can stay in registers

 private:
  std::array<Run, 8> blocks_;
  int count_ = 0;
  int current_ = 0;
};

// c[rows, cols] = scale * a b + bias + addend_scale * addend. Rows of `b`, `c`, `bias` and `addend` are read and
// written in whole vectors.
struct Product {
  int64_t rows, cols, depth;
  const float* a;  // element (i, p) is at i * a_row + p * a_step
  int64_t a_row, a_step;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t b_panel = kTileColumns;  // from one tile's columns of `b` to the next's
  float scale = 1;
  const float* bias = nullptr;
  const float* addend = nullptr;  // with the stride of `c`, and it may be `c`
  float addend_scale = 1;
  // With bf16 units, `a` and `b` hold pairs. AMX works in whole squares, and can only store to `c` or add to it.
  Units units = Units::fp32;
};

void multiply(const Product& product, Lookahead& ahead);
void multiply(const Product& product);

// A second, on this thread, with nothing to wait for.
double measure_tile_flops(Units units);

}  // namespace lmsmith::cpu
