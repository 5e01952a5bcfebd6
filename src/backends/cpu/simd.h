// Vectors of floats, and arrays of either stored type seen through them. The kernels are compiled once for each
// instruction set, so a vector's width is a constant.
#pragma once

#include <hwy/highway.h>

#include <algorithm>
#include <cstring>

#include "core/portable.h"
#include "ir/tensor.h"

#define LMSMITH_INLINE __attribute__((always_inline))

namespace lmsmith::cpu {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int64_t kCacheLine = 64;

HWY_INLINE Vec splat(float x) { return hn::Set(Floats(), x); }
HWY_INLINE Vec load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(float* to, Vec v) { hn::StoreU(v, Floats(), to); }
HWY_INLINE float sum_of(Vec v) { return hn::GetLane(hn::SumOfLanes(Floats(), v)); }
HWY_INLINE float max_of(Vec v) { return hn::GetLane(hn::MaxOfLanes(Floats(), v)); }

HWY_INLINE Vec operator+(float a, Vec b) { return splat(a) + b; }
HWY_INLINE Vec operator-(float a, Vec b) { return splat(a) - b; }
HWY_INLINE Vec operator*(float a, Vec b) { return splat(a) * b; }
HWY_INLINE Vec operator/(float a, Vec b) { return splat(a) / b; }
HWY_INLINE Vec operator-(Vec a, float b) { return a - splat(b); }

// The elements that one vector covers: fewer than kLanes only at the end of an array.
struct Lanes {
  int64_t first;
  int64_t count = kLanes;

  // `v`, with `rest` in the lanes past the end.
  HWY_INLINE Vec only(Vec v, float rest = 0) const {
    return count == kLanes ? v : hn::IfThenElse(hn::FirstN(Floats(), count), v, splat(rest));
  }
};

template <class Body>
HWY_INLINE void for_lanes(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) [[likely]] body(Lanes{i});
  if (i < size) body(Lanes{i, size - i});
}

// The start of an array of f32 or bf16; null for an absent tensor. Lanes past the end read as 0 and are not written.
class Array {
 public:
  Array() = default;
  Array(float* floats) : start_(reinterpret_cast<std::byte*>(floats)) {}  // NOLINT(google-explicit-constructor)
  Array(const Tensor& tensor)                                             // NOLINT(google-explicit-constructor)
      : start_(tensor.address), narrow_(tensor.dtype == DType::bf16) {}

  explicit operator bool() const { return start_ != nullptr; }
  bool narrow() const { return narrow_; }
  int64_t element_bytes() const { return narrow_ ? 2 : 4; }
  std::byte* bytes() const { return start_; }
  float* floats() const { return reinterpret_cast<float*>(start_); }

  HWY_INLINE Array operator+(int64_t elements) const {
    return {start_ == nullptr ? nullptr : start_ + elements * element_bytes(), narrow_};
  }

  float at(int64_t i) const { return narrow_ ? from_bf16(halves()[i]) : floats()[i]; }

  HWY_INLINE Vec operator[](Lanes lanes) const {
    if (lanes.count != kLanes) return (*this + lanes.first).load_part(lanes.count);
    if (!narrow_) [[likely]]
      return load(floats() + lanes.first);
    return hn::BitCast(Floats(),
                       hn::ShiftLeft<16>(hn::PromoteTo(Words(), hn::LoadU(Halves(), halves() + lanes.first))));
  }

  HWY_INLINE void set(Lanes lanes, Vec v) const {
    if (lanes.count != kLanes) return (*this + lanes.first).store_part(lanes.count, v);
    if (!narrow_) [[likely]]
      return store(floats() + lanes.first, v);
    hn::StoreU(rounded(v), Halves(), halves() + lanes.first);
  }

  HWY_INLINE void add(Lanes lanes, Vec v) const { set(lanes, (*this)[lanes] + v); }

 private:
  using Words = hn::Rebind<uint32_t, Floats>;
  using Halves = hn::Rebind<uint16_t, Floats>;

  Array(std::byte* start, bool narrow) : start_(start), narrow_(narrow) {}
  uint16_t* halves() const { return reinterpret_cast<uint16_t*>(start_); }

  // As `to_bf16` rounds.
  static HWY_INLINE hn::Vec<Halves> rounded(Vec v) {
    const Words words;
    const auto bits = hn::BitCast(words, v);
    const auto nearest = bits + hn::Set(words, 0x7fff) + (hn::ShiftRight<16>(bits) & hn::Set(words, 1));
    const auto kept = hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(v)), bits | hn::Set(words, 0x400000), nearest);
    return hn::DemoteTo(Halves(), hn::BitCast(hn::RebindToSigned<Words>(), hn::ShiftRight<16>(kept)));
  }

  Vec load_part(int64_t count) const;
  void store_part(int64_t count, Vec v) const;

  std::byte* start_ = nullptr;
  bool narrow_ = false;
};

// Rows of an Array.
struct Matrix {
  Array start;
  int64_t stride = 0;

  Matrix() = default;
  Matrix(Array first, int64_t row_stride) : start(first), stride(row_stride) {}
  Matrix(const Tensor& tensor) : start(tensor), stride(tensor.cols) {}  // NOLINT(google-explicit-constructor)

  explicit operator bool() const { return static_cast<bool>(start); }
  HWY_INLINE Array operator[](int64_t row) const { return start + row * stride; }
  Matrix from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
};

float dot(Array a, Array b, int64_t size);

// to += scale * from
void add_scaled(Array to, float scale, Array from, int64_t size);

// to = scale * from, in the type of `to`.
void copy_rows(Matrix from, Matrix to, int64_t rows, int64_t cols, float scale = 1);

// The same into floats, whose rows are filled up to whole vectors with zeros.
void widen(Matrix from, float* to, int64_t to_stride, int64_t rows, int64_t cols, float scale = 1);

// As `widen`, with `to` getting `cols` rows of `rows` elements.
void widen_transposed(Matrix from, float* to, int64_t to_stride, int64_t rows, int64_t cols);

}  // namespace lmsmith::cpu
