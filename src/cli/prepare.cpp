// lmsmith prepare: text to token shards.
#include "data/prepare.h"

#include <fmt/core.h>

#include "cli/command.h"
#include "cli/shared_flags.h"
#include "core/stopwatch.h"
#include "core/units.h"
#include "platform/process.h"

namespace lmsmith {
namespace {

int prepare_command(Flags& flags) {
  DataOptions options;
  std::string name;
  Destination out;
  int64_t shard_tokens = kShardTokens;
  bool json = false;
  flags.add("DATA", options.data, "text, records or shards: files, folders, globs, or - for standard input").required();
  add_tokenizer_flag(flags, name);
  flags.add("--out DIR", out.path, "the folder for the shards and their tokenizer").required();
  add_force_flag(flags, out.force);
  flags.add("--val-fraction X", options.val_fraction, "the share to hold out, up to 10M tokens (default: 0.05)");
  flags.add("--shard-tokens N", shard_tokens, "tokens in each shard (default: 100M)");
  add_text_flags(flags, options);
  add_threads_flag(flags, options.threads);
  add_json_flag(flags, json);
  flags.parse();

  const Stopwatch stopwatch;
  const Tokenizer tokenizer = Tokenizer::load(name);
  if (name != "bytes" && name != "gpt2" && fs::exists(name)) out.inputs = {name};
  const os::StopSignals signals;
  const Prepared done = prepare(options, tokenizer, out, shard_tokens);
  if (json) {
    print_result(fmt::format(R"({{"documents":{},"tokens":{},"val_tokens":{},"bytes":{}}})"
                             "\n",
                             done.documents, done.tokens, done.validation_tokens, done.bytes));
  } else {
    print_result(fmt::format("{}: {} training and {} validation tokens from {} ({}) in {}\n", out.path.string(),
                             done.tokens - done.validation_tokens, done.validation_tokens,
                             counted(done.documents, "document"), format_bytes(done.bytes),
                             format_duration(stopwatch.seconds())));
  }
  return 0;
}

const Registration kPrepareCommand({.name = "prepare",
                                    .topic = Topic::data,
                                    .summary = "Tokenise text into shards",
                                    .example = "lmsmith prepare corpus/ --tokenizer gpt2 --out shards\n"
                                               "lmsmith prepare dump.jsonl.xz --tokenizer tokenizer.json --out shards",
                                    .run = prepare_command});

}  // namespace
}  // namespace lmsmith
