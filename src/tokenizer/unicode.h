// The classes of characters that pre-tokenizers tell apart.
#pragma once

#include <cstdint>
#include <string_view>

namespace lmsmith {

enum class CharClass : uint8_t { other, letter, number, space };

// A character of the same general category and UTF-8 length that older libraries know too: nearly always `code` itself.
int32_t stand_in(int32_t code);

// \p{L}, \p{N} and \s as Hugging Face's regular expressions have them: Unicode 16. A negative code is `other`.
CharClass class_of(int32_t code);

// What Hugging Face's `Digits` splits at: the numbers of Unicode 17.
bool is_numeric(int32_t code);

bool is_word_character(int32_t code);  // \w
bool is_printable(int32_t code);       // as Python has it
int32_t to_lower(int32_t code);
int32_t to_upper(int32_t code);

// The start of the white space that ends at `at`, and the end of that which starts there.
size_t start_of_space(std::string_view text, size_t at);
size_t end_of_space(std::string_view text, size_t at);

}  // namespace lmsmith
