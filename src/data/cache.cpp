// An entry is <what was asked for>.tokens: a header, then the ids. Tokenising changed files replaces it.
#include "data/cache.h"

#include <algorithm>
#include <chrono>
#include <optional>

#include "core/fail.h"
#include "core/hash.h"
#include "data/shard_format.h"
#include "io/log.h"
#include "platform/cache_folders.h"
#include "platform/os.h"
#include "platform/random_access_file.h"
#include "tokenizer/state.h"

namespace lmsmith {
namespace {

constexpr int kFormatVersion = 1;  // raise it whenever the same input would give other tokens
constexpr auto kKeptUnused = std::chrono::days(30);

struct Header {
  uint64_t stamp = 0;  // of the files as they were
  int64_t width = 0;
  Tally tally;
};
constexpr int64_t kHeaderBytes = sizeof(Header);

uint64_t key_of(std::span<const DataFile> files, const DataOptions& options, const Tokenizer& tokenizer) {
  uint64_t key =
      hash_bytes(fmt::format("{} {} {} {} {} {}", kFormatVersion, options.raw, options.allow_special,
                             tokenizer.fingerprint(), tokenizer.end_of_text().value_or(kNoToken), options.text_field));
  for (const Token id : tokenizer.stop_ids()) key = hash_bytes(std::to_string(id), key);
  key = hash_bytes(tokenizer.chat_template(), key);
  if (tokenizer.can_decode()) key = hash_bytes(tokenizer.state().vocabulary->json, key);
  for (const DataFile& file : files) key = hash_bytes(fs::absolute(file.path).lexically_normal().string(), key);
  return key;
}

uint64_t stamp_of(std::span<const DataFile> files) {
  uint64_t stamp = 0;
  for (const DataFile& file : files)
    stamp = hash_bytes(RandomAccessFile(file.path, RandomAccessFile::Mode::read).stamp(), stamp);
  return stamp;
}

std::optional<CachedTokens> read_entry(const fs::path& path, uint64_t stamp) {
  if (!fs::exists(path)) return std::nullopt;
  const RandomAccessFile file(path, RandomAccessFile::Mode::read);
  Header header;
  if (file.size() >= kHeaderBytes) file.read_at(0, &header, kHeaderBytes);
  if (header.stamp != stamp || (header.width != 1 && header.width != 2 && header.width != 4)) return std::nullopt;
  Shard shard = Shard::headless(path, static_cast<int>(header.width), kHeaderBytes);
  if (shard.size() != header.tally.tokens) return std::nullopt;
  return CachedTokens{std::move(shard), header.tally};
}

void write_entry(const fs::path& path, uint64_t stamp, std::span<const DataFile> files, const DataOptions& options,
                 const Tokenizer& tokenizer) {
  Header header{stamp, tokenizer.size() <= 256 ? 1 : 2};
  if (tokenizer.size() > 65536) header.width = 4;
  AtomicFile file(path);
  file.write(&header, kHeaderBytes);
  std::string bytes;
  header.tally = encode_files(files, options, tokenizer, [&](std::span<const Token> ids, bool of_examples) {
    if (of_examples) header.width = 4;
    pack_ids(ids, static_cast<int>(header.width), bytes);
    file.write(bytes);
  });
  file.write_at(0, &header, kHeaderBytes);
  file.commit();
}

// What has lain unused, and what a killed process left of the entry whose lock we hold.
void sweep(const fs::path& folder, const std::string& entry) {
  std::error_code ignored;
  for (const auto& file : fs::directory_iterator(folder, ignored)) {
    const bool old = file.last_write_time(ignored) < fs::file_time_type::clock::now() - kKeptUnused;
    if (old || file.path().filename().string().starts_with("." + entry)) fs::remove(file, ignored);
  }
}

// The first folder that can be written to, with the lock that makes other processes, such as ranks, wait for this one.
fs::path lock_entry(const std::string& entry, std::optional<RandomAccessFile>& lock) {
  std::vector<fs::path> folders = cache_folders("tokens");
  folders.push_back(fs::path(os::environment("TMPDIR").value_or("/tmp")) / fmt::format("lmsmith-{}", os::user_id()));
  for (const fs::path& folder : folders) {
    try {
      make_folder(folder);
      if (folder == folders.back()) fs::permissions(folder, fs::perms::owner_all);  // which fails if it is another's
      lock.emplace(folder / (entry + ".lock"), RandomAccessFile::Mode::update);
    } catch (const std::runtime_error&) {
      continue;
    }
    if (!lock->lock(false)) notice("waiting for another process that is tokenising the same data");
    lock->lock(true);
    lock->write_at(0, "\n", 1);  // keeps it young
    return folder / entry;
  }
  fail("cannot write to the token cache {}; set LMSMITH_CACHE to a folder that you may write to", folders[0].string());
}

}  // namespace

CachedTokens encode_through_cache(std::span<const DataFile> files, const DataOptions& options,
                                  const Tokenizer& tokenizer) {
  const bool piped = std::ranges::any_of(files, [](const DataFile& file) { return file.pipe != nullptr; });
  const uint64_t stamp = piped ? 0 : stamp_of(files);
  const std::string entry = piped ? fmt::format("pipe-{}.tokens", os::process_id())
                                  : fmt::format("{:016x}.tokens", key_of(files, options, tokenizer));
  std::optional<RandomAccessFile> lock;
  const fs::path path = lock_entry(entry, lock);

  std::error_code ignored;
  std::optional<CachedTokens> tokens = piped ? std::nullopt : read_entry(path, stamp);
  if (tokens) {
    fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  } else {
    sweep(path.parent_path(), entry);
    write_entry(path, stamp, files, options, tokenizer);
    tokens = read_entry(path, stamp);
  }
  if (piped) {  // the open file outlives its name
    fs::remove(path, ignored);
    fs::remove(path.string() + ".lock", ignored);
  }
  if (!tokens) fail("{} changed while it was being written; run the command again", path.string());
  tokens->shard.made_from(files.size() == 1 ? files[0].path.string()
                                            : fmt::format("the text from {} on", files[0].path.string()));
  return std::move(*tokens);
}

}  // namespace lmsmith
