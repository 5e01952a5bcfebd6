// The normalizer: it rewrites the text between added tokens before that is split.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/pattern.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

struct Normalizer {
  struct Step {
    enum class Kind : uint8_t { nfc, nfd, nfkc, nfkd, lowercase, strip_left, strip_right, prepend, replace };

    Kind kind;
    std::string content;  // what is prepended, or put in place of the pattern
    Pattern pattern;
  };

  std::vector<Step> steps;

  std::string apply(std::string_view text, Place place) const;
};

}  // namespace lmsmith
