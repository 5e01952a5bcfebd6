#include "data/files.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "core/fail.h"
#include "core/text.h"
#include "data/shard.h"
#include "data/shard_format.h"
#include "io/log.h"
#include "platform/random_access_file.h"
#include "tokenizer/llmc_bin.h"

namespace lmsmith {
namespace {

bool has_validation_name(const fs::path& path) {
  const std::string name = lower_case(path.filename().string());
  return name.starts_with("val_") || name.starts_with("val.") || contains(name, "_val");
}

bool is_tokenizer_file(const fs::path& path) {
  const fs::path name = path.filename();
  return name == "tokenizer.json" || name == "tokenizer_config.json" || name == "tokenizer.bin";
}

bool is_shard(const fs::path& path) {
  return fs::is_regular_file(path) && ShardHeader::has_magic(decompressed(open_file(path))->peek(4));
}

// Whole or damaged: any .bin that is not one of llm.c's other files.
bool may_be_shard(const fs::path& path) {
  if (path.extension() != ".bin" || !fs::is_regular_file(path)) return is_shard(path);
  const int32_t magic = BinHeader::peek(open_file(path)->peek(4)).magic;
  return magic != BinHeader::kTokenizer && magic != BinHeader::kModel && magic != BinHeader::kMultipleChoice;
}

// Whoever asks first looks at the start of a pipe, and whoever reads it later still gets those bytes.
OpenedFile open_pipe(const fs::path& path, bool raw) {
  static std::mutex mutex;
  static std::map<fs::path, OpenedFile> pipes;
  const std::scoped_lock lock(mutex);
  if (!pipes.contains(path)) pipes[path] = recognise(open_file(path), raw);
  if (pipes[path].stream->peek().empty())
    refuse("{} is empty, or was read already; give the data as a file", pipes[path].stream->name());
  return pipes[path];
}

class Lister {
 public:
  explicit Lister(bool raw) : raw_(raw) {}

  std::vector<DataFile> list(const std::vector<std::string>& specs) {
    if (specs.empty()) refuse("no data was given; name files, folders or globs, or - for standard input");
    if (std::ranges::count(specs, "-") > 1) refuse("- is given twice, but standard input can be read only once");
    std::vector<fs::path> paths;
    for (const std::string& spec : specs) {
      const bool exists = spec == "-" || fs::exists(spec);
      const std::vector<fs::path> matches = exists ? std::vector<fs::path>{spec} : expand_glob(spec);
      if (matches.empty() && spec.find_first_of("*?[{") != std::string::npos)
        refuse("the pattern '{}' matches no file; check the pattern", spec);
      if (matches.empty()) refuse("{} does not exist; check the path", spec);
      paths.insert(paths.end(), matches.begin(), matches.end());
    }
    // A glob over prepared data matches its tokenizer too.
    if (std::ranges::any_of(paths, is_tokenizer_file) && std::ranges::any_of(paths, is_shard))
      std::erase_if(paths, is_tokenizer_file);

    bool named_one_by_one = true;
    for (const fs::path& path : paths) {
      const size_t before = files_.size();
      const bool folder = path != "-" && fs::is_directory(path);
      named_one_by_one = named_one_by_one && !folder;
      folder ? add_folder(path) : add_file(path);
      if (files_.size() == before)
        refuse("{} is empty{}; give data with some text in it", path.string(),
               folder ? ", or has only hidden or empty files" : "");
    }
    // Someone who names nothing but validation shards wants exactly those.
    if (named_one_by_one && std::ranges::all_of(files_, &DataFile::validation)) {
      for (DataFile& file : files_) file.validation = false;
    }
    return std::move(files_);
  }

 private:
  void add_file(const fs::path& path) {
    const bool pipe = path == "-" || !fs::is_regular_file(path);
    const OpenedFile opened = pipe ? open_pipe(path, raw_) : recognise(open_file(path), raw_);
    if (opened.stream->peek().empty()) return;
    const DataFile file{.path = path,
                        .content = opened.content,
                        .compressed = opened.compressed,
                        .validation = opened.content == Content::shard && has_validation_name(path),
                        .size = pipe ? 0 : static_cast<int64_t>(fs::file_size(path)),
                        .pipe = pipe ? opened.stream : nullptr};
    if (file.is_plain_shard()) (void)Shard(path);  // checks its length now
    files_.push_back(file);
  }

  void add_folder(const fs::path& folder) {
    if (!folders_.insert(fs::canonical(folder)).second) return;  // a link back to a folder above
    std::vector<fs::path> entries;
    for (const auto& entry : fs::directory_iterator(folder)) {
      if (!entry.path().filename().string().starts_with('.')) entries.push_back(entry.path());
    }
    std::ranges::sort(entries);
    // Beside shards lie their tokenizer and often the text that they were made from.
    const bool has_shards = std::ranges::any_of(entries, is_shard);
    std::vector<std::string> skipped;
    for (const fs::path& entry : entries) {
      if (has_shards && is_tokenizer_file(entry)) continue;
      if (fs::is_directory(entry)) {
        add_folder(entry);
      } else if (has_shards && !may_be_shard(entry)) {
        skipped.push_back(entry.filename());
      } else if (!fs::is_other(entry)) {
        add_file(entry);
      }
    }
    static std::set<fs::path> mentioned;  // the data is listed more than once in a run
    static std::mutex mutex;
    if (const std::scoped_lock lock(mutex); !skipped.empty() && mentioned.insert(folder).second)
      notice("{} holds token shards, so its {} other file(s), such as {}, are not read", folder.string(),
             skipped.size(), skipped[0]);
    folders_.erase(fs::canonical(folder));
  }

  bool raw_;
  std::vector<DataFile> files_;
  std::set<fs::path> folders_;  // being listed now
};

}  // namespace

StreamPtr DataFile::open(bool raw) const { return pipe ? pipe : recognise(open_file(path), raw).stream; }

std::vector<DataFile> list_data(const std::vector<std::string>& specs, bool raw) {
  try {
    return Lister(raw).list(specs);
  } catch (const fs::filesystem_error& error) {
    refuse("cannot read {}: {}; check the path and its permissions", error.path1().string(), error.code().message());
  }
}

}  // namespace lmsmith
