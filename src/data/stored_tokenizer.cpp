#include "data/stored_tokenizer.h"

#include <set>

#include "core/fail.h"
#include "data/shard_format.h"
#include "tokenizer/llmc_bin.h"

namespace lmsmith {
namespace {

constexpr int64_t kWorldSize = 65536;  // RWKV's vocabulary
constexpr int64_t kLlama3Size = 128256;
constexpr Token kLlama3Delimiter = 128000;

std::set<fs::path> shard_folders(std::span<const DataFile> files) {
  std::set<fs::path> folders;
  for (const DataFile& file : files) {
    if (file.content == Content::shard && !file.pipe) folders.insert(fs::absolute(file.path).parent_path());
  }
  return folders;
}

// Bare ids have no meaning to compare, except for GPT-2's.
bool has_meaning(const Tokenizer& tokenizer) {
  return tokenizer.can_decode() || tokenizer.fingerprint() == Tokenizer::gpt2_ids().fingerprint();
}

}  // namespace

bool is_tokenizer_file(const fs::path& path) {
  const fs::path name = path.filename();
  return name == "tokenizer.json" || name == "tokenizer_config.json" || name == "tokenizer.bin" ||
         name == "chat_template.jinja";
}

std::optional<Tokenizer> tokenizer_of_shards(std::span<const DataFile> files) {
  for (const fs::path& folder : shard_folders(files)) {
    if (auto stored = Tokenizer::find_in(folder)) return stored;
  }
  for (const DataFile& file : files) {
    if (file.content != Content::shard) continue;
    const ShardHeader header = ShardHeader::of(*file.open({}));
    if (header.offset == 0) return Tokenizer::ids_only(kWorldSize, 0);
    return header.width == 4 ? Tokenizer::ids_only(kLlama3Size, kLlama3Delimiter) : Tokenizer::gpt2_ids();
  }
  return std::nullopt;
}

void check_stored_tokenizers(std::span<const DataFile> files, const Tokenizer& tokenizer) {
  for (const fs::path& folder : shard_folders(files)) {
    const std::optional<Tokenizer> stored = Tokenizer::find_in(folder);
    if (!stored || !has_meaning(*stored) || !has_meaning(tokenizer) || stored->fingerprint() == tokenizer.fingerprint())
      continue;
    refuse(
        "the shards in {} were prepared with the tokenizer {} ({} ids), not with {} ({} ids); prepare the data again "
        "with the model's tokenizer",
        folder.string(), stored->name(), stored->size(), tokenizer.name(), tokenizer.size());
  }
}

}  // namespace lmsmith
