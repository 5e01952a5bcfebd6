// Setting an environment variable for the length of a test.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>

#include "platform/os.h"

namespace lmsmith {

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name), before_(os::environment(name)) {
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace lmsmith
