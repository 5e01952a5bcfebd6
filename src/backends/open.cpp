#include "backends/open.h"

#include <charconv>

#include "backends/cuda_target/target.h"
#include "backends/diagnosis.h"
#include "backends/reference/reference.h"
#include "core/fail.h"
#include "io/log.h"
#include "platform/os.h"
#include "runtime/backend_module.h"

namespace lmsmith {
namespace {

std::unique_ptr<Backend> open_cpu(int threads) {
  const auto module = os::Library::open_module("cpu");
  if (!module)
    fail(
        "this build has no CPU back end; install libhwy-dev and build again, or use --device "
        "reference");
  return std::unique_ptr<Backend>(
      module->function<decltype(lmsmith_open_cpu)>("lmsmith_open_cpu")(threads > 0 ? threads : os::usable_cores()));
}

std::unique_ptr<Backend> open_cuda(int index) {
  Machine machine = survey_driver();
  if (!expects_gpu(machine)) {
    const std::string why = why_gpu_is_unusable(machine, index);
    refuse("--device cuda: {} Use --device cpu instead.", why.empty() ? "no NVIDIA GPU was found." : why);
  }
  if (machine.build.cuda) machine.cuda_module_error = why_module_fails("cuda");
  if (const std::string why = why_gpu_is_unusable(machine, index); !why.empty()) {
    fail("the GPU cannot be used: {} `lmsmith doctor` says more, and --device cpu does without it.", why);
  }
  const auto module = os::Library::open_module("cuda");
  if (!module) fail("the CUDA back end has gone missing; build or install lmsmith again");
  return std::unique_ptr<Backend>(module->function<decltype(lmsmith_open_cuda)>("lmsmith_open_cuda")(index));
}

std::unique_ptr<Backend> open_any(int threads) {
  const Machine machine = survey_driver();
  if (expects_gpu(machine)) return open_cuda(0);
  if (const std::string why = why_gpu_is_unusable(machine, 0); !why.empty()) warn("using the CPU: {}", why);
  return open_cpu(threads);
}

}  // namespace

bool has_gpu() { return expects_gpu(survey_driver()); }

std::unique_ptr<Backend> open_backend(const std::string& device, int threads) {
  if (device == "auto") return open_any(threads);
  if (device == "reference") return open_reference();
  if (device == "cpu") return open_cpu(threads);
  if (device == "cuda") return open_cuda(0);
  if (constexpr std::string_view kPrefix = "cuda:"; device.starts_with(kPrefix)) {
    int index = -1;
    const char* end = device.data() + device.size();
    if (std::from_chars(device.data() + kPrefix.size(), end, index).ptr == end && index >= 0) return open_cuda(index);
  }
  refuse("--device {} is not known; use auto, cpu, cuda, cuda:N or reference", device);
}

std::unique_ptr<Target> assumed_cuda_target() { return std::make_unique<cuda::CudaTarget>(cuda::Abilities{}); }

}  // namespace lmsmith
