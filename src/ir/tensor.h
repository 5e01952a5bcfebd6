// The one kind of value that ops read and write.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace lmsmith {

// A dense, row-major matrix inside one of a program's buffers. An optional operand that is absent has no buffer.
struct Tensor {
  int32_t buffer = -1;
  DType dtype = DType::f32;
  int64_t offset = 0;  // in bytes
  int64_t rows = 0;
  int64_t cols = 0;
  std::byte* address = nullptr;  // on the device; set once the program has its memory

  explicit operator bool() const { return buffer >= 0; }
  int64_t size() const { return rows * cols; }
  int64_t bytes() const { return size() * size_of(dtype); }

  template <class T = void>
  T* data() const {
    return static_cast<T*>(static_cast<void*>(address));
  }

  // A `new_rows` x `new_cols` matrix that starts at element `first` of this one.
  Tensor view(int64_t first, int64_t new_rows, int64_t new_cols) const {
    if (buffer < 0) return {};
    const int64_t skipped = first * size_of(dtype);
    return {buffer, dtype, offset + skipped, new_rows, new_cols, address == nullptr ? nullptr : address + skipped};
  }
  Tensor slice(int64_t first, int64_t count) const { return view(first, 1, count); }
  Tensor slice_rows(int64_t first, int64_t count) const { return view(first * cols, count, cols); }
  Tensor reshape(int64_t new_rows, int64_t new_cols) const { return view(0, new_rows, new_cols); }

  // The same shape and type with no memory: an output that a fused kernel computes but need not store.
  Tensor discarded() const { return {-1, dtype, 0, rows, cols, nullptr}; }

  bool overlaps(const Tensor& other) const {
    return buffer >= 0 && buffer == other.buffer && offset < other.offset + other.bytes() &&
           other.offset < offset + bytes();
  }
  bool operator==(const Tensor& other) const {
    return buffer == other.buffer && offset == other.offset && rows == other.rows && cols == other.cols &&
           dtype == other.dtype;
  }
  bool operator!=(const Tensor& other) const { return !(*this == other); }
};

// An fp32 result, such as a parameter's gradient, that is either stored or added to what is there.
struct Total {
  Tensor tensor;
  bool accumulate = false;

  explicit operator bool() const { return static_cast<bool>(tensor); }
};

}  // namespace lmsmith
