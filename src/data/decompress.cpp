// libarchive reads the archives and the rarer compressions. gzip and zstd go to their own libraries, because libarchive
// skips gzip's checksum and cannot take zstd's long windows.
#include "data/decompress.h"

#define ZLIB_CONST
#include <archive.h>
#include <archive_entry.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include <cstring>
#include <utility>

#include "core/fail.h"
#include "core/text.h"
#include "io/terminal.h"
#include "platform/utf8_locale.h"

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

class GzipStream : public Layer {
 public:
  explicit GzipStream(StreamPtr source) : Layer(std::move(source)) {
    if (inflateInit2(&zlib_, 16 + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  ~GzipStream() override { inflateEnd(&zlib_); }

 private:
  bool refill(std::string& buffer) override {
    const std::string_view in = source().peek();
    char bytes[kOutputBytes];
    zlib_.next_in = reinterpret_cast<const Bytef*>(in.data());
    zlib_.avail_in = static_cast<uInt>(in.size());
    zlib_.next_out = reinterpret_cast<Bytef*>(bytes);
    zlib_.avail_out = sizeof bytes;
    const int status = inflate(&zlib_, Z_NO_FLUSH);
    zlib_.next_out = nullptr;
    source().skip(in.size() - zlib_.avail_in);
    buffer.append(bytes, sizeof bytes - zlib_.avail_out);
    if (status == Z_OK) return true;
    if (status == Z_BUF_ERROR) refuse_truncated(source(), "gzip");
    if (status != Z_STREAM_END) refuse_damaged(source(), "gzip", zlib_.msg != nullptr ? zlib_.msg : zError(status));
    inflateReset(&zlib_);
    while (source().peek().starts_with('\0')) source().skip(1);  // padding
    return !source().peek().empty();                             // another member
  }

  z_stream zlib_{};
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

// Folders and hidden files, such as those that macOS adds, do not count.
class ArchiveStream : public Layer {
 public:
  ArchiveStream(StreamPtr source, bool raw) : Layer(std::move(source)) {
    for (const auto support : {archive_read_support_filter_xz, archive_read_support_filter_bzip2,
                               archive_read_support_filter_lz4, archive_read_support_format_zip_streamable,
                               archive_read_support_format_raw, archive_read_support_format_empty})
      support(archive_.get());
    if (!raw) archive_read_support_format_tar(archive_.get());
    check(archive_read_open(archive_.get(), this, nullptr, give_bytes, nullptr));
    file_name_ = next_file();
    if (is_archive() && file_name_.empty()) refuse("{} is an archive of no file; give the data itself", name());
  }

  // If not, nothing has been taken from the source.
  bool unpacks() const { return is_archive() || archive_filter_count(archive_.get()) > 1; }
  std::string inner_name() const override { return is_archive() ? lower_case(file_name_) : Layer::inner_name(); }

 private:
  bool is_archive() const { return format() == ARCHIVE_FORMAT_ZIP || format() == ARCHIVE_FORMAT_TAR; }
  int format() const { return archive_format(archive_.get()) & ARCHIVE_FORMAT_BASE_MASK; }

  bool refill(std::string& buffer) override {
    char bytes[kOutputBytes];
    const int64_t count = check(archive_read_data(archive_.get(), bytes, sizeof bytes));
    buffer.append(bytes, count);
    if (count > 0) return true;
    if (const std::string other = next_file(); !other.empty())
      refuse("{} holds more than one file ({}, {}); unpack it and give the folder", name(), file_name_, other);
    // Read from the front, a zip ends where its directory starts. One that was cut after that is still no whole copy.
    constexpr size_t kEndRecordBytes = 22;
    if (format() != ARCHIVE_FORMAT_ZIP) return false;
    const std::string_view rest = source().peek(given_ + (size_t{1} << 20));
    const size_t end_record = rest.rfind("PK\5\6");
    source().skip(rest.size());
    if (end_record == std::string_view::npos || rest.size() - end_record < kEndRecordBytes)
      refuse_truncated(source(), "zip");
    return false;
  }

  // Empty at the end.
  std::string next_file() {
    const os::Utf8Locale names;
    for (archive_entry* entry = nullptr;;) {
      const int status = archive_read_next_header(archive_.get(), &entry);
      if (status != ARCHIVE_WARN && check(status) == ARCHIVE_EOF) return {};
      const char* path = archive_entry_pathname(entry);
      // An old archiver's names are in its code page, and on Windows a path cannot be made of such bytes.
      std::string leaf = fs::path(printable(path != nullptr ? path : "data")).filename().string();
      if (archive_entry_is_encrypted(entry) != 0) refuse("{} is encrypted; unpack it first", name());
      if (archive_entry_filetype(entry) == AE_IFREG && !leaf.starts_with('.')) return leaf;
    }
  }

  int64_t check(int64_t status) const {
    if (error_) std::rethrow_exception(error_);
    if (status >= 0) return status;
    const char* cause = archive_error_string(archive_.get());
    refuse("{} is damaged or truncated ({}); copy or download it again", name(),
           trimmed(cause != nullptr ? cause : "it breaks off"));
  }

  static la_ssize_t give_bytes(archive* /*reader*/, void* context, const void** bytes) {
    constexpr size_t kKept = size_t{1} << 18;  // more than any format needs to make itself known
    ArchiveStream& self = *static_cast<ArchiveStream*>(context);
    try {
      if (self.given_ > 2 * kKept) self.source().skip(std::exchange(self.given_, kKept) - kKept);
      const std::string_view fresh = self.source().peek(self.given_ + 1).substr(self.given_);
      self.given_ += fresh.size();
      *bytes = fresh.data();
      return std::ssize(fresh);
    } catch (...) {  // it must not pass through C
      self.error_ = std::current_exception();
      return -1;
    }
  }

  std::unique_ptr<archive, decltype(&archive_read_free)> archive_{archive_read_new(), archive_read_free};
  std::string file_name_;
  size_t given_ = 0;  // bytes that libarchive has seen and the source still holds
  std::exception_ptr error_;
};

StreamPtr unpacked_once(const StreamPtr& stream, bool raw) {
  const std::string_view head = stream->peek(4);
  uint32_t magic = 0;
  if (head.size() >= sizeof magic) std::memcpy(&magic, head.data(), sizeof magic);
  if (head.starts_with("\x1F\x8B")) return std::make_shared<GzipStream>(stream);
  if (magic == ZSTD_MAGICNUMBER || (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START)
    return std::make_shared<ZstdStream>(stream);
  if (magic == 0) return stream;  // to libarchive, zeros are an empty tar
  const auto archive = std::make_shared<ArchiveStream>(stream, raw);
  return archive->unpacks() ? archive : stream;
}

}  // namespace

StreamPtr decompressed(StreamPtr stream, bool raw) {
  constexpr int kMostLayers = 3;  // a .tar.gz in a zip
  for (int layers = raw ? 1 : kMostLayers; layers > 0; --layers) {
    StreamPtr inner = unpacked_once(stream, raw);
    if (inner == stream) break;
    stream = std::move(inner);
  }
  return stream;
}

}  // namespace lmsmith
