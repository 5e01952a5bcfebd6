// Declaring and parsing one command's flags. CLI11 does the work, and is slow to compile, so only flags.cpp sees it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace lmsmith {

struct Command;

// Each refuses anything else, naming `flag`. Whole numbers may be written as 1e9 or with K, M or B.
int64_t parse_integer(std::string_view text, std::string_view flag, int64_t lowest, int64_t highest);
double parse_number(std::string_view text, std::string_view flag);

class Flags {
 public:
  struct Flag {
    std::string name;        // "--out", or "MODEL" for an argument that is known by its place
    std::string value_name;  // empty for a switch
    std::string help;
    std::string heading;
    std::function<void(const std::string&)> set;
    bool many = false;
    bool is_required = false;
    bool is_hidden = false;

    void required() { is_required = true; }
    void hidden() { is_hidden = true; }
  };

  Flags(const Command& command, std::vector<std::string> arguments)
      : command_(command), arguments_(std::move(arguments)) {}

  // `usage` is as help shows it: "--out DIR", "--json" or "MODEL". `value` keeps what it holds unless the flag is
  // given. It is a bool, a number, a string or a path, an optional of one, or a vector of strings or doubles.
  template <class T>
  Flag& add(std::string_view usage, T& value, std::string help) {
    Flag& flag = declare(usage, std::move(help));
    flag.many = std::is_same_v<T, std::vector<std::string>> || std::is_same_v<T, std::vector<double>>;
    flag.set = [&value, name = flag.name](const std::string& text) { assign(value, text, name); };
    return flag;
  }

  // The heading in help of the flags that follow.
  void section(std::string heading) { heading_ = std::move(heading); }

  // Bad usage is an InputError. For --help it prints the help and throws HelpShown, which ends the program with 0.
  void parse();
  struct HelpShown : std::exception {};

  // All that follows the command's name, for a command that has a syntax of its own.
  const std::vector<std::string>& arguments() const { return arguments_; }

 private:
  Flag& declare(std::string_view usage, std::string help);

  template <class T>
  static void assign(std::optional<T>& value, const std::string& text, const std::string& name) {
    assign(value.emplace(), text, name);
  }
  template <class T>
  static void assign(T& value, const std::string& text, const std::string& name) {
    if constexpr (std::is_same_v<T, bool>) {
      value = text == "true";
    } else if constexpr (std::is_integral_v<T>) {
      using Limits = std::numeric_limits<std::make_signed_t<T>>;
      value = static_cast<T>(parse_integer(text, name, std::is_signed_v<T> ? Limits::min() : 0, Limits::max()));
    } else if constexpr (std::is_floating_point_v<T>) {
      value = static_cast<T>(parse_number(text, name));
    } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
      value.push_back(text);
    } else if constexpr (std::is_same_v<T, std::vector<double>>) {
      value.push_back(parse_number(text, name));
    } else {
      value = text;
    }
  }

  const Command& command_;
  std::vector<std::string> arguments_;
  std::vector<Flag> flags_;
  std::string heading_ = "Options";
};

}  // namespace lmsmith
