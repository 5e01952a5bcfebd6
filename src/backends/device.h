// From --device, --threads and --precision to a back end that is ready for work.
#pragma once

#include <memory>
#include <string>

#include "dist/ranks.h"
#include "lmsmith/options.h"
#include "runtime/backend.h"

namespace lmsmith {

struct Device {
  std::unique_ptr<Backend> backend;
  Precision precision = Precision::fp32;

  bool is_gpu() const { return backend->info().kind == DeviceKind::cuda; }
  std::string description() const;  // "NVIDIA H100 80GB HBM3, bf16"
};

// A precision that the device lacks is an InputError that lists those it has.
Device open_device(const DeviceOptions& options);
// The device of this rank, which has joined the others. They must outlive it.
Device open_device(const DeviceOptions& options, dist::Ranks& ranks);

}  // namespace lmsmith
