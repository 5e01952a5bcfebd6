// The program's commands. Each is one file that defines a `Registration`; nothing else lists them.
#pragma once

#include <cstdint>
#include <string_view>

#include "cli/flags.h"
#include "io/json.h"

namespace lmsmith {

// The exit statuses of a run that a signal stopped.
constexpr int kInterrupted = 130;
constexpr int kTryAgain = 75;  // EX_TEMPFAIL, which schedulers take as a request to be queued again

// The headings of `lmsmith --help`.
enum class Topic : uint8_t { training, models, data, machine };

struct Command {
  const char* name;
  Topic topic;
  const char* summary;  // one short line
  const char* example;  // whole command lines, one a line
  // Declares its flags, calls `parse`, does the work and returns the exit status. Failures are thrown.
  int (*run)(Flags& flags);
};

struct Registration {
  explicit Registration(const Command& added) noexcept;

  Command command;
  const Registration* next;
};

// Results go to standard output at once; a write that fails is an Error. A pipe or a file gets the exact bytes, and a
// terminal gets control characters spelled out.
void print_result(std::string_view text);
void print_styled(std::string_view text);  // as `log_styled`
void print_json(const Json& object);       // as one line

}  // namespace lmsmith
