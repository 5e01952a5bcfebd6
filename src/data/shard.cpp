#include "data/shard.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "core/hash.h"
#include "core/portable.h"
#include "data/shard_format.h"
#include "platform/random_access_file.h"
#include "tokenizer/llmc_bin.h"

namespace lmsmith {
namespace {

constexpr int32_t version_of(int width) { return width == 2 ? 1 : 7; }

template <class Stored>
void unpack(std::string_view bytes, std::span<Token> out) {
  for (size_t i = 0; i < out.size(); ++i) {
    Stored id = 0;
    std::memcpy(&id, &bytes[i * sizeof id], sizeof id);
    out[i] = id;
  }
}

template <class Stored>
void pack(std::span<const Token> ids, char* bytes) {
  for (size_t i = 0; i < ids.size(); ++i) {
    const auto id = static_cast<Stored>(ids[i]);
    std::memcpy(bytes + i * sizeof id, &id, sizeof id);
  }
}

}  // namespace

bool ShardHeader::has_magic(std::string_view head) {
  const int32_t magic = BinHeader::peek(head).magic;
  return magic == BinHeader::kGpt2Shard || magic == BinHeader::kWideShard;
}

ShardHeader ShardHeader::parse(std::string_view head, const std::string& name) {
  const BinHeader header = BinHeader::peek(head);
  if (!has_magic(head) && head.size() >= sizeof header.magic)
    refuse(
        "{} is not a token shard: its magic number at byte 0 is {}, not {} or {}; make shards with `lmsmith prepare`, "
        "or pass --raw to read the file as bytes",
        name, header.magic, BinHeader::kGpt2Shard, BinHeader::kWideShard);
  if (std::ssize(head) < BinHeader::kBytes)
    refuse("{} is truncated at byte {}, inside a shard's header of 1024; copy or prepare it again", name, head.size());
  const ShardHeader shard{header.magic == BinHeader::kGpt2Shard ? 2 : 4, header.values[0]};
  if (header.version != version_of(shard.width))
    refuse("{} has the shard version {} at byte 4, but only {} is read; prepare it again", name, header.version,
           version_of(shard.width));
  if (shard.tokens <= 0) refuse("{} claims {} tokens at byte 8; copy or prepare it again", name, shard.tokens);
  return shard;
}

std::string ShardHeader::bytes() const {
  const int32_t magic = width == 2 ? BinHeader::kGpt2Shard : BinHeader::kWideShard;
  return std::string(BinHeader{magic, version_of(width), {static_cast<int32_t>(tokens)}}.bytes());
}

int64_t ShardHeader::file_size() const { return BinHeader::kBytes + tokens * width; }

void ShardHeader::check_file_size(int64_t size, const std::string& name) const {
  if (size == file_size()) return;
  refuse(
      "{} is {}: it ends at byte {}, but the {} tokens that its header claims end at byte {}; copy or prepare it again",
      name, size < file_size() ? "truncated" : "too long", size, tokens, file_size());
}

void unpack_ids(std::string_view bytes, int width, std::span<Token> out) {
  if (width == 1) unpack<uint8_t>(bytes, out);
  if (width == 2) unpack<uint16_t>(bytes, out);
  if (width == 4) unpack<int32_t>(bytes, out);
}

void pack_ids(std::span<const Token> ids, int width, std::string& out) {
  out.resize(ids.size() * width);
  if (width == 1) pack<uint8_t>(ids, out.data());
  if (width == 2) pack<uint16_t>(ids, out.data());
  if (width == 4) pack<int32_t>(ids, out.data());
}

void check_ids(std::span<const Token> ids, int64_t vocab, const std::string& name, int64_t first, int width,
               int64_t offset) {
  const auto bad = std::ranges::find_if(ids, [&](Token id) { return id < 0 || id >= vocab; });
  if (bad == ids.end()) return;
  const int64_t index = first + (bad - ids.begin());
  refuse(
      "{} has the id {} at token offset {}{}, but the vocabulary has {} ids; use the tokenizer that made the "
      "data, or a larger --vocab",
      name, static_cast<uint32_t>(*bad), index, width > 0 ? fmt::format(" (byte {})", offset + index * width) : "",
      vocab);
}

Shard::Shard(const fs::path& path) : Shard(headless(path, 1)) {
  std::string head(std::min(size_, BinHeader::kBytes), '\0');
  file_->read_at(0, head.data(), std::ssize(head));
  const ShardHeader header = ShardHeader::parse(head, path);
  header.check_file_size(size_, path);
  offset_ = BinHeader::kBytes;
  size_ = header.tokens;
  width_ = header.width;
}

Shard Shard::headless(const fs::path& path, int width, int64_t offset) {
  Shard shard;
  shard.path_ = path;
  shard.file_ = std::make_shared<RandomAccessFile>(path, RandomAccessFile::Mode::read);
  shard.offset_ = offset;
  shard.size_ = std::max<int64_t>(shard.file_->size() - offset, 0) / width;
  shard.width_ = width;
  return shard;
}

std::string Shard::stamp() const { return fmt::format("{} {}", fs::absolute(path_).string(), file_->stamp()); }

uint64_t Shard::checksum() const {
  uint64_t hash = 0;
  std::string bytes;
  for (int64_t at = 0; at < size_ * width_; at += kMiB) {
    bytes.resize(std::min(kMiB, size_ * width_ - at));
    file_->read_at(offset_ + at, bytes.data(), std::ssize(bytes));
    hash = hash_bytes(bytes, hash);
  }
  return hash;
}

void Shard::read(int64_t first, std::span<Token> out, int64_t vocab) const {
  if (first < 0 || first + std::ssize(out) > size_)
    fail("{} has {} tokens, but {} were asked for from {} on", path_.string(), size_, out.size(), first);
  std::string bytes(out.size() * width_, '\0');
  file_->read_at(offset_ + first * width_, bytes.data(), std::ssize(bytes));
  unpack_ids(bytes, width_, out);
  check_ids(out, vocab, text_.empty() ? path_.native() : text_, first, text_.empty() ? width_ : 0, offset_);
}

void Shard::prefetch(int64_t first, int64_t count) const { file_->prefetch(offset_ + first * width_, count * width_); }

}  // namespace lmsmith
