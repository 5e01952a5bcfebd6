// lmsmith train-tokenizer: learns a byte-level BPE.
#include "data/train_tokenizer.h"

#include "cli/command.h"
#include "cli/shared_flags.h"
#include "core/fail.h"

namespace lmsmith {
namespace {

int train_tokenizer_command(Flags& flags) {
  DataOptions options;
  int64_t vocab = 0;
  fs::path out;
  std::vector<std::string> specials;
  bool json = false;
  flags.add("DATA", options.data, "text or JSON Lines: files, folders, globs, or - for standard input").required();
  flags.add("--vocab N", vocab, "how many ids, the 256 bytes and the special tokens included").required();
  flags.add("--out FILE", out, "the tokenizer.json to write").required();
  flags.add("--special TOKEN", specials, "special tokens besides <|endoftext|>, such as ChatML's");
  add_text_flags(flags, options);
  add_threads_flag(flags, options.threads);
  add_json_flag(flags, json);
  flags.parse();

  if (!out.has_filename() || fs::is_directory(out))
    refuse("--out {} is a folder; give a file, such as {}", out.string(), (out / "tokenizer.json").string());
  for (const std::string& input : options.data) {
    if (std::error_code missing; fs::equivalent(input, out, missing))
      refuse("--out {} is also the data; give another file", input);
  }
  const Tokenizer tokenizer = train_tokenizer(options, BpeTrainer(vocab, specials));
  make_folder(fs::absolute(out).parent_path());
  tokenizer.save_json(out);
  print_result(json ? fmt::format("{{\"vocab\":{}}}\n", tokenizer.size())
                    : fmt::format("{}: {} ids\n", out.string(), tokenizer.size()));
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
