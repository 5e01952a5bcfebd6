#include "backends/open.h"

#include <charconv>

#include "backends/cuda_target/target.h"

#include "backends/reference/reference.h"
#include "core/fail.h"
#include "core/os.h"
#include "ops/backend_module.h"

namespace lmsmith {
namespace {

constexpr int kCudaErrorNoDevice = 100;
constexpr int kCudaErrorStubLibrary = 34;

std::unique_ptr<Backend> open_cpu(int threads) {
  const auto module = os::Library::open_module("cpu");
  if (!module)
    fail(
        "this build has no CPU back end; install libdnnl-dev and libhwy-dev and build again, or use --device "
        "reference");
  return std::unique_ptr<Backend>(
      module->function<decltype(lmsmith_open_cpu)>("lmsmith_open_cpu")(threads > 0 ? threads : os::usable_cores()));
}

std::unique_ptr<Backend> open_cuda(int index) {
  if (!has_gpu())
    refuse("--device cuda: no NVIDIA GPU was found; use --device cpu, or run `lmsmith doctor` to see why");
  std::optional<os::Library> module;
  try {
    module = os::Library::open_module("cuda");
  } catch (const Error& error) {
    fail("the GPU cannot be used: {}. Run `lmsmith doctor` for the remedy, or use --device cpu", error.what());
  }
  if (!module)
    fail(
        "this machine has a GPU, but lmsmith was built without CUDA; install the CUDA toolkit and build again, or use "
        "--device cpu");
  return std::unique_ptr<Backend>(module->function<decltype(lmsmith_open_cuda)>("lmsmith_open_cuda")(index));
}

}  // namespace

bool has_gpu() {
  try {
    const int status = os::Library::open("libcuda.so.1").function<int(unsigned)>("cuInit")(0);
    return status != kCudaErrorNoDevice && status != kCudaErrorStubLibrary;
  } catch (const Error&) {
    return false;  // no driver
  }
}

std::unique_ptr<Backend> open_backend(const std::string& device, int threads) {
  if (device == "reference") return open_reference();
  if (device == "cpu" || (device == "auto" && !has_gpu())) return open_cpu(threads);
  if (device == "cuda" || device == "auto") return open_cuda(0);
  if (constexpr std::string_view kPrefix = "cuda:"; device.starts_with(kPrefix)) {
    int index = -1;
    const char* end = device.data() + device.size();
    if (std::from_chars(device.data() + kPrefix.size(), end, index).ptr == end && index >= 0) return open_cuda(index);
  }
  refuse("--device {} is not known; use auto, cpu, cuda, cuda:N or reference", device);
}

std::unique_ptr<Target> assumed_cuda_target() { return std::make_unique<cuda::CudaTarget>(cuda::Abilities{}); }

}  // namespace lmsmith
