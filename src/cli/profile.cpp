// lmsmith profile
#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "cli/shared_flags.h"
#include "cli/train_flags.h"
#include "core/fail.h"
#include "io/output.h"
#include "train/bench/profiler.h"

namespace lmsmith {
namespace {

// Chrome's trace format, which Perfetto reads. The ops lie end to end, since each was timed alone.
std::string trace_of(const std::vector<OpTime>& calls) {
  Json events = Json::array();
  double now = 0;
  for (const OpTime& call : calls) {
    events.push_back(
        {{"name", call.name},
         {"cat", call.routine},
         {"ph", "X"},
         {"ts", now},
         {"dur", 1e6 * call.seconds},
         {"pid", 0},
         {"tid", 0},
         {"args", {{"floor_us", 1e6 * call.floor_seconds}, {"flops", call.flops}, {"bytes", call.bytes}}}});
    now += 1e6 * call.seconds;
  }
  return dump_json({{"traceEvents", events}, {"displayTimeUnit", "ms"}});
}

OpTime sum_of(std::vector<OpTime> calls) {
  for (OpTime& call : calls) call.name = "all";
  return totals_by_name(calls).front();
}

std::string table_of(const std::vector<OpTime>& calls, const Ceilings& ceilings) {
  std::vector<OpTime> rows = totals_by_name(calls);
  rows.push_back(sum_of(calls));
  const size_t width = std::ranges::max(rows, {}, [](const OpTime& row) { return row.name.size(); }).name.size();
  std::string text = fmt::format("{:<{}} {:>6} {:>10} {:>6} {:>10} {:>9} {:>9} {:>8}\n", "op", width, "calls", "ms",
                                 "share", "floor ms", "gap ms", "TFLOP/s", "GB/s");
  for (const OpTime& row : rows) {
    text += fmt::format("{:<{}} {:>6} {:>10.3f} {:>5.1f}% {:>10.3f} {:>9.3f} {:>9} {:>8.1f}\n", row.name, width,
                        row.calls, 1e3 * row.seconds, 100 * row.seconds / rows.back().seconds, 1e3 * row.floor_seconds,
                        1e3 * (row.seconds - row.floor_seconds),
                        row.flops > 0 ? fmt::format("{:.3f}", row.flops / row.seconds / 1e12) : "",
                        row.bytes / row.seconds / 1e9);
  }
  return text + fmt::format("\nFloors are at the measured {:.3f} TFLOP/s and {:.1f} GB/s. A product is m x n x k.\n",
                            ceilings.flops / 1e12, ceilings.bytes / 1e9);
}

Json json_of(const std::vector<OpTime>& calls, const Ceilings& ceilings, const Device& device) {
  Json ops = Json::array();
  for (const OpTime& op : totals_by_name(calls)) {
    ops.push_back({{"name", op.name},
                   {"calls", op.calls},
                   {"ms", 1e3 * op.seconds},
                   {"floor_ms", 1e3 * op.floor_seconds},
                   {"flops", op.flops},
                   {"bytes", op.bytes}});
  }
  return {{"ops", ops},
          {"ms_per_step", 1e3 * sum_of(calls).seconds},
          {"ceiling_flops", ceilings.flops},
          {"ceiling_bytes", ceilings.bytes},
          {"device", device.backend->info().name}};
}

int profile_command(Flags& flags) {
  int64_t steps = 3;
  std::optional<fs::path> trace_path;
  bool once = false;
  bool force = false;
  bool json = false;
  flags.add("--steps N", steps, "the steps to take each op's median over (default: 3)");
  flags.add("--trace FILE", trace_path, "also write a trace for ui.perfetto.dev");
  add_force_flag(flags, force);
  flags.add("--once", once, "warm up, then run one step, op by op, marked for Nsight");
  add_json_flag(flags, json);
  const TrainFlags train_flags(flags, TrainFlags::Scope::step);
  flags.parse();
  if (steps < 1) refuse("--steps is {}; use 1 or more", steps);
  const TrainOptions options = train_flags.options();
  std::optional<Output> trace;
  if (trace_path) trace.emplace("trace", Destination{*trace_path, force, {}, "--trace"});

  const Device device = open_device(device_options_of(options));
  Backend& backend = *device.backend;
  dist::Ranks alone;
  Benchmark benchmark(device, options, alone);
  const Ceilings ceilings = measure_ceilings(backend, device.precision);  // while the memory is still free
  benchmark.start();
  benchmark.step();
  backend.synchronize();
  if (once) backend.set_profiling(true);
  const std::vector<OpTime> calls = time_ops(benchmark, once ? 1 : steps, ceilings);
  if (once) backend.set_profiling(false);

  if (trace) {
    write_file(trace->staged(), trace_of(calls));
    trace->commit();
  }
  print_result(json ? dump_json(json_of(calls, ceilings, device)) + "\n" : table_of(calls, ceilings));
  return 0;
}

const Registration kProfileCommand(
    {.name = "profile",
     .topic = Topic::machine,
     .summary = "Show each op's time in a training step beside its floor",
     .example = "lmsmith profile --model gpt2-124m --batch 64 --trace step.json\n"
                "ncu --profile-from-start off lmsmith profile --once --layers 1 --batch 24",
     .run = profile_command});

}  // namespace
}  // namespace lmsmith
