#include "data/content.h"

#include <algorithm>

#include "core/fail.h"
#include "core/text.h"
#include "data/shard_format.h"

namespace lmsmith {
namespace {

using namespace std::string_view_literals;

constexpr size_t kHeadBytes = 8192;

struct Signature {
  std::string_view magic;
  const char* what;
  const char* remedy;
  size_t offset = 0;
};

constexpr const char* kFromArrow =
    "convert it to JSON Lines with `datasets.Dataset.from_file(FILE).to_json(\"data.jsonl\")`";
constexpr Signature kSignatures[] = {
    {"PAR1", "Parquet",
     "convert it to JSON Lines with `duckdb -c \"COPY (FROM 'FILE') TO 'data.jsonl'\"`, or pipe that in as -"},
    {"ARROW1", "Arrow",
     "convert it to JSON Lines with `pandas.read_feather(FILE).to_json(\"data.jsonl\", orient=\"records\", "
     "lines=True)`"},
    {"\xFF\xFF\xFF\xFF", "an Arrow stream", kFromArrow},
    {"\x93NUMPY", "a NumPy array", "convert it to text, or to a token shard"},
    {"SQLite format 3\0"sv, "an SQLite database", "convert it to JSON Lines"},
    {"%PDF-", "a PDF", "convert it with `pdftotext`"},
    {"\xFD"
     "7zXZ\0"sv,
     "compressed with xz", "pipe it in with `xzcat FILE | lmsmith ... -`"},
    {"1AY&SY", "compressed with bzip2", "pipe it in with `bzcat FILE | lmsmith ... -`", 4},
    {"7z\xBC\xAF", "a 7z archive", "unpack it and give the folder"},
    {"ustar\0"sv, "a tar archive", "unpack it and give the folder", 257},
    {"ustar  \0"sv, "a tar archive", "unpack it and give the folder", 257},
    {"\x1F\x8B", "compressed twice", "unpack it once"},
    {"\x89PNG", "a PNG image", "give text"},
    {"\xFF\xD8\xFF", "a JPEG image", "give text"},
    {"version https://git-lfs.github.com/spec/", "a Git LFS pointer, not the data",
     "fetch the data with `git lfs pull`"},
};

// A stray control character is no reason to turn a text away; random bytes have one in ten.
bool looks_binary(std::string_view head) {
  const auto controls =
      std::ranges::count_if(head, [](uint8_t c) { return c < '\b' || (c > '\r' && c < ' ' && c != 0x1B); });
  return controls >= 8 && controls * 25 > std::ssize(head);
}

void refuse_if_binary(const Stream& stream, std::string_view head) {
  const auto turn_away = [&](std::string_view what, std::string_view remedy) {
    refuse("{} is {}; {}, or pass --raw to read it as bytes", stream.name(), what, remedy);
  };
  for (const Signature& signature : kSignatures) {
    if (head.size() > signature.offset && head.substr(signature.offset).starts_with(signature.magic))
      turn_away(signature.what, signature.remedy);
  }
  const std::string name = stream.inner_name();
  const bool named_as_shard = contains(name, "train") || contains(name, "val");
  if (name.ends_with(".bin") && (named_as_shard || looks_binary(head))) ShardHeader::parse(head, stream.name());
  if (looks_binary(head))
    turn_away("binary, or UTF-16 without a byte-order mark", "convert it to UTF-8 text or JSON Lines");
}

// An object whose first key is on the same line.
bool starts_as_record(std::string_view head) {
  head = trimmed_left(head);
  const size_t key = head.find_first_not_of(" \t", 1);
  return head.starts_with('{') && key != std::string_view::npos && head[key] == '"';
}

void refuse_if_misnamed(const Stream& file) {
  const std::string extension = lower_case(fs::path(file.name()).extension().string());
  if (extension != ".gz" && extension != ".zst" && extension != ".zstd" && extension != ".zip") return;
  refuse(
      "{} is named as an archive, but the magic number at byte 0 is not that of gzip, zstd or zip; download it again, "
      "rename it, or pass --raw to read it as bytes",
      file.name());
}

}  // namespace

OpenedFile recognise(const StreamPtr& file, bool raw) {
  OpenedFile opened{decompressed(file)};
  opened.compressed = opened.stream != file;
  if (ShardHeader::has_magic(opened.stream->peek(4))) {
    opened.content = Content::shard;
    return opened;
  }
  const fs::path extension = fs::path(opened.stream->inner_name()).extension();
  if (extension == ".jsonl" || extension == ".ndjson") opened.content = Content::json_lines;
  if (raw) return opened;

  opened.stream = as_utf8(opened.stream);
  const std::string_view head = opened.stream->peek(kHeadBytes).substr(0, kHeadBytes);
  if (head.empty()) return opened;
  if (!opened.compressed) refuse_if_misnamed(*file);
  refuse_if_binary(*opened.stream, head);
  if (extension != ".txt" && extension != ".md" && starts_as_record(head)) opened.content = Content::json_lines;
  if (extension == ".json" && opened.content == Content::text)
    refuse("{} is JSON, but not one object a line; convert it with `jq -c '.[]'`, or pass --raw to read it as text",
           file->name());
  return opened;
}

}  // namespace lmsmith
