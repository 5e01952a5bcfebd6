// gzip, zstd and zip as streams, so that they work from a pipe and in constant memory.
#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "core/text.h"
#include "data/stream.h"

namespace lmsmith {
namespace {

constexpr size_t kOutputBytes = size_t{1} << 16;

[[noreturn]] void refuse_truncated(const Stream& source, std::string_view format) {
  refuse("{} is truncated: its {} data breaks off at byte {}; copy or download it again", source.name(), format,
         source.position());
}

[[noreturn]] void refuse_damaged(const Stream& source, std::string_view format, std::string_view cause) {
  refuse("{} is damaged: its {} data is wrong near byte {} ({}); copy or download it again", source.name(), format,
         source.position(), cause);
}

class Inflater {
 public:
  explicit Inflater(int window_bits) {
    if (inflateInit2(&zlib_, window_bits) != Z_OK) throw std::bad_alloc();
  }
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&zlib_); }

  // Appends some output. Returns false once a deflate stream is complete, and is then ready for another.
  bool step(Stream& source, std::string& out, std::string_view format) {
    const std::string_view in = source.peek();
    char bytes[kOutputBytes];
    zlib_.next_in = reinterpret_cast<const Bytef*>(in.data());
    zlib_.avail_in = static_cast<uInt>(in.size());
    zlib_.next_out = reinterpret_cast<Bytef*>(bytes);
    zlib_.avail_out = sizeof bytes;
    const int status = inflate(&zlib_, Z_NO_FLUSH);
    zlib_.next_out = nullptr;
    source.skip(in.size() - zlib_.avail_in);
    out.append(bytes, sizeof bytes - zlib_.avail_out);
    if (status == Z_OK) return true;
    if (status == Z_BUF_ERROR) refuse_truncated(source, format);
    if (status != Z_STREAM_END) refuse_damaged(source, format, zlib_.msg != nullptr ? zlib_.msg : zError(status));
    inflateReset(&zlib_);
    return false;
  }

 private:
  z_stream zlib_{};
};

class GzipStream : public Layer {
 public:
  using Layer::Layer;

 private:
  bool refill(std::string& buffer) override {
    if (inflater_.step(source(), buffer, "gzip")) return true;
    while (source().peek().starts_with('\0')) source().skip(1);  // padding
    return !source().peek().empty();                             // another member
  }

  Inflater inflater_{16 + MAX_WBITS};
};

class ZstdStream : public Layer {
 public:
  explicit ZstdStream(StreamPtr source) : Layer(std::move(source)) {
    if (!context_) throw std::bad_alloc();
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, 31);  // large dumps are packed with --long=31
  }

 private:
  bool refill(std::string& buffer) override {
    const std::string_view bytes = source().peek();
    if (bytes.empty() && frame_is_complete_) return false;
    char output[kOutputBytes];
    ZSTD_inBuffer in{bytes.data(), bytes.size(), 0};
    ZSTD_outBuffer out{output, sizeof output, 0};
    const size_t status = ZSTD_decompressStream(context_.get(), &out, &in);
    source().skip(in.pos);
    if (ZSTD_getErrorCode(status) == ZSTD_error_memory_allocation) throw std::bad_alloc();
    if (ZSTD_isError(status) != 0) refuse_damaged(source(), "zstd", ZSTD_getErrorName(status));
    frame_is_complete_ = status == 0;
    if (bytes.empty() && out.pos == 0 && !frame_is_complete_) refuse_truncated(source(), "zstd");
    buffer.append(output, out.pos);
    return true;
  }

  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
  bool frame_is_complete_ = false;
};

template <class Integer>
Integer load(std::string_view bytes, size_t at) {
  Integer value = 0;
  std::memcpy(&value, bytes.data() + at, sizeof value);
  return value;
}

// Walks the local headers from the front. Folders and hidden files, such as those that macOS adds, do not count.
class ZipStream : public Layer {
 public:
  explicit ZipStream(StreamPtr source) : Layer(std::move(source)) {
    if (!find_file()) refuse("{} is a zip of no file; give the data itself", name());
    file_name_ = entry_.name;
  }
  std::string inner_name() const override { return lower_case(fs::path(file_name_).filename().string()); }

 private:
  static constexpr uint16_t kEncrypted = 1;
  static constexpr uint16_t kSizesFollow = 8;

  struct Entry {
    std::string name;
    uint16_t flags = 0;
    uint16_t method = 0;
    uint32_t expected_crc = 0;
    uint64_t left = 0;  // bytes, of a stored entry
    uLong crc = 0;
  };

  bool refill(std::string& buffer) override {
    if (read_entry(buffer)) return true;
    if (find_file())
      refuse("{} holds more than one file ({}, {}); unzip it and give the folder", name(), file_name_, entry_.name);
    return false;
  }

  std::string_view take(size_t count) {
    const std::string_view bytes = source().peek(count).substr(0, count);
    source().skip(bytes.size());
    if (bytes.size() < count) refuse_truncated(source(), "zip");
    return bytes;
  }

  bool find_file() {
    while (source().peek(4).starts_with("PK\3\4")) {
      read_header();
      const std::string leaf = fs::path(entry_.name).filename();
      if (!leaf.empty() && !leaf.starts_with('.')) return true;
      for (std::string unwanted; read_entry(unwanted);) unwanted.clear();
    }
    const std::string_view directory = source().peek(size_t{1} << 20);
    const size_t end_record = directory.rfind("PK\5\6");
    source().skip(directory.size());
    if (end_record == std::string_view::npos || directory.size() - end_record < 22) refuse_truncated(source(), "zip");
    return false;
  }

  void read_header() {
    const std::string header(take(30));
    entry_ = {std::string(take(load<uint16_t>(header, 26))), load<uint16_t>(header, 6), load<uint16_t>(header, 8),
              load<uint32_t>(header, 14), load<uint32_t>(header, 18)};
    const std::string_view extra = take(load<uint16_t>(header, 28));
    for (size_t at = 0; at + 12 <= extra.size(); at += 4 + load<uint16_t>(extra, at + 2)) {
      if (load<uint16_t>(extra, at) == 1 && entry_.left == UINT32_MAX)
        entry_.left = load<uint64_t>(extra, at + 4);  // zip64
    }
    if ((entry_.flags & kEncrypted) != 0) refuse("{} is an encrypted zip; unzip it first", name());
    if (entry_.method != 0 && entry_.method != Z_DEFLATED)
      refuse("{} uses zip's compression method {}, and only deflate is read; unzip it first", name(), entry_.method);
  }

  // Appends some of the entry; false once it is complete and checked.
  bool read_entry(std::string& out) {
    const size_t before = out.size();
    if (entry_.method == 0) {
      out += take(std::min<uint64_t>(entry_.left, kOutputBytes));
      entry_.left -= out.size() - before;
    }
    const bool more = entry_.method == 0 ? entry_.left > 0 : inflater_.step(source(), out, "zip");
    entry_.crc = crc32_z(entry_.crc, reinterpret_cast<const Bytef*>(out.data()) + before, out.size() - before);
    if (more) return true;

    if ((entry_.flags & kSizesFollow) != 0) {
      const bool marked = source().peek(4).starts_with("PK\7\10");
      if (!marked && entry_.method == 0)
        refuse("{} is a zip that does not state its file's size; unzip it first", name());
      entry_.expected_crc = load<uint32_t>(take(marked ? 16 : 12), marked ? 4 : 0);
      if (!source().peek(2).starts_with("PK")) take(8);  // zip64's sizes are twice as wide
    }
    if (entry_.crc != entry_.expected_crc) refuse_damaged(source(), "zip", "the checksum differs");
    return false;
  }

  Inflater inflater_{-MAX_WBITS};
  Entry entry_;
  std::string file_name_;
};

}  // namespace

StreamPtr decompressed(StreamPtr stream) {
  const std::string_view head = stream->peek(4);
  const bool skippable_frame =
      head.size() >= 4 && (load<uint32_t>(head, 0) & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START;
  if (head.starts_with("\x1F\x8B")) return std::make_shared<GzipStream>(std::move(stream));
  if (head.starts_with("\x28\xB5\x2F\xFD") || skippable_frame) return std::make_shared<ZstdStream>(std::move(stream));
  if (head.starts_with("PK\3\4") || head.starts_with("PK\5\6")) return std::make_shared<ZipStream>(std::move(stream));
  return stream;
}

}  // namespace lmsmith
