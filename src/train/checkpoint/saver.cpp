#include "train/checkpoint/saver.h"

#include "core/fail.h"
#include "platform/os.h"

namespace lmsmith {

Saver::Saver(const RunFolder& folder, const Journal& journal, const Recipe& recipe, TrainStep& step, Snapshot& snapshot)
    : folder_(folder), journal_(journal), recipe_(recipe), step_(step), snapshot_(snapshot) {
  // The CPU's own buffers take their pages only when first used, so the system still counts most of them as free.
  const bool gpu = step.executable().backend().info().kind == DeviceKind::cuda;
  const int64_t room = os::available_memory() - (gpu ? 0 : step.executable().plan().device_bytes);
  has_room_ = 2 * snapshot.bytes() <= room && (gpu || !recipe.settings.memory_limit);
  // Touching fresh pages takes longer than the copy, and a GPU should not wait for it.
  if (gpu && has_room_) writing_ = std::async(std::launch::async, [this] { snapshot_.reserve(); });
}

void Saver::save(const SaveRequest& request) {
  wait();
  if ((request.last || !has_room_) && step_.layout().shared_out.empty()) {
    write(request, [this](const Tensor& tensor, void* bytes) { step_.executable().download(tensor, bytes); });
    return;
  }
  snapshot_.take(request.checkpoint);
  writing_ = std::async(std::launch::async, [this, request] { write(request, snapshot_.reader()); });
  if (request.last) wait();
}

void Saver::check() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) wait();
}

void Saver::wait() {
  if (writing_.valid()) writing_.get();
}

// The best weights go first: a checkpoint that records a best loss must not be on the disk before they are.
void Saver::write(const SaveRequest& request, const ReadTensor& read) const {
  const Model model{.config = recipe_.start.config,
                    .tokenizer = recipe_.start.tokenizer,
                    .weights = weights_from(step_.parameters(), read, step_.frozen_source())};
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
