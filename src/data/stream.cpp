#include "data/stream.h"

#include "core/fail.h"
#include "core/text.h"
#include "platform/random_access_file.h"
#include "tokenizer/utf8.h"

namespace lmsmith {
namespace {

using namespace std::string_view_literals;

class FileStream : public Stream {
 public:
  explicit FileStream(const fs::path& path)
      : Stream(path == "-" ? "standard input" : path.string()), file_(path, RandomAccessFile::Mode::read) {}

 private:
  bool refill(std::string& buffer) override {
    char bytes[kRefillBytes];
    const int64_t count = file_.read_next(bytes, sizeof bytes);
    buffer.append(bytes, count);
    return count > 0;
  }

  RandomAccessFile file_;
};

class Utf16Stream : public Layer {
 public:
  Utf16Stream(StreamPtr source, bool big_endian) : Layer(std::move(source)), high_(big_endian ? 0 : 1) {}

 private:
  bool refill(std::string& buffer) override {
    const std::string_view bytes = source().peek(4);
    const auto unit = [&](size_t at) {
      return static_cast<uint8_t>(bytes[at + high_]) << 8 | static_cast<uint8_t>(bytes[at + 1 - high_]);
    };
    size_t at = 0;
    while (at + 2 <= bytes.size()) {
      const int32_t first = unit(at);
      const bool single = first < 0xD800 || first > 0xDFFF;
      if (!single && (first >= 0xDC00 || at + 4 > bytes.size() || unit(at + 2) >> 10 != 0xDC00 >> 10)) break;
      append_utf8(buffer, single ? first : 0x10000 + ((first & 0x3FF) << 10 | (unit(at + 2) & 0x3FF)));
      at += single ? 2 : 4;
    }
    if (at == 0 && !bytes.empty())
      refuse("{} starts as UTF-16 but has half a character at byte {}; mend it, or pass --raw to read it as bytes",
             name(), source().position());
    source().skip(at);
    return at > 0;
  }

  size_t high_;  // which byte of a unit is the high one
};

}  // namespace

std::string_view Stream::peek(size_t count) {
  if (buffer_.size() - used_ < count) {
    buffer_.erase(0, used_);
    used_ = 0;
    while (buffer_.size() < count && !ended_) ended_ = !refill(buffer_);
  }
  return std::string_view(buffer_).substr(used_);
}

void Stream::skip(size_t count) {
  used_ += count;
  position_ += static_cast<int64_t>(count);
}

std::string Stream::inner_name() const {
  const fs::path name = lower_case(fs::path(name_).filename().string());
  for (const char* wrapper : {".gz", ".dz", ".zst", ".zstd"}) {
    if (name.extension() == wrapper) return name.stem();
  }
  return name;
}

StreamPtr open_file(const fs::path& path) { return std::make_shared<FileStream>(path); }

StreamPtr as_utf8(StreamPtr stream) {
  const std::string_view head = stream->peek(4);
  if (head.starts_with("\xFF\xFE\0\0"sv) || head.starts_with("\0\0\xFE\xFF"sv))
    refuse("{} is UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`, or pass --raw to read it as bytes",
           stream->name());
  if (head.starts_with("\xEF\xBB\xBF")) stream->skip(3);
  if (!head.starts_with("\xFF\xFE") && !head.starts_with("\xFE\xFF")) return stream;
  stream->skip(2);
  return std::make_shared<Utf16Stream>(std::move(stream), head[0] == '\xFE');
}

}  // namespace lmsmith
