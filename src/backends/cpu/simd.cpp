#include "backends/cpu/simd.h"

namespace lmsmith::cpu {
namespace {

// Each round of unshuffling rotates the bits of an element's index by one place.
HWY_INLINE void transpose([[maybe_unused]] Vec (&square)[kLanes]) {
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(Floats(), square[2 * i + 1], square[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(Floats(), square[2 * i + 1], square[2 * i]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) square[i] = next[i];
  }
#endif
}

void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  Vec square[kLanes];
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) square[i] = load(from + i * from_stride);
  transpose(square);
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) store(to + i * to_stride, square[i]);
}

}  // namespace

Vec Array::load_part(int64_t count) const {
  float whole[kLanes] = {};
  std::memcpy(whole, start_, count * element_bytes());
  return Array(reinterpret_cast<std::byte*>(whole), narrow_)[Lanes{0}];
}

void Array::store_part(int64_t count, Vec v) const {
  float whole[kLanes];
  Array(reinterpret_cast<std::byte*>(whole), narrow_).set(Lanes{0}, v);
  std::memcpy(start_, whole, count * element_bytes());
}

float dot(Array a, Array b, int64_t size) {
  Vec sum = splat(0);
  for_lanes(size, [&](Lanes at) LMSMITH_INLINE { sum += a[at] * b[at]; });
  return sum_of(sum);
}

void add_scaled(Array to, float scale, Array from, int64_t size) {
  for_lanes(size, [&](Lanes at) LMSMITH_INLINE { to.add(at, scale * from[at]); });
}

void copy_rows(Matrix from, Matrix to, int64_t rows, int64_t cols, float scale) {
  for (int64_t i = 0; i < rows; ++i) {
    const Array source = from[i];
    const Array target = to[i];
    for_lanes(cols, [&](Lanes at) LMSMITH_INLINE { target.set(at, scale * source[at]); });
  }
}

void widen(Matrix from, float* to, int64_t to_stride, int64_t rows, int64_t cols, float scale) {
  for (int64_t i = 0; i < rows; ++i, to += to_stride) {
    const Array source = from[i];
    for_lanes(cols, [&](Lanes at) LMSMITH_INLINE { store(to + at.first, scale * source[at]); });
  }
}

void widen_transposed(Matrix from, float* to, int64_t to_stride, int64_t rows, int64_t cols) {
  for (int64_t i = 0; i < rows; i += kLanes) {
    const int64_t height = std::min(kLanes, rows - i);
    for (int64_t j = 0; j < cols; j += kLanes) {
      const int64_t width = std::min(kLanes, cols - j);
      float* target = to + j * to_stride + i;
      if (height == kLanes && width == kLanes && !from.start.narrow()) {
        transpose_square(from.start.floats() + i * from.stride + j, from.stride, target, to_stride);
        continue;
      }
      HWY_ALIGN float square[kLanes * kLanes];
      widen(from.from(i, j), square, kLanes, height, width);
      std::fill(square + height * kLanes, square + kLanes * kLanes, 0.0F);
      transpose_square(square, kLanes, square, kLanes);
      widen({square, kLanes}, target, to_stride, width, kLanes);
    }
  }
}

}  // namespace lmsmith::cpu
