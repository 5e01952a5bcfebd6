// lmsmith train-tokenizer: learns a byte-level BPE.
#include "data/train_tokenizer.h"

#include <fmt/core.h>

#include "cli/command.h"
#include "cli/shared_flags.h"
#include "io/output.h"
#include "platform/glob.h"

namespace lmsmith {
namespace {

int train_tokenizer_command(Flags& flags) {
  DataOptions options;
  int64_t vocab = 0;
  Destination out;
  std::vector<std::string> specials;
  bool json = false;
  flags.add("DATA", options.data, "text or records: files, folders, globs, or - for standard input").required();
  flags.add("--vocab N", vocab, "how many ids, the 256 bytes and the special tokens included").required();
  flags.add("--out FILE", out.path, "the tokenizer.json to write").required();
  add_force_flag(flags, out.force);
  flags.add("--special TOKEN", specials, "special tokens besides <|endoftext|>, such as ChatML's");
  add_text_flags(flags, options);
  add_threads_flag(flags, options.threads);
  add_json_flag(flags, json);
  flags.parse();

  const BpeTrainer trainer(vocab, specials);
  for (const std::string& spec : options.data)
    std::ranges::copy(fs::exists(spec) ? std::vector<fs::path>{spec} : match_paths(spec),
                      std::back_inserter(out.inputs));
  Output output("tokenizer", out);
  options.out = out.path;
  const Tokenizer tokenizer = train_tokenizer(options, trainer);
  tokenizer.save_json(output.staged());
  output.commit();
  print_result(json ? fmt::format("{{\"vocab\":{}}}\n", tokenizer.size())
                    : fmt::format("{}: {} ids\n", out.path.string(), tokenizer.size()));
  return 0;
}

const Registration kTrainTokenizerCommand(
    {.name = "train-tokenizer",
     .topic = Topic::data,
     .summary = "Learn a byte-level BPE from text",
     .example = "lmsmith train-tokenizer corpus/ --vocab 8192 --out tokenizer.json",
     .run = train_tokenizer_command});

}  // namespace
}  // namespace lmsmith
