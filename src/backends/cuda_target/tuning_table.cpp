#include "backends/cuda_target/tuning_table.h"

#include <algorithm>
#include <cctype>

#include "core/error.h"
#include "io/log.h"
#include "platform/cache_folders.h"

namespace lmsmith::cuda {
namespace {

std::string line_for(size_t choice, const std::string& product) { return fmt::format("{} {}\n", choice, product); }

}  // namespace

TuningTable::TuningTable(std::string setting) {
  std::ranges::replace_if(
      setting, [](unsigned char c) { return std::isalnum(c) == 0; }, '-');
  if (const auto folders = cache_folders("tuning"); !folders.empty()) path_ = folders.front() / (setting + ".txt");
}

size_t TuningTable::choose(const std::string& product, size_t candidates, const std::function<size_t()>& measure) {
  if (const auto known = find(product, candidates)) return *known;
  const size_t choice = measure();
  if (const auto meanwhile = find(product, candidates)) return *meanwhile;  // another rank was quicker
  if (path_.empty()) return choice;
  try {
    make_folder(path_.parent_path());
    write_file(path_, read() + line_for(choice, product));
  } catch (const Error& error) {
    warn("--tune cannot keep its choices ({}); set LMSMITH_CACHE to a folder that can be written", error.what());
    path_.clear();
  }
  return choice;
}

// Whole lines only.
std::string TuningTable::read() const {
  std::error_code absent;
  const std::string text = fs::is_regular_file(path_, absent) ? read_file(path_) : "";
  return text.substr(0, text.rfind('\n') + 1);
}

std::optional<size_t> TuningTable::find(const std::string& product, size_t candidates) const {
  const std::string text = "\n" + read();
  for (size_t choice = 0; choice < candidates; ++choice) {
    if (text.find("\n" + line_for(choice, product)) != std::string::npos) return choice;
  }
  return {};
}

}  // namespace lmsmith::cuda
