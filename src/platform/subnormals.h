// x86 takes a hundred cycles or more over a subnormal number, unless the thread flushes them to zero. Other processors
// take no longer over one than over any other, and are left as they are.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace lmsmith::os {

enum class Subnormals : bool { kept, flushed };

// Holds for this thread while it lives. <cfenv> cannot do this: MinGW's default environment leaves SSE's flags alone.
class FloatMode {
 public:
#ifdef __x86_64__
  explicit FloatMode(Subnormals subnormals) {
    _mm_setcsr(subnormals == Subnormals::flushed ? before_ | kFlush : before_ & ~kFlush);
  }
  ~FloatMode() { _mm_setcsr(before_); }
#else
  explicit FloatMode(Subnormals /*subnormals*/) {}
#endif
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

#ifdef __x86_64__
 private:
  static constexpr unsigned kFlush = 0x8040;  // results, and operands
  unsigned before_ = _mm_getcsr();
#endif
};

}  // namespace lmsmith::os
