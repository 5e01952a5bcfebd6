// The commonest patterns of pre-tokenizers, matched by hand because that is faster than PCRE2. Tests hold each to its
// pattern.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace lmsmith {

// As tokenizer.json spells them.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

struct Splitter {
  enum class Kind : uint8_t { gpt2, llama3, qwen2 };
  enum class Digits : uint8_t { kept, each, runs };  // how digits are cut out before the pattern applies

  Kind kind = Kind::gpt2;
  Digits digits = Digits::kept;

  static std::optional<Splitter> of(std::string_view pattern);

  template <class Visit>
  void split(std::string_view text, Visit&& visit) const {
    while (!text.empty()) {
      std::string_view segment = text.substr(0, first_segment(text));
      text.remove_prefix(segment.size());
      while (!segment.empty()) {
        const size_t length = first_piece(segment);
        visit(segment.substr(0, length));
        segment.remove_prefix(length);
      }
    }
  }

 private:
  size_t first_segment(std::string_view text) const;
  size_t first_piece(std::string_view text) const;
};

// Whether every Splitter ends a piece at `position`, and gives the same pieces for the two sides taken apart. At least
// four bytes must follow it.
bool always_splits_at(std::string_view text, size_t position);

}  // namespace lmsmith
