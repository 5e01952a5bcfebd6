#pragma once

#include <stdexcept>

namespace lmsmith {

// Any failure. The message names the cause, the values and the remedy; the program prints it and exits with 1.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Bad usage or bad input, which the user can mend; the program exits with 2.
class InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace lmsmith
