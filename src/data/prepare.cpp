#include "data/prepare.h"

#include <algorithm>
#include <optional>

#include "core/fail.h"
#include "data/encode.h"
#include "data/shard.h"
#include "data/shard_format.h"
#include "data/split.h"
#include "data/stored_tokenizer.h"
#include "io/log.h"
#include "platform/random_access_file.h"
#include "tokenizer/encoder.h"

namespace lmsmith {
namespace {

using Mode = RandomAccessFile::Mode;

constexpr int64_t kCopyTokens = 1 << 16;

// One part of the data, as numbered shards.
class ShardWriter {
 public:
  ShardWriter(fs::path folder, std::string part, int width, int64_t shard_tokens)
      : folder_(std::move(folder)), part_(std::move(part)), width_(width), shard_tokens_(shard_tokens) {}

  int64_t tokens() const { return tokens_; }

  void write(std::span<const Token> ids) {
    while (!ids.empty()) {
      const ShardHeader before{width_, tokens_ % shard_tokens_};
      const int64_t count = std::min<int64_t>(std::ssize(ids), shard_tokens_ - before.tokens);
      if (!file_ || before.tokens == 0) file_.emplace(path_of(tokens_ / shard_tokens_), Mode::update);
      pack_ids(ids.first(count), width_, bytes_);
      file_->write_at(before.file_size(), bytes_.data(), std::ssize(bytes_));
      tokens_ += count;
      ids = ids.subspan(count);
    }
  }

  // The total is known only at the end, so that is when the last tokens can be held out.
  void move_tail(int64_t count, ShardWriter& to) {
    std::vector<Token> ids;
    for (int64_t at = tokens_ - count; at < tokens_; at += std::ssize(ids)) {
      const int64_t first = at % shard_tokens_;
      ids.resize(std::min({kCopyTokens, tokens_ - at, shard_tokens_ - first}));
      Shard::headless(path_of(at / shard_tokens_), width_, ShardHeader{width_, 0}.file_size())
          .read(first, ids, INT32_MAX);
      to.write(ids);
    }
    tokens_ -= count;
  }

  // Gives each shard its header and its final length.
  void finish() const {
    for (int64_t index = 0; fs::exists(path_of(index)); ++index) {
      const ShardHeader header{width_, std::min(shard_tokens_, tokens_ - index * shard_tokens_)};
      if (header.tokens <= 0) {
        fs::remove(path_of(index));
        continue;
      }
      RandomAccessFile file(path_of(index), Mode::update);
      const std::string bytes = header.bytes();
      file.write_at(0, bytes.data(), std::ssize(bytes));
      file.resize(header.file_size());
      file.sync();
    }
  }

 private:
  fs::path path_of(int64_t index) const { return folder_ / fmt::format("{}_{:06}.bin", part_, index); }

  fs::path folder_;
  std::string part_;
  int width_;
  int64_t shard_tokens_;
  int64_t tokens_ = 0;
  std::optional<RandomAccessFile> file_;
  std::string bytes_;
};

bool is_prepared_name(const fs::path& path) {
  std::string name = path.filename();
  std::ranges::replace_if(
      name, [](char c) { return c >= '0' && c <= '9'; }, '0');
  return name == "train_000000.bin" || name == "val_000000.bin";
}

// The shards that an earlier `prepare` left in `out`. Anything else that the new files would spoil is refused.
std::vector<fs::path> earlier_shards(const fs::path& out, std::span<const DataFile> input, const Tokenizer& tokenizer) {
  std::vector<fs::path> shards;
  if (!fs::exists(out)) return shards;
  if (!fs::is_directory(out)) refuse("--out {} is a file; give a folder", out.string());
  const std::optional<Tokenizer> stored = Tokenizer::find_in(out);
  for (const auto& entry : fs::directory_iterator(out)) {
    const fs::path& path = entry.path();
    if (stored && is_prepared_name(path)) {
      shards.push_back(path);
    } else if (path.extension() == ".bin" ? path.filename() != "tokenizer.bin" : path.filename() == "config.json") {
      refuse("--out {} holds {}, which `prepare` did not write; give a folder without other shards or a model",
             out.string(), path.filename().string());
    }
  }
  if (stored && shards.empty() && stored->fingerprint() != tokenizer.fingerprint())
    refuse("--out {} holds another tokenizer, which would be lost; give another folder", out.string());
  for (const DataFile& file : input) {
    if (file.content == Content::shard && !file.pipe && fs::equivalent(fs::absolute(file.path).parent_path(), out))
      refuse("{} is both input and inside --out; give another folder", file.path.string());
  }
  return shards;
}

// A hidden folder inside `out`, whose files move up together.
class Staging {
 public:
  explicit Staging(const fs::path& out) : out_(out), folder_(out / ".preparing"), made_out_(!fs::exists(out)) {
    make_folder(folder_);
    if (!lock_.emplace(folder_ / ".lock", Mode::update).lock(false))
      refuse("another `prepare` is writing to {}; wait for it, or give another --out", out.string());
    for (const fs::path& left_by_a_killed_run : files()) fs::remove(left_by_a_killed_run);
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
    if (made_out_) fs::remove(out_, ignored);  // only if it is empty
  }

  const fs::path& folder() const { return folder_; }

  void publish(const std::vector<fs::path>& replaced) const {
    for (const fs::path& path : replaced) fs::remove(path);
    for (const char* name : {"tokenizer.json", "tokenizer.bin"}) {
      if (!replaced.empty() && !fs::exists(folder_ / name)) fs::remove(out_ / name);
    }
    for (const fs::path& path : files()) rename_durably(path, out_ / path.filename());
  }

 private:
  std::vector<fs::path> files() const {
    std::vector<fs::path> paths{fs::directory_iterator(folder_), {}};
    std::erase(paths, folder_ / ".lock");
    std::ranges::sort(paths);  // the tokenizer comes before the shards
    return paths;
  }

  fs::path out_;
  fs::path folder_;
  bool made_out_;
  std::optional<RandomAccessFile> lock_;
};

}  // namespace

Prepared prepare(const DataOptions& options, const Tokenizer& given, const fs::path& out, int64_t shard_tokens) {
  check_val_fraction(options.val_fraction);
  if (shard_tokens < 1 || shard_tokens > INT32_MAX)
    refuse("--shard-tokens is {}; it must be from 1 to {}", shard_tokens, INT32_MAX);
  std::vector<DataFile> files = list_data(options.data, options.raw);
  check_stored_tokenizers(files, given);
  const Tokenizer tokenizer = ready_to_encode(files, given);
  const std::vector<fs::path> earlier = earlier_shards(out, files, tokenizer);

  const Staging staging(out);
  const int width = tokenizer.size() > 65536 ? 4 : 2;
  ShardWriter train(staging.folder(), "train", width, shard_tokens);
  ShardWriter validation(staging.folder(), "val", width, shard_tokens);
  const auto encode_to = [&](ShardWriter& writer, std::span<const DataFile> part) {
    return encode_files(part, options, tokenizer, [&](std::span<const Token> ids, bool of_examples) {
      if (of_examples)
        refuse("{} holds fine-tuning examples, and shards cannot mark their answers; give it to `lmsmith train` itself",
               options.data[0]);
      writer.write(ids);
    });
  };
  const auto held_out = std::ranges::stable_partition(files, std::logical_not(), &DataFile::validation);
  Tally tally = encode_to(train, {files.begin(), held_out.begin()});
  if (tally.tokens == 0) refuse("{} holds no training text; give data with some text in it", options.data[0]);
  if (held_out.empty()) {
    train.move_tail(held_out_tokens(tally.tokens, options.val_fraction), validation);
  } else {
    tally += encode_to(validation, held_out);
  }
  warn_of_lacking_bytes(tokenizer, tally.lacking_bytes);

  train.finish();
  validation.finish();
  tokenizer.save(staging.folder());
  if (!earlier.empty()) notice("replacing the {} earlier shard(s) in {}", earlier.size(), out.string());
  staging.publish(earlier);
  return {tally.documents, tally.tokens, validation.tokens(), tally.bytes};
}

}  // namespace lmsmith
