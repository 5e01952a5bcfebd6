#include "dist/rank_device.h"

#include "core/fail.h"
#include "core/units.h"
#include "platform/os.h"

namespace lmsmith::dist {
namespace {

std::string device_of(const Ranks& ranks, const DeviceLayer& layer, const std::string& device) {
  const bool by_flag = ranks.place().launcher == Launcher::lmsmith;
  if (by_flag && device.starts_with("cuda:")) {
    refuse(
        "--device {} is one GPU, and --gpus {} needs one a rank; use --device cuda, and CUDA_VISIBLE_DEVICES to choose "
        "them",
        device, ranks.count());
  }
  if (device != "auto" && device != "cuda") return device;
  const int visible = layer.count_gpus();
  if (visible == 0 && by_flag && device == "auto") {
    refuse(
        "--gpus {} needs GPUs, and none can be seen here (`lmsmith doctor` says why); leave it out, or add --device "
        "cpu for that many ranks on the CPU",
        ranks.count());
  }
  if (visible == 0) return device;  // the CPU, or an error that says what is wrong with the GPU
  if (by_flag && ranks.count() > visible) {
    refuse("--gpus {} is more than the {} that can be seen here; lower it, or check CUDA_VISIBLE_DEVICES",
           ranks.count(), visible);
  }
  if (visible > 1 && ranks.local_rank() >= visible) {
    refuse("its machine runs {} ranks but shows {}; start one rank a GPU", ranks.local_count(),
           counted(visible, "GPU"));
  }
  return fmt::format("cuda:{}", visible == 1 ? 0 : ranks.local_rank());
}

}  // namespace

std::unique_ptr<Backend> open_for_rank(Ranks& ranks, const DeviceLayer& layer, const std::string& device, int threads) {
  if (ranks.count() == 1) return layer.open(device, threads);
  const int sharers = ranks.place().own_cores ? 1 : ranks.local_count();
  std::unique_ptr<Backend> backend =
      layer.open(device_of(ranks, layer, device), threads > 0 ? threads : std::max(os::usable_cores() / sharers, 1));
  ranks.compare({backend->info().kind == DeviceKind::cuda ? "a GPU as its --device" : "the CPU as its --device"});
  backend->join(ranks);
  return backend;
}

}  // namespace lmsmith::dist
