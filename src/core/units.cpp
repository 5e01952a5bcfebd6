#include "core/units.h"

#include <cctype>
#include <charconv>
#include <cmath>
#include <utility>

#include "core/fail.h"
#include "core/portable.h"

namespace lmsmith {

std::string format_bytes(int64_t bytes) {
  const auto in = [&](int64_t unit) { return static_cast<double>(bytes) / static_cast<double>(unit); };
  if (bytes >= kGiB) return fmt::format("{:.2f} GiB", in(kGiB));
  if (bytes >= kMiB) return fmt::format("{:.1f} MiB", in(kMiB));
  if (bytes >= kKiB) return fmt::format("{:.1f} KiB", in(kKiB));
  return fmt::format("{} B", bytes);
}

std::string format_count(double count) {
  for (const auto& [unit, suffix] : {std::pair{1e12, 'T'}, {1e9, 'B'}, {1e6, 'M'}, {1e3, 'k'}}) {
    if (count >= unit * 0.9995) return fmt::format("{:.3g}{}", count / unit, suffix);
  }
  return fmt::format("{:.0f}", count);
}

std::string counted(int64_t count, std::string_view noun, std::string_view plural_ending) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : plural_ending);
}

std::string format_duration(double seconds) {
  if (!std::isfinite(seconds) || seconds > 1e12) return "?";
  if (seconds < 9.95) return fmt::format("{:.1f}s", seconds);
  const int64_t s = std::llround(seconds);
  if (s < 60) return fmt::format("{}s", s);
  if (s < 3600) return fmt::format("{}m {:02}s", s / 60, s % 60);
  if (s < 86400) return fmt::format("{}h {:02}m", s / 3600, s / 60 % 60);
  return fmt::format("{}d {:02}h", s / 86400, s / 3600 % 24);
}

int64_t parse_bytes(std::string_view text, std::string_view what) {
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"", 1},     {"b", 1},      {"k", 0x1p10},   {"kib", 0x1p10}, {"kb", 1e3},   {"m", 0x1p20},   {"mib", 0x1p20},
      {"mb", 1e6}, {"g", 0x1p30}, {"gib", 0x1p30}, {"gb", 1e9},     {"t", 0x1p40}, {"tib", 0x1p40}, {"tb", 1e12}};
  double number = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), number);
  std::string suffix;
  for (const unsigned char c : text.substr(end - text.data())) {
    if (c != ' ') suffix += static_cast<char>(std::tolower(c));
  }
  for (const auto& [name, unit] : kUnits) {
    const double bytes = number * unit;
    if (status == std::errc() && suffix == name && bytes >= 1 && bytes < 0x1p62) return static_cast<int64_t>(bytes);
  }
  refuse("{} '{}' is not a size; write it like 8GiB or 512MiB", what, text);
}

}  // namespace lmsmith
