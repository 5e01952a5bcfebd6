// The pre-tokenizer: it cuts text into the pieces that merges never cross.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/pattern.h"
#include "tokenizer/splitter.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

// SentencePiece's stand-in for a space.
constexpr std::string_view kMetaspace = "▁";

// Pieces of text, end to end.
struct TextPieces {
  std::string text;
  std::vector<size_t> ends;

  // Ends a piece after what has been appended to `text`, if that is anything.
  void close() {
    if (text.size() > (ends.empty() ? 0 : ends.back())) ends.push_back(text.size());
  }
  std::string_view operator[](size_t i) const {
    const size_t begin = i == 0 ? 0 : ends[i - 1];
    return std::string_view(text).substr(begin, ends[i] - begin);
  }
};

struct PreTokenizer {
  // What becomes of a pattern's matches; Hugging Face's SplitDelimiterBehavior.
  enum class Behavior : uint8_t { removed, isolated, merged_with_previous, merged_with_next, contiguous };
  // Which pieces get a leading space if they have none.
  enum class Prefix : uint8_t { never, first, always };

  // Applies to each piece that the step before has left.
  struct Step {
    enum class Kind : uint8_t { split, spaces };

    Kind kind;
    Pattern pattern;  // a split's, like the next two
    Behavior behavior = Behavior::isolated;
    bool invert = false;
    std::string space;  // what `spaces` writes for each space
    Prefix prefix = Prefix::never;

    // For a pattern that matches all of any text, to remove what does not match is to isolate what does.
    bool isolates() const {
      return kind == Kind::split && behavior == (invert ? Behavior::removed : Behavior::isolated);
    }
  };

  std::vector<Step> steps;
  std::optional<Splitter> splitter;  // comes last, in place of the steps that it matches faster

  TextPieces apply_steps(std::string_view text, Place place) const;
};

}  // namespace lmsmith
