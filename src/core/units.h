// Sizes, counts and durations as people write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lmsmith {

std::string format_bytes(int64_t bytes);      // "27.3 GiB"
std::string format_count(double count);       // "124M"
std::string format_duration(double seconds);  // "3m 07s"

// "1 step", "2 steps"
std::string counted(int64_t count, std::string_view noun, std::string_view plural_ending = "s");

// "8GiB", "512 MB" or "4096". `what` names the flag in the error.
int64_t parse_bytes(std::string_view text, std::string_view what);

}  // namespace lmsmith
