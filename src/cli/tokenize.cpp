// lmsmith tokenize: text to ids, and ids to text.
#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "cli/command.h"
#include "cli/shared_flags.h"
#include "core/fail.h"
#include "data/encode.h"
#include "tokenizer/encoder.h"

namespace lmsmith {
namespace {

constexpr size_t kLongestId = 32;

void print_ids(const fs::path& path, const DataOptions& options, const Tokenizer& tokenizer, bool json) {
  const DataFile file{.path = path, .pipe = options.raw ? open_file(path) : as_utf8(open_file(path))};
  std::string text = json ? R"({"ids":[)" : "";
  bool first = true;
  const auto print = [&](std::span<const Token> ids, bool /*of_examples*/) {
    for (const Token id : ids) {
      if (!std::exchange(first, false)) text += json ? ',' : ' ';
      text += std::to_string(id);
      if (text.size() > 65536) print_result(std::exchange(text, {}));
    }
  };
  const Tally tally = encode_files({&file, 1}, options, tokenizer, print, DocumentLayout::bare).tally;
  print_result(text + (json ? "]}\n" : "\n"));
  warn_of_lacking_bytes(tokenizer, tally.lacking_bytes);
}

// Ids are parted by white space or commas, and may be in brackets.
void print_text(const fs::path& path, const Tokenizer& tokenizer, bool json) {
  constexpr std::string_view kSeparators = " \t\r\n,[]";
  const StreamPtr stream = as_utf8(open_file(path));
  std::string text;
  for (int64_t count = 0; !stream->peek().empty();) {
    const std::string_view ahead = stream->peek(kLongestId).substr(0, kLongestId);
    const std::string_view word = ahead.substr(0, ahead.find_first_of(kSeparators));
    stream->skip(std::max<size_t>(word.size(), 1));
    if (word.empty()) continue;
    ++count;
    Token id = -1;
    if (std::from_chars(word.begin(), word.end(), id).ptr != word.end() || id < 0 || id >= tokenizer.size())
      refuse("{}: word {} is '{}'; give ids from 0 to {}, parted by spaces", stream->name(), count, word,
             tokenizer.size() - 1);
    text += count == 1 ? tokenizer.decode_text({&id, 1}) : tokenizer.bytes_of(id);
    if (!json && text.size() > 65536) print_result(std::exchange(text, {}));
  }
  json ? print_json({{"text", text}}) : print_result(text);
}

int tokenize_command(Flags& flags) {
  DataOptions options;
  fs::path file = "-";
  std::string name;
  bool decode = false;
  bool json = false;
  flags.add("FILE", file, "the text, or with --decode the ids (default: standard input)");
  add_tokenizer_flag(flags, name);
  flags.add("--decode", decode, "turn ids back into text");
  flags.add("--raw", options.raw, "keep a byte-order mark, and do not convert UTF-16");
  flags.add("--allow-special", options.allow_special, "read text that spells a special token as that token");
  add_threads_flag(flags, options.threads);
  add_json_flag(flags, json);
  flags.parse();

  const Tokenizer tokenizer = Tokenizer::load(name).with_files();
  decode ? print_text(file, tokenizer, json) : print_ids(file, options, tokenizer, json);
  return 0;
}

const Registration kTokenizeCommand({.name = "tokenize",
                                     .topic = Topic::data,
                                     .summary = "Print the token ids of a text, or the text of ids",
                                     .example = "lmsmith tokenize --tokenizer gpt2 notes.txt\n"
                                                "echo 15496 11 995 0 | lmsmith tokenize --tokenizer gpt2 --decode",
                                     .run = tokenize_command});

}  // namespace
}  // namespace lmsmith
