// lmsmith report: one HTML page that plots and compares runs.
#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "cli/shared_flags.h"
#include "io/output.h"
#include "report/page.h"

namespace lmsmith {
namespace {

int report_command(Flags& flags) {
  std::vector<std::string> folders;
  fs::path out = "report.html";
  bool force = false;
  bool json = false;
  flags.add("DIR", folders, "run folders, finished or still training").required();
  flags.add("--out FILE", out, "the page to write (default: report.html)");
  add_force_flag(flags, force);
  add_json_flag(flags, json);
  flags.parse();

  std::vector<RunLog> runs;
  Destination destination{out, force};
  fs::perms readers = fs::perms::all;  // the samples quote the data
  for (const std::string& folder : folders) {
    for (const fs::path& file : runs.emplace_back(read_run_log(folder)).files) {
      destination.inputs.push_back(file);
      readers &= fs::status(file).permissions() | fs::perms::owner_all;
    }
  }
  Output output("report", destination);
  AtomicFile page(output.staged(), readers);
  page.write(render_report(runs));
  page.commit();
  output.commit();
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
