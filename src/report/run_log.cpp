#include "report/run_log.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/json.h"
#include "core/text.h"

namespace lmsmith {
namespace {

Bucket merge(const Bucket& earlier, Bucket later) {
  later.count += earlier.count;
  later.mean += (earlier.mean - later.mean) * (static_cast<double>(earlier.count) / static_cast<double>(later.count));
  later.lowest = std::min(earlier.lowest, later.lowest);
  later.highest = std::max(earlier.highest, later.highest);
  return later;
}

// Calls `visit(line, number, ended)` for each line that is not blank. It reads rather than maps the file, which a
// resumed run may cut short at any moment.
template <class Visit>
void for_each_line(const fs::path& file, const Visit& visit) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::ifstream in(file, std::ios::binary);
  if (!in || fs::is_directory(file)) refuse("cannot read {}; check that it is a file that you may read", file.string());
  int64_t number = 0;
  for (std::string line; std::getline(in, line);) {
    if (++number == 1 && line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
    if (line.find('\0') != std::string::npos && number == 1)
      refuse("{} is not UTF-8 text; save it as UTF-8", file.string());
    if (!trimmed(line).empty()) visit(trimmed(line), number, !in.eof());
  }
}

template <class Visit>
void for_each_record(const fs::path& file, const Visit& visit) {
  for_each_line(file, [&](std::string_view line, int64_t number, bool ended) {
    if (!ended && !Json::accept(line)) return;
    const std::string source = fmt::format("{} line {}", file.native(), number);
    const Json record = parse_json(line, source);
    const auto step = record.find("step");
    if (step == record.end() || !step->is_number()) refuse("{}: there is no \"step\"; mend or remove the line", source);
    visit(record, step->get<double>());
  });
}

std::optional<double> number_at(const Json& record, std::string_view key) {
  const auto value = record.find(key);
  return value != record.end() && value->is_number() ? std::optional(value->get<double>()) : std::nullopt;
}

void read_metrics(const fs::path& file, RunLog& run) {
  for_each_record(file, [&](const Json& record, double step) {
    Bucket& now = run.end;
    now = {step, number_at(record, "tokens").value_or(now.tokens),
           now.seconds + number_at(record, "ms").value_or(0) / 1000};
    if (record.contains("skipped") && record["skipped"] == true) ++run.skipped_steps;
    for (const char* key : {"loss", "val_loss", "val_bpb", "lr", "grad_norm", "tok_per_s"}) {
      if (const auto value = number_at(record, key))
        run.series[key].add({now.step, now.tokens, now.seconds, *value, *value, *value, 1});
    }
  });
}

// Settings are only shown, so each value is kept as it is written.
void read_settings(const fs::path& file, RunLog& run) {
  for_each_line(file, [&](std::string_view line, int64_t /*number*/, bool /*ended*/) {
    const size_t equals = line.find_first_of("=\"'#");
    if (equals != std::string_view::npos && line[equals] == '=') {
      run.settings.emplace_back(trimmed(line.substr(0, equals)), trimmed(line.substr(equals + 1)));
    } else if (!run.settings.empty() && !line.starts_with('#')) {
      run.settings.back().second.append(" ").append(line);  // a list goes on
    }
  });
}

void read_samples(const fs::path& file, RunLog& run) {
  std::vector<Sample> all;
  for_each_record(file, [&](const Json& record, double step) {
    if (record.contains("text") && record["text"].is_string()) all.push_back({step, record["text"]});
  });
  const size_t kept = std::min(all.size(), RunLog::kMaxSamples);
  for (size_t i = 1; i <= kept; ++i) run.samples.push_back(std::move(all[i * all.size() / kept - 1]));
}

}  // namespace

void Series::add(const Bucket& next) {
  if (!buckets_.empty() && buckets_.back().count < width_) {
    buckets_.back() = merge(buckets_.back(), next);
    return;
  }
  if (buckets_.size() == kMaxBuckets) {
    for (size_t i = 0; i < kMaxBuckets / 2; ++i) buckets_[i] = merge(buckets_[2 * i], buckets_[2 * i + 1]);
    buckets_.resize(kMaxBuckets / 2);
    width_ *= 2;
  }
  buckets_.push_back(next);
}

RunLog read_run_log(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(folder / "metrics.jsonl", ignored)) {
    refuse("{} {}; give a folder that `lmsmith train --out` wrote", folder.string(),
           fs::exists(folder, ignored) ? "holds no metrics.jsonl" : "does not exist");
  }
  RunLog run{.name = (folder / "").parent_path().string()};
  read_metrics(folder / "metrics.jsonl", run);
  if (fs::exists(folder / "config.toml", ignored)) read_settings(folder / "config.toml", run);
  if (fs::exists(folder / "samples.jsonl", ignored)) read_samples(folder / "samples.jsonl", run);
  return run;
}

}  // namespace lmsmith
