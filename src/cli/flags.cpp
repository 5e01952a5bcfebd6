#include "cli/flags.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "cli/command.h"
#include "core/fail.h"

namespace lmsmith {
namespace {

using Flag = Flags::Flag;

bool positional(const Flag& flag) { return !flag.name.starts_with('-'); }

std::string usage_of(const Flag& flag) {
  return flag.name + (flag.value_name.empty() ? "" : " " + flag.value_name) + (flag.many ? "..." : "");
}

std::string help_text(const Command& command, const std::vector<Flag>& flags) {
  std::string usage = fmt::format("lmsmith {}", command.name);
  std::vector<std::pair<std::string, std::string>> sections;
  for (const Flag& flag : flags) {
    if (flag.is_hidden) continue;
    if (flag.is_required) usage += " " + usage_of(flag);
    if (!flag.is_required && positional(flag)) usage += " [" + usage_of(flag) + "]";
    auto section = std::ranges::find(sections, flag.heading, &std::pair<std::string, std::string>::first);
    if (section == sections.end()) section = sections.emplace(section, flag.heading, "");
    section->second += fmt::format("  {:<24} {}\n", usage_of(flag), flag.help);
  }
  std::string text = fmt::format("{}\n\nUsage: {} [options]\n", command.summary, usage);
  for (const auto& [heading, lines] : sections) text += fmt::format("\n{}:\n{}", heading, lines);
  text += "\nExample:\n  ";
  for (const char c : std::string_view(command.example)) text += c == '\n' ? "\n  " : std::string(1, c);
  return text + "\n";
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

std::string suggestion(std::string_view unknown, const std::vector<Flag>& flags) {
  const Flag* best = nullptr;
  size_t least = 3;
  for (const Flag& flag : flags) {
    if (flag.is_hidden || positional(flag)) continue;
    const size_t distance = unknown.starts_with(flag.name) ? 2 : edit_distance(unknown, flag.name);
    if (distance < least) std::tie(best, least) = std::pair(&flag, distance);
  }
  return best == nullptr ? "" : fmt::format(" (did you mean {}?)", best->name);
}

CLI::Option* add_to(CLI::App& app, const Flag& flag) {
  if (!positional(flag) && flag.value_name.empty()) return app.add_flag(flag.name)->disable_flag_override();
  CLI::Option* option = app.add_option(flag.name)->type_name(flag.value_name);
  // A later value replaces an earlier one, so that a script's flags can be overridden.
  return flag.many ? option->expected(1, -1)->allow_extra_args()->take_all() : option->take_last();
}

// CLI11 reads a value in square brackets, such as the token [INST], as a list. No argument can hold a NUL of its own.
std::string shielded(const std::string& argument) { return argument.ends_with(']') ? argument + '\0' : argument; }
std::string unshielded(const std::string& argument) { return argument.substr(0, argument.find('\0')); }

template <class T>
bool parse_whole(std::string_view text, T& value) {
  const auto [end, status] = std::from_chars(text.begin(), text.end(), value);
  return status == std::errc() && end == text.end();
}

}  // namespace

int64_t parse_integer(std::string_view text, std::string_view flag, int64_t lowest, int64_t highest) {
  int64_t value = 0;
  if (!parse_whole(text, value)) {
    const size_t suffix = text.empty() ? std::string_view::npos : std::string_view("KkMmBb").find(text.back());
    const bool scaled = suffix != std::string_view::npos;
    double number = 0;
    const bool read = parse_whole(text.substr(0, text.size() - (scaled ? 1 : 0)), number);
    if (scaled) number *= std::pow(1000, (suffix >> 1) + 1);
    if (!read || !(std::abs(number) < 0x1p62) || std::abs(number - std::round(number)) > 1e-6) {
      refuse("{} takes a whole number, such as 100 or 10M, not '{}'", flag, text);
    }
    value = std::llround(number);
  }
  if (value < lowest || value > highest) refuse("{} must be from {} to {}, not {}", flag, lowest, highest, text);
  return value;
}

double parse_number(std::string_view text, std::string_view flag) {
  double value = 0;
  if (!parse_whole(text, value) || !std::isfinite(value)) {
    refuse("{} takes a number, such as 0.5 or 3e-4, not '{}'", flag, text);
  }
  return value;
}

Flag& Flags::declare(std::string_view usage, std::string help) {
  const size_t space = std::min(usage.find(' '), usage.size());
  return flags_.emplace_back(Flag{.name = std::string(usage.substr(0, space)),
                                  .value_name = std::string(usage.substr(std::min(space + 1, usage.size()))),
                                  .help = std::move(help),
                                  .heading = heading_});
}

void Flags::parse() {
  const std::string remedy = fmt::format("see `lmsmith {} --help`", command_.name);
  CLI::App app;
  app.allow_extras();
  std::vector<const CLI::Option*> options;
  options.reserve(flags_.size());
  for (const Flag& flag : flags_) options.push_back(add_to(app, flag));
  std::vector<std::string> reversed;
  std::transform(arguments_.rbegin(), arguments_.rend(), std::back_inserter(reversed), shielded);
  try {
    app.parse(std::move(reversed));
  } catch (const CLI::CallForHelp&) {
    print_result(help_text(command_, flags_));
    throw HelpShown();
  } catch (const CLI::ParseError& error) {
    refuse("{}; {}", error.what(), remedy);
  }
  for (const std::string& left_over : app.remaining()) {
    const std::string extra = unshielded(left_over);
    if (extra == "--") continue;
    if (!extra.starts_with('-')) refuse("unexpected argument '{}'; {}", extra, remedy);
    refuse("unknown flag {}{}; {}", extra, suggestion(extra, flags_), remedy);
  }
  for (size_t i = 0; i < flags_.size(); ++i) {
    const Flag& flag = flags_[i];
    if (flag.is_required && options[i]->empty()) refuse("{} is required; {}", usage_of(flag), remedy);
    for (const std::string& text : options[i]->results()) flag.set(unshielded(text));
  }
}

}  // namespace lmsmith
