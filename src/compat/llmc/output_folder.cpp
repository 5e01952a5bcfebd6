#include "compat/llmc/output_folder.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "formats/floats.h"
#include "io/fields.h"
#include "io/log.h"

namespace lmsmith::llmc {
namespace {

constexpr const char* kLog = "main.log";
constexpr std::string_view kDone = "DONE_";

fs::path done_path(const fs::path& folder, int64_t step) { return folder / fmt::format("{}{:08}", kDone, step); }
fs::path model_path(const fs::path& folder, int64_t step) { return folder / fmt::format("model_{:08}.bin", step); }
fs::path extra_path(const fs::path& folder, int64_t step) { return folder / fmt::format("extra_{:08}.json", step); }

// -1 unless `text` is `prefix` and then digits.
int64_t number_after(std::string_view prefix, std::string_view text) {
  int64_t number = -1;
  if (text.starts_with(prefix)) std::from_chars(text.data() + prefix.size(), text.data() + text.size(), number);
  return number;
}

std::vector<int64_t> done_steps(const fs::path& folder) {
  std::vector<int64_t> steps;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    const int64_t step = number_after(kDone, entry.path().filename().string());
    if (step >= 0 && done_path(folder, step).filename() == entry.path().filename()) steps.push_back(step);
  }
  std::ranges::sort(steps);
  return steps;
}

// The DONE file first, so that a crash while they are moved or deleted leaves no marked checkpoint that lacks a part.
std::vector<fs::path> files_of(const fs::path& folder, int64_t step) {
  std::vector<fs::path> files{done_path(folder, step), model_path(folder, step), extra_path(folder, step)};
  for (int64_t rank = 0; fs::exists(llmc_state_path(folder, step, rank)); ++rank) {
    files.push_back(llmc_state_path(folder, step, rank));
  }
  std::erase_if(files, [](const fs::path& file) { return !fs::exists(file); });
  return files;
}

OutlierWindow window_in(const Fields& fields, const std::string& key) {
  const Json values = fields.json().value(key, Json());
  if (!values.is_array() || !std::ranges::all_of(values, [](const Json& value) { return value.is_number(); })) {
    refuse("{}: \"{}\" is not a list of numbers; delete the file to resume without it", fields.source(), key);
  }
  return {values.get<std::vector<double>>()};
}

Extra read_extra(const fs::path& file) {
  const Json json = read_json(file);
  const Fields fields(json, file.string());
  const StepCounters counters{.loss_scale = static_cast<float>(fields.positive("loss_scale")),
                              .steps_at_scale = static_cast<int16_t>(fields.integer("steps_at_scale"))};
  return {fields.count("data_tokens"), fields.count("head_chunk"), counters, window_in(fields, "losses"),
          window_in(fields, "norms")};
}

void write_extra(const fs::path& file, const Extra& extra) {
  write_file(file, dump_json({{"data_tokens", extra.data_tokens},
                              {"head_chunk", extra.head_chunk},
                              {"loss_scale", extra.counters.loss_scale},
                              {"steps_at_scale", extra.counters.steps_at_scale},
                              {"losses", extra.losses.values},
                              {"norms", extra.norms.values}}));
}

Checkpoint read_checkpoint(const fs::path& folder, int64_t step) {
  const fs::path model = model_path(folder, step);
  const LlmcModelHeader header = read_llmc_model_header(model);
  Checkpoint checkpoint{load_model(model.string()), header.dtype,
                        read_llmc_state(folder, step, LlmcLayout(header.config, header.padded_vocab))};
  if (fs::exists(extra_path(folder, step))) checkpoint.extra = read_extra(extra_path(folder, step));
  return checkpoint;
}

int64_t end_of_lines_before(int64_t step, std::string_view log) {
  size_t kept = 0;
  for (size_t start = 0, end = 0; (end = log.find('\n', start)) != std::string_view::npos; start = end + 1) {
    const int64_t logged = number_after("s:", log.substr(start));
    if (logged >= 0 && logged < step) kept = end + 1;
  }
  return static_cast<int64_t>(kept);
}

fs::path made(const fs::path& folder) {
  make_folder(folder);
  return folder;
}

}  // namespace

std::optional<Checkpoint> newest_checkpoint(const fs::path& folder) {
  for (std::vector<int64_t> steps = done_steps(folder); !steps.empty(); steps.pop_back()) {
    try {
      return read_checkpoint(folder, steps.back());
    } catch (const InputError& error) {
      if (steps.size() == 1) throw;
      warn("passing over the checkpoint of step {}: {}", steps.back(), error.what());
    }
  }
  return {};
}

OutputFolder::OutputFolder(const Options& options, int64_t first_step)
    : options_(options), folder_(options.out), lock_(made(folder_)), log_(folder_ / kLog, take_over(first_step)) {}

int64_t OutputFolder::take_over(int64_t first_step) {
  if (lock_.held_by_another()) refuse("another trainer is writing to {}; stop it, or choose another -o", options_.out);
  if (options_.resume == 0) set_earlier_run_aside();
  return fs::exists(folder_ / kLog) ? end_of_lines_before(first_step, read_file(folder_ / kLog)) : 0;
}

void OutputFolder::set_earlier_run_aside() {
  const std::vector<int64_t> steps = done_steps(folder_);
  if (steps.empty()) return;
  fs::path aside;
  for (int number = 1; fs::exists(aside = folder_ / fmt::format("earlier_{}", number));) ++number;
  make_folder(aside);
  for (const int64_t step : steps) {
    for (const fs::path& file : files_of(folder_, step)) rename_durably(file, aside / file.filename());
  }
  if (fs::exists(folder_ / kLog)) rename_durably(folder_ / kLog, aside / kLog);
  warn("an earlier run's checkpoints are now in {}; -y 1 resumes a run, where -y 0 starts anew", aside.string());
}

void OutputFolder::log(int64_t step, std::string_view line) { log_.append(fmt::format("s:{} {}\n", step, line)); }

void OutputFolder::save(const Checkpoint& checkpoint) {
  const int64_t step = checkpoint.state.step;
  for (const fs::path& damaged : files_of(folder_, step)) fs::remove(damaged);
  log_.sync();
  Model model = checkpoint.model;
  model.weights = savable(model.weights, checkpoint.dtype);
  try {
    save_llmc(model, model_path(folder_, step), checkpoint.dtype);
    write_llmc_state(folder_, checkpoint.state, LlmcLayout(model.config), options_.zero == 1);
    if (checkpoint.extra) write_extra(extra_path(folder_, step), *checkpoint.extra);
    write_file(done_path(folder_, step), "");
  } catch (const Error&) {
    for (const fs::path& part : files_of(folder_, step)) fs::remove(part);
    throw;
  }
  prune(step);
}

// llm.c deletes the one that is -nk intervals back. A stop by a signal can also leave one inside that interval.
void OutputFolder::prune(int64_t newest) {
  if (options_.keep == 0 || options_.save_every == 0) return;
  const int64_t last = newest - options_.keep * options_.save_every;
  for (const int64_t step : done_steps(folder_)) {
    const bool major = options_.major_every > 0 && step % options_.major_every == 0;
    if (major || step > last || step <= last - options_.save_every) continue;
    for (const fs::path& file : files_of(folder_, step)) fs::remove(file);
  }
}

}  // namespace lmsmith::llmc
