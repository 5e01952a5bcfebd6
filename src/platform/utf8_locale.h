// For C libraries that convert names to the locale's encoding, and drop those that it cannot spell.
#pragma once

#include <clocale>

namespace lmsmith::os {

// While it lives, the calling thread's characters are UTF-8.
class Utf8Locale {
 public:
  Utf8Locale() {
    static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
    before_ = uselocale(utf8);
  }
  Utf8Locale(const Utf8Locale&) = delete;
  Utf8Locale& operator=(const Utf8Locale&) = delete;
  ~Utf8Locale() { uselocale(before_); }

 private:
  locale_t before_;
};

}  // namespace lmsmith::os
