#include "engine/saver.h"

#include <cstring>

#include "core/fail.h"
#include "core/os.h"

namespace lmsmith {

Saver::Saver(const RunFolder& folder, const Journal& journal, const Recipe& recipe, TrainStep& step)
    : folder_(folder), journal_(journal), recipe_(recipe), step_(step) {
  copies_[step.parameters().master.buffer];
  for (const CarriedTensor& carried : step.layout().carried) copies_[carried.tensor.buffer];
  const std::vector<Buffer>& buffers = step.executable().program().buffers;
  int64_t bytes = 0;
  for (const auto& [id, copy] : copies_) bytes += buffers[id].bytes;

  // The CPU's own buffers take their pages only when first used, so the system still counts most of them as free.
  const bool gpu = step.executable().backend().info().kind == DeviceKind::cuda;
  const int64_t room = os::available_memory() - (gpu ? 0 : step.executable().plan().device_bytes);
  if (2 * bytes > room || (!gpu && recipe.settings.memory_limit)) copies_.clear();
  if (!gpu) return;
  // Touching fresh pages takes longer than the copy, and a GPU should not wait for it.
  writing_ = std::async(std::launch::async, [this, &buffers] {
    for (auto& [id, copy] : copies_) copy.resize(buffers[id].bytes);
  });
}

void Saver::save(const SaveRequest& request) {
  wait();
  Executable& executable = step_.executable();
  if (request.last || copies_.empty()) {
    write(request, [&](const Tensor& tensor, void* bytes) { executable.download(tensor, bytes); });
    return;
  }
  for (auto& [id, copy] : copies_) {
    if (!request.checkpoint && id != step_.parameters().master.buffer) continue;
    copy.resize(executable.program().buffers[id].bytes);
    executable.download({.buffer = id, .dtype = DType::u8, .rows = 1, .cols = std::ssize(copy)}, copy.data());
  }
  writing_ = std::async(std::launch::async, [this, request] {
    write(request, [this](const Tensor& tensor, void* bytes) {
      std::memcpy(bytes, copies_.at(tensor.buffer).data() + tensor.offset, tensor.bytes());
    });
  });
}

void Saver::check() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) wait();
}

void Saver::wait() {
  if (writing_.valid()) writing_.get();
}

// The best weights go first: a checkpoint that records a best loss must not be on the disk before they are.
void Saver::write(const SaveRequest& request, const ReadTensor& read) const {
  const Model model{
      .config = recipe_.start.config,
      .tokenizer = recipe_.start.tokenizer,
      .weights = [&](const Parameter& p, float* values) { read(p.in(step_.parameters().master), values); }};
  try {
    if (request.best) folder_.publish_best([&](const fs::path& to) { save_model(to, model); });
    if (!request.checkpoint) return;
    journal_.sync();
    folder_.publish_checkpoint(request.progress.step, recipe_.settings.keep.value_or(0), [&](const fs::path& to) {
      save_model(to, model);
      save_carried(to, step_.layout(), read);
      save_progress(to, request.progress);
      write_file(to / kRunConfigName, stored_config_text(recipe_.settings));
    });
  } catch (const Error& error) {
    fail("step {} was not saved, and earlier checkpoints are untouched: {}", request.progress.step, error.what());
  }
}

}  // namespace lmsmith
