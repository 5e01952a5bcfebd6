// What `report` and a resumed run read: metrics.jsonl, samples.jsonl, config.toml and progress.json, with a form feed
// between them.
#include "fuzz.h"
#include "report/page.h"
#include "train/checkpoint/checkpoint.h"

void lmsmith::fuzz(std::string_view input) {
  fs::path folder;
  for (const char* name : {"metrics.jsonl", "samples.jsonl", "config.toml", "progress.json"})
    folder = as_file(name, next_part(input)).parent_path();

  static const auto kTags = std::ranges::count(kPageTemplate, '<');
  require(std::ranges::count(render_report({{read_run_log(folder)}}), '<') == kTags);
  load_progress(folder);
}
