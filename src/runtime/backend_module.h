// What the back ends that live in modules export. Errors are thrown across the boundary.
#pragma once

#include "runtime/backend.h"

extern "C" {
[[gnu::visibility("default")]] lmsmith::Backend* lmsmith_open_cpu(int threads);
[[gnu::visibility("default")]] lmsmith::Backend* lmsmith_open_cuda(int device);
}
