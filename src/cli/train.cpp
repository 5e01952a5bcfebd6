// lmsmith train
#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "cli/shared_flags.h"
#include "cli/train_flags.h"
#include "core/units.h"
#include "data/inspect.h"
#include "io/log.h"
#include "io/output.h"
#include "lmsmith/train.h"
#include "train/loop/launch.h"
#include "train/loop/ranks.h"

namespace lmsmith {
namespace {

Json or_null(const std::optional<double>& value) { return value ? Json(*value) : Json(); }

// As it can be pasted into a shell.
std::string as_word(const std::string& path) {
  if (path.find_first_of(" \t\n\"'`\\$&|;<>()[]{}*?!#~") == std::string::npos) return path;
  std::string word = "'";
  for (const char c : path) word += c == '\'' ? R"('\'')" : std::string(1, c);
  return word + "'";
}

void suggest_generating(const TrainResult& result, const std::string& out) {
  const std::optional<Tokenizer> tokenizer = Tokenizer::find_in(result.checkpoint);
  const bool chats = tokenizer && !tokenizer->chat_template().empty();
  notice("to try it: lmsmith generate {} --prompt TEXT{}", as_word(out), chats ? " (add --chat for a reply)" : "");
}

void show_plan(const Launch& launch, bool json) {
  show_first_example(launch.recipe.train);
  if (!json || !launch.program) {
    print_result(describe_launch(launch) + "\n");
    return;
  }
  notice("{}", describe_launch(launch));
  const StepProgram& program = *launch.program;
  const StepLayout& layout = program.layout;
  const int64_t peak = peak_bytes(program, launch.budget);
  print_json({{"parameters", layout.parameters.count()},
              {"trainable_parameters", layout.parameters.trainable_count()},
              {"ranks", layout.config.sharing.ranks},
              {"micro_batch", layout.strategy.micro_batch},
              {"head_chunk", layout.strategy.head_chunk},
              {"device_bytes", peak},
              {"reserve_bytes", launch.budget.reserve},
              {"host_bytes", launch.budget.gpu ? program.memory.host_bytes : peak},
              {"optimizer_bytes", optimizer_bytes(program)},
              {"strategies", strategy_names(layout)},
              {"precision", name_of(layout.config.precision)},
              {"batch", layout.config.batch},
              {"seq", layout.config.seq},
              {"steps", launch.recipe.schedule.steps}});
}

void show_result(const TrainResult& result, const std::string& out, bool json) {
  const bool finished = result.ending == Ending::finished;
  if (json) {
    print_json({{"finished", finished},
                {"step", result.step},
                {"steps", result.steps},
                {"loss", or_null(result.loss)},
                {"val_loss", or_null(result.val_loss)},
                {"val_bpb", or_null(result.val_bpb)},
                {"best_val_loss", or_null(result.best_val_loss)},
                {"skipped", result.skipped},
                {"checkpoint", result.checkpoint.string()}});
    return;
  }
  std::string line = finished ? "finished " + counted(result.step, "step")
                              : fmt::format("stopped after step {} of {}", result.step, result.steps);
  if (result.skipped > 0) line += fmt::format(" ({} skipped)", result.skipped);
  if (result.loss) line += fmt::format(", training loss {:.4f} on the last step", *result.loss);
  if (finished && result.val_loss) line += fmt::format(", validation loss {:.4f}", *result.val_loss);
  if (finished && result.val_bpb) line += fmt::format(" ({:.3f} bits per byte)", *result.val_bpb);
  print_result(fmt::format("{}; saved in {}\n", line, result.checkpoint.string()));
  if (!finished) notice("to go on: lmsmith train --out {}", as_word(out));
  if (finished && result.best_val_loss < result.val_loss) {
    notice("{} has weights with a lower validation loss, {:.4f}", (fs::path(out) / "best").string(),
           result.best_val_loss.value_or(0));
  }
  if (finished) suggest_generating(result, out);
}

int train_command(Flags& flags) {
  bool dry_run = false;
  bool json = false;
  flags.add("--dry-run", dry_run, "print the plan and write nothing");
  add_json_flag(flags, json);
  const TrainFlags train_flags(flags, TrainFlags::Scope::run);
  flags.parse();
  const TrainOptions options = train_flags.options();
  if (dry_run) {
    if (dist::Ranks alone; dist::find_place().rank == 0) show_plan(prepare_launch(options, alone, true), json);
    return 0;
  }
  // The library never sees this input. A run's own settings are how it resumes.
  const fs::path stored = fs::path(options.out.value_or("")) / kRunConfigName;
  if (std::error_code absent;
      options.out && fs::equivalent(train_flags.config(), stored, absent) && !is_saved_settings(stored))
    check_replaceable({.path = *options.out, .inputs = {stored}}, stored, false);
  if (const std::optional<int> status = options.out ? start_ranks(options) : std::nullopt) return *status;
  const TrainResult result = train(options, {.catch_signals = true});
  if (dist::find_place().rank == 0) show_result(result, options.out.value_or(""), json);
  return exit_status_of(result.ending);
}

const Registration kTrainCommand(
    {.name = "train",
     .topic = Topic::training,
     .summary = "Train a model, fine-tune one, or resume a run",
     .example = "lmsmith train --data notes.txt --out runs/notes\n"
                "lmsmith train --init openai-community/gpt2 --data chats.jsonl --out tuned",
     .run = train_command});

}  // namespace
}  // namespace lmsmith
