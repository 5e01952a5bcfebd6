#include "train/log/journal.h"

#include <fmt/core.h>

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "io/json.h"

namespace lmsmith {
namespace {

// The length of the whole lines, up to the first that is not the record of a step up to `done`.
int64_t length_up_to(const fs::path& path, int64_t done) {
  std::ifstream file(path, std::ios::binary);
  int64_t length = 0;
  for (std::string line; done > 0 && std::getline(file, line) && !file.eof(); length += std::ssize(line) + 1) {
    const size_t key = line.find("\"step\":");
    if (key == std::string::npos) continue;
    if (std::strtoll(line.c_str() + key + std::strlen("\"step\":"), nullptr, 10) > done) break;
  }
  return length;
}

os::LogFile continued(const fs::path& path, int64_t done) { return {path, length_up_to(path, done)}; }

// With the fewest digits that give the same bits back.
template <class Number>
std::string number(Number value) {
  return std::isfinite(value) ? fmt::format("{}", value) : "null";
}

}  // namespace

Journal::Journal(const fs::path& run, int64_t done, bool tensorboard)
    : metrics_(continued(run / "metrics.jsonl", done)),
      samples_(continued(run / "samples.jsonl", done)),
      events_(tensorboard ? std::make_unique<TensorBoardWriter>(run / "tensorboard", done + 1) : nullptr) {}

void Journal::add(const StepMetrics& m) {
  std::string line =
      fmt::format(R"({{"step":{},"loss":{},"lr":{},"grad_norm":{},"tokens":{},"ms":{:.3f},"tok_per_s":{:.1f})", m.step,
                  number(m.loss), number(m.lr), number(m.grad_norm), m.tokens, m.ms, m.tok_per_s);
  if (m.skipped) line += R"(,"skipped":true)";
  if (m.val_loss) line += R"(,"val_loss":)" + number(*m.val_loss);
  if (m.val_bpb) line += R"(,"val_bpb":)" + number(*m.val_bpb);
  metrics_.append(line + "}\n");
  if (events_) events_->add(m);
}

void Journal::add_sample(int64_t step, std::string_view text) {
  samples_.append(fmt::format("{{\"step\":{},\"text\":{}}}\n", step, dump_json(text)));
  if (events_) events_->add_sample(step, text);
}

}  // namespace lmsmith
