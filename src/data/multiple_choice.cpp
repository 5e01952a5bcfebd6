#include "data/multiple_choice.h"

#include <charconv>

#include "core/fail.h"
#include "data/decompress.h"
#include "data/json_records.h"
#include "data/shard_format.h"
#include "tokenizer/encoder.h"
#include "tokenizer/llmc_bin.h"

namespace lmsmith {
namespace {

void check(const ChoiceItem& item, int64_t vocab, const std::string& where) {
  if (item.endings.size() < 2) refuse("{} has {} endings; it needs at least two", where, item.endings.size());
  if (item.label < 0 || item.label >= std::ssize(item.endings))
    refuse("{} has no label from 0 to {}; use a part whose answers are public, such as val", where,
           item.endings.size() - 1);
  const auto check_text = [&](const std::vector<Token>& ids) {
    if (ids.empty()) refuse("{} has an empty context or ending; mend or remove it", where);
    if (const Token id = std::ranges::max(ids); id >= vocab)
      refuse("{} has the id {}, but the vocabulary has {} ids; use the model's own tokenizer", where, id, vocab);
  };
  check_text(item.context);
  std::ranges::for_each(item.endings, check_text);
}

// An item is a run of 16-bit words: 65535, its bytes, its index, its label, how many endings it has, and then the
// context and each ending as a length and that many ids.
std::vector<ChoiceItem> read_binary(Stream& stream, int64_t vocab) {
  const auto take = [&](size_t count) {
    const std::string_view bytes = stream.peek(2 * count);
    if (bytes.size() < 2 * count)
      refuse("{} is truncated at byte {}; copy it again", stream.name(), stream.position() + std::ssize(bytes));
    std::vector<Token> words(count);
    unpack_ids(bytes, 2, words);
    stream.skip(2 * count);
    return words;
  };
  const BinHeader header = BinHeader::peek(stream.peek(BinHeader::kBytes));
  take(BinHeader::kBytes / 2);
  if (header.version != 1)
    refuse("{} has version {} at byte 4, but only 1 is read; make it again", stream.name(), header.version);

  std::vector<ChoiceItem> items;
  while (std::ssize(items) < header.values[0]) {
    const int64_t start = stream.position();
    const std::string where = fmt::format("{} item {} (byte {})", stream.name(), items.size(), start);
    const std::vector<Token> words = take(5);
    if (words[0] != 65535)
      refuse("{} starts with {}, not 65535; the file is damaged, so copy it again", where, words[0]);
    ChoiceItem item{.context = take(take(1)[0]), .label = words[3]};
    for (int i = 0; i < words[4]; ++i) item.endings.push_back(take(take(1)[0]));
    if (stream.position() - start != words[1])
      refuse("{} claims {} bytes but has {}; the file is damaged, so copy it again", where, words[1],
             stream.position() - start);
    check(item, vocab, where);
    items.push_back(std::move(item));
  }
  if (!stream.peek().empty())
    refuse("{} goes on after its last item, at byte {}; copy it again", stream.name(), stream.position());
  return items;
}

// The original has numbers and the hub's copy has strings.
int label_of(const OrderedJson& value) {
  const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
  int label = -1;
  return std::from_chars(text.data(), text.data() + text.size(), label).ptr == text.data() + text.size() ? label : -1;
}

std::vector<ChoiceItem> read_lines(const StreamPtr& stream, const Tokenizer& tokenizer, int64_t vocab) {
  Encoder encoder(tokenizer);
  std::vector<ChoiceItem> items;
  BlockReader reader(stream, Content::json_lines, tokenizer);
  for (Block block; reader.next(block);) {
    const auto wanted = [](std::string_view key) { return key == "ctx" || key == "endings" || key == "label"; };
    for_each_object(block, wanted, [&](RecordFields& fields) {
      ChoiceItem item;
      if (const auto begin = tokenizer.begin_of_text()) item.context.push_back(*begin);
      encoder.encode(fields.take_string("ctx"), Special::as_text, item.context);
      for (const OrderedJson& ending : fields.take_list("endings")) {
        if (!ending.is_string()) refuse("{}: \"endings\" must be a list of strings; mend it", fields.where());
        encoder.encode(" " + ending.get<std::string>(), Special::as_text, item.endings.emplace_back(),
                       Place::continued);
      }
      item.label = label_of(fields.take("label"));
      check(item, vocab, fields.where());
      items.push_back(std::move(item));
    });
  }
  warn_of_lacking_bytes(tokenizer, encoder.lacking_bytes());
  return items;
}

}  // namespace

std::vector<ChoiceItem> read_multiple_choice(const fs::path& path, const Tokenizer& tokenizer, int64_t vocab) {
  const StreamPtr stream = decompressed(open_file(path));
  const int32_t magic = BinHeader::peek(stream->peek(4)).magic;
  const bool binary = magic == BinHeader::kMultipleChoice;
  if (!binary && stream->inner_name().ends_with(".bin"))
    refuse("{} is not llm.c's multiple-choice file: its magic number at byte 0 is {}, not {}; give that or JSON Lines",
           path.string(), magic, BinHeader::kMultipleChoice);
  if (binary && tokenizer.can_decode() && tokenizer.fingerprint() != Tokenizer::gpt2_ids().fingerprint())
    refuse("{} holds GPT-2's ids, but the model's tokenizer is {}; give the JSON Lines instead", path.string(),
           tokenizer.name());
  std::vector<ChoiceItem> items =
      binary ? read_binary(*stream, vocab) : read_lines(as_utf8(stream), tokenizer.with_files(), vocab);
  if (items.empty()) refuse("{} holds no items; give a file that has some", path.string());
  return items;
}

}  // namespace lmsmith
