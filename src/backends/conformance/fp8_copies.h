// The FP8 copies and scales of a trial, as results that another run can follow: see `run_case`.
#pragma once

#include "backends/conformance/trial.h"
#include "passes/fp8.h"
#include "runtime/executable.h"

namespace lmsmith {

class Fp8Copies {
 public:
  // Between the FP8 pass and fusion. With `followed`, the program no longer writes its copies.
  Fp8Copies(Program& program, const Fp8Scaling& scaling, const Results* followed);

  // Before the micro-batches: finds the scales, or loads the followed ones and their copies.
  void prepare(Executable& executable) const;
  // After them.
  void collect(Executable& executable, Results& results) const;

 private:
  struct Copy {
    std::string name;
    Tensor source, bytes, scale;
    bool transposed;
  };

  std::vector<float> wanted_of(Executable& executable, const Copy& copy) const;

  Fp8Scaling scaling_;
  const Results* followed_;
  std::vector<Copy> copies_;
};

}  // namespace lmsmith
