#include "train/checkpoint/run_folder.h"

#include "core/fail.h"
#include "formats/manifest.h"

namespace lmsmith {
namespace {

constexpr const char* kBestName = "best";
constexpr const char* kPartial = ".partial";
constexpr const char* kReplaced = ".replaced";

fs::path hidden_beside(const fs::path& path, const char* suffix) {
  return path.parent_path() / ("." + path.filename().string() + suffix);
}

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

void remove_quietly(const fs::path& path) {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

void remove_leftovers(const fs::path& folder, std::string_view prefix) {
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(prefix) && (name.ends_with(kPartial) || name.ends_with(kReplaced))) remove_quietly(entry);
  }
}

// Under another name first, so that a kill cannot leave half of it where it was.
void retire(const fs::path& folder) {
  rename_durably(folder, hidden_beside(folder, kReplaced));
  remove_quietly(hidden_beside(folder, kReplaced));
}

void publish(const fs::path& folder, const RunFolder::Fill& fill) {
  const fs::path partial = hidden_beside(folder, kPartial);
  const fs::path replaced = hidden_beside(folder, kReplaced);
  try {
    make_folder(partial);
    fill(partial);
    write_manifest(partial);
  } catch (...) {
    remove_quietly(partial);
    throw;
  }
  if (is_there(folder)) rename_durably(folder, replaced);
  rename_durably(partial, folder);
  remove_quietly(replaced);
}

}  // namespace

bool holds_weights(const fs::path& run) {
  const fs::path best = run / kBestName;
  return !list_checkpoints(run).empty() || is_there(best) || is_there(hidden_beside(best, kReplaced));
}

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  fs::path nearest = fs::absolute(path_);
  while (!is_there(nearest) && nearest.has_relative_path()) nearest = nearest.parent_path();
  if (!fs::is_directory(nearest)) {
    refuse("--out {}: {} is a file; give the path of a folder", path_.string(), nearest.string());
  }
  if (!os::can_write_in(nearest)) {
    refuse("--out {}: you may not write in {}; choose another folder", path_.string(), nearest.string());
  }
  if (is_there(path_)) lock();
}

void RunFolder::lock() {
  if (!lock_.emplace(path_).held_by_another()) return;
  refuse("another process is training in {}, and holds its lock; wait for it, stop it or choose another --out",
         path_.string());
}

void RunFolder::open(int64_t step) {
  if (!lock_) {
    make_folder(path_);
    lock();
    if (holds_weights(path_))
      refuse("another run has just saved in {}; try again, or choose another --out", path_.string());
  }
  const fs::path best = path_ / kBestName;
  if (!is_there(best) && is_there(hidden_beside(best, kReplaced))) rename_durably(hidden_beside(best, kReplaced), best);
  remove_leftovers(path_, std::string(".") + kBestName);
  remove_leftovers(path_, std::string(".") + kRunConfigName);
  remove_leftovers(checkpoint_path(path_, 0).parent_path(), ".");

  // They are damaged, and must not count among those that --keep keeps; but someone may want what is left of them.
  for (const CheckpointFolder& checkpoint : list_checkpoints(path_)) {
    if (checkpoint.step <= step) continue;
    const fs::path aside = path_ / "damaged" / checkpoint.path.filename();
    make_folder(aside.parent_path());
    remove_quietly(aside);
    rename_durably(checkpoint.path, aside);
  }
}

void RunFolder::publish_best(const Fill& fill) const { publish(path_ / kBestName, fill); }

void RunFolder::publish_checkpoint(int64_t step, int64_t keep, const Fill& fill) const {
  publish(checkpoint_path(path_, step), fill);
  const std::vector<CheckpointFolder> all = list_checkpoints(path_);
  for (int64_t i = 0; keep > 0 && i < std::ssize(all) - keep; ++i) retire(all[i].path);
}

}  // namespace lmsmith
