// lmsmith report: one HTML page that plots and compares runs.
#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "cli/shared_flags.h"
#include "core/fail.h"
#include "report/page.h"

namespace lmsmith {
namespace {

int report_command(Flags& flags) {
  std::vector<std::string> folders;
  fs::path out = "report.html";
  bool json = false;
  flags.add("DIR", folders, "run folders, finished or still training").required();
  flags.add("--out FILE", out, "the page to write (default: report.html)");
  add_json_flag(flags, json);
  flags.parse();
  if (!out.has_filename() || fs::is_directory(out)) {
    refuse("--out '{}' does not name a file; try {}", out.string(), (out / "report.html").string());
  }

  std::vector<RunLog> runs;
  runs.reserve(folders.size());
  for (const std::string& folder : folders) runs.push_back(read_run_log(folder));
  if (out.has_parent_path()) make_folder(out.parent_path());
  write_file(out, render_report(runs));
  if (json) {
    print_json({{"out", out.string()}, {"runs", runs.size()}});
  } else {
    print_result(out.string() + "\n");
  }
  return 0;
}

const Registration kReportCommand({.name = "report",
                                   .topic = Topic::training,
                                   .summary = "Plot and compare runs on one self-contained HTML page",
                                   .example = "lmsmith report runs/adamw runs/muon --out report.html",
                                   .run = report_command});

}  // namespace
}  // namespace lmsmith
