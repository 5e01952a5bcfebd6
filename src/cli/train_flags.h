// The flags of `train`, which `bench` and `profile` take a part of.
#pragma once

#include <optional>

#include "cli/command.h"
#include "lmsmith/train.h"

namespace lmsmith {

inline int exit_status_of(Ending ending) {
  return ending == Ending::interrupted ? kInterrupted : (ending == Ending::terminated ? kTryAgain : 0);
}

class TrainFlags {
 public:
  // All of them, those that decide what one step does, or those and the flags for several ranks.
  enum class Scope : uint8_t { run, step, shared_step };

  TrainFlags(Flags& flags, Scope scope);

  // After parsing: the command line over --config.
  TrainOptions options() const;
  std::filesystem::path config() const { return config_.value_or(""); }

 private:
  TrainOptions given_;
  std::optional<std::filesystem::path> config_;
};

}  // namespace lmsmith
