// A list of ops on the GPU: captured as a graph when it first runs, and replayed ever after.
#pragma once

#include "backends/cuda/context.h"

namespace lmsmith::cuda {

std::unique_ptr<Runnable> make_routine(Ops ops, const Kernels& kernels, const Context& context,
                                       const RunOptions& options);

}  // namespace lmsmith::cuda
