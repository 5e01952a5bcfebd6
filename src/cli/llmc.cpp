// lmsmith llmc: the flags of llm.c's train_gpt2cu. They are strict pairs, and -h is one of them, so Flags cannot parse
// them.
#include <algorithm>
#include <variant>

#include "cli/train_flags.h"
#include "compat/llmc/run.h"
#include "core/fail.h"
#include "platform/process.h"

namespace lmsmith {
namespace {

constexpr const char* kSummary = "Train with the flags and files of llm.c's train_gpt2cu";
constexpr const char* kExample =
    "lmsmith llmc -i \"fineweb/*train*.bin\" -j \"fineweb/*val*.bin\" -e d12 -b 64 -d 524288 -l 6e-4 -u 700 -o log124M";
constexpr int64_t kMost = std::numeric_limits<int32_t>::max();  // llm.c's files hold 32-bit counts

struct Flag {
  std::string_view name;
  std::variant<std::string*, int64_t*, double*> value;
  const char* help;
  int64_t least = 0;
  int64_t most = kMost;
};

std::vector<Flag> flags_of(llmc::Options& o, int64_t& threads) {
  return {
      {"-i", &o.train_pattern, "the training shards, as a quoted pattern"},
      {"-j", &o.val_pattern, "the validation shards"},
      {"-e", &o.model, "a .bin file, a descriptor such as d12 or gpt3:c768, or a GPT-2's folder or hub name"},
      {"-o", &o.out, "the folder for checkpoints and main.log"},
      {"-y", &o.resume, "1 resumes from that folder", 0, 1},
      {"-n", &o.save_every, "steps between checkpoints; 0 for none"},
      {"-nk", &o.keep, "checkpoints to keep; 0 for all"},
      {"-nm", &o.major_every, "steps between checkpoints that are never deleted"},
      {"-b", &o.rows, "sequences in a micro-batch", 1, 1 << 20},
      {"-t", &o.length, "tokens in a sequence", 1, 1 << 24},
      {"-d", &o.step_tokens, "tokens in a step; -1 for one micro-batch", -1},
      {"-x", &o.steps, "steps; -1 for one epoch", -1},
      {"-k", &o.schedule, "cosine, linear, constant or wsd"},
      {"-l", &o.rate, "the peak learning rate"},
      {"-u", &o.warmup, "warm-up steps"},
      {"-q", &o.final_fraction, "the final learning rate, as a fraction of the peak"},
      {"-c", &o.weight_decay, "weight decay"},
      {"-sl", &o.skip_loss_z, "skip an update whose loss has a z-score above this; 0 for never"},
      {"-sg", &o.skip_norm_z, "the same for the gradient's norm"},
      {"-v", &o.val_every, "steps between validations", 1},
      {"-m", &o.val_batches, "micro-batches in a validation; -1 for all", -1},
      {"-s", &o.sample_every, "steps between samples; 0 for none"},
      {"-g", &o.sample_length, "tokens in a sample", 1, 1 << 20},
      {"-h", &o.hellaswag, "1 scores HellaSwag at each validation", 0, 1},
      {"-a", &o.overfit, "1 trains on the first step's worth of the validation data, over and over", 0, 1},
      {"-f", &o.tf32, "1 lets fp32 weights use TF32", 0, 1},
      {"-w", &o.master_weights, "0 leaves master weights out of fp32 checkpoints", 0, 1},
      {"-ge", &o.gelu_fusion, "accepted; lmsmith chooses what to fuse", 0, 2},
      {"-r", &o.recompute, "accepted; lmsmith recomputes only what does not fit", 0, 2},
      {"-lg", &o.status_every, "steps between lines on the device's memory; -1 for none", -1},
      {"-z", &o.zero, "the ZeRO stage", 0, 3},
      {"-pi", &o.start_method, "how ranks meet: mpi, tcp or fs"},
      {"-pn", &o.processes, "the number of ranks, for tcp and fs", 1, 1 << 16},
      {"-pr", &o.rank, "this rank, for tcp and fs"},
      {"-pg", &o.gpus_per_node, "GPUs in a node, for tcp and fs", 1},
      {"-ps", &o.server, "rank 0's address, for tcp; HOST:PORT for another port than 12345"},
      {"-pf", &o.shared_folder, "a folder that all ranks see, for fs"},
      {"--device", &o.device.device, "auto, cpu, cuda, cuda:N or reference"},
      {"--precision", &o.device.precision, "fp32, tf32, bf16, fp16 or fp8, in place of the -e file's"},
      {"--threads", &threads, "CPU threads; 0 for every usable core"},
      {"--timeout", &o.timeout, "the most seconds that a rank waits for others"},
      {"--hellaswag", &o.hellaswag_file, "the file that -h 1 reads: llm.c's .bin, or JSON Lines"},
  };
}

std::string help_text(const std::vector<Flag>& flags) {
  std::string text = fmt::format("{}\n\nUsage: lmsmith llmc [-flag value]...\n\nOptions:\n", kSummary);
  for (const Flag& flag : flags) {
    const std::string shown = std::visit([](const auto* value) { return fmt::format("{}", *value); }, flag.value);
    text += fmt::format("  {:<24} {}{}\n", fmt::format("{} VALUE", flag.name), flag.help,
                        shown.empty() ? "" : fmt::format(" (default: {})", shown));
  }
  text += fmt::format("  {:<24} replace files in -o that no trainer wrote; never an input\n", "--force");
  return text + fmt::format("\nExample:\n  {}\n", kExample);
}

void assign(const Flag& flag, const std::string& text) {
  if (const auto* word = std::get_if<std::string*>(&flag.value)) {
    **word = text;
  } else if (const auto* count = std::get_if<int64_t*>(&flag.value)) {
    **count = parse_integer(text, flag.name, flag.least, flag.most);
  } else {
    const double number = parse_number(text, flag.name);
    if (number < 0) refuse("{} must be 0 or more, not {}", flag.name, text);
    *std::get<double*>(flag.value) = number;
  }
}

// A reader that has gone has also asked the run to stop, and must not cost it the save.
void print_line(std::string_view line) try { print_result(line); } catch (const Error&) {
  if (os::StopSignals::request() == os::StopRequest::none) throw;
}

int llmc_command(Flags& command_line) {
  llmc::Options options;
  int64_t threads = 0;
  const std::vector<Flag> flags = flags_of(options, threads);
  const std::vector<std::string>& words = command_line.arguments();
  if (std::ranges::count(words, "--help") > 0) {
    print_result(help_text(flags));
    return 0;
  }
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (word == "--force") {
      options.force = true;
      continue;
    }
    const size_t equals = word.starts_with("--") ? word.find('=') : std::string::npos;
    const auto flag = std::ranges::find(flags, std::string_view(word).substr(0, equals), &Flag::name);
    if (!word.starts_with('-')) refuse("unexpected argument '{}'; put quotes around the patterns of -i and -j", word);
    if (flag == flags.end()) refuse("unknown flag {}; see `lmsmith llmc --help`", word);
    if (equals == std::string::npos && ++i == words.size()) refuse("{} needs a value; see `lmsmith llmc --help`", word);
    assign(*flag, equals == std::string::npos ? words[i] : word.substr(equals + 1));
  }
  if (options.start_method != "mpi" && options.start_method != "tcp" && options.start_method != "fs") {
    refuse("-pi {} is not known; use mpi, tcp or fs", options.start_method);
  }
  options.device.threads = static_cast<int>(threads);
  return exit_status_of(llmc::run(options, print_line));
}

const Registration kLlmcCommand(
    {.name = "llmc", .topic = Topic::training, .summary = kSummary, .example = kExample, .run = llmc_command});

}  // namespace
}  // namespace lmsmith
