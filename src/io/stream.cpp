#include "io/stream.h"

#include <unicode/ucnv.h>

#include "core/fail.h"
#include "core/text.h"
#include "platform/random_access_file.h"

namespace lmsmith {
namespace {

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

// Unlike a FileStream it is not stopped by a signal, since the save that a signal asks for reads files too.
class WholeFile : public Stream {
 public:
  explicit WholeFile(const fs::path& path) : Stream(path.string()), file_(path) {}

 private:
  bool refill(std::string& buffer) override {
    const std::string_view next = file_.bytes().substr(read_, kRefillBytes);
    buffer += next;
    read_ += next.size();
    return !next.empty();
  }

  MappedFile file_;
  size_t read_ = 0;
};

class Transcoded : public Layer {
 public:
  Transcoded(StreamPtr source, const char* encoding) : Layer(std::move(source)), encoding_(encoding) {
    from_.adoptInstead(ucnv_open(encoding, &status_));
    to_.adoptInstead(ucnv_open("UTF-8", &status_));
    ucnv_setToUCallBack(from_.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status_);
  }

 private:
  bool refill(std::string& buffer) override {
    const std::string_view bytes = source().peek().substr(0, kRefillBytes / 8);
    char text[kRefillBytes];
    const char* read = bytes.data();
    char* written = text;
    ucnv_convertEx(to_.getAlias(), from_.getAlias(), &written, std::end(text), &read, read + bytes.size(), pivot_,
                   &pivot_read_, &pivot_written_, std::end(pivot_), 0, static_cast<UBool>(bytes.empty()), &status_);
    source().skip(read - bytes.data());
    if (U_FAILURE(status_) != 0)
      refuse("{} starts as {} but has a broken character before byte {}; mend it, or save it as UTF-8", name(),
             encoding_, source().position());
    buffer.append(text, written);
    return !bytes.empty();
  }

  const char* encoding_;
  UErrorCode status_ = U_ZERO_ERROR;
  icu::LocalUConverterPointer from_, to_;
  UChar pivot_[1024]{};
  UChar* pivot_read_ = pivot_;
  UChar* pivot_written_ = pivot_;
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

std::string_view Stream::take_line() {
  std::string_view line = peek();
  while (!contains(line, "\n") && !ended_) line = peek(2 * line.size() + 1);
  line = line.substr(0, std::min(line.find('\n'), line.size() - 1) + 1);
  skip(line.size());
  return line;
}

std::string Stream::inner_name() const {
  const fs::path name = lower_case(fs::path(name_).filename().string());
  for (const char* wrapper : {".gz", ".dz", ".zst", ".zstd", ".xz", ".bz2", ".lz4"}) {
    if (name.extension() == wrapper) return name.stem();
  }
  return name;
}

StreamPtr open_file(const fs::path& path) { return std::make_shared<FileStream>(path); }

StreamPtr as_utf8(StreamPtr stream) {
  constexpr size_t kLongestMark = 5;
  const std::string_view head = stream->peek(kLongestMark).substr(0, kLongestMark);
  UErrorCode status = U_ZERO_ERROR;
  const char* encoding = ucnv_detectUnicodeSignature(head.data(), static_cast<int32_t>(head.size()), nullptr, &status);
  if (encoding == nullptr) return stream;
  if (std::string_view(encoding) != "UTF-8") stream = std::make_shared<Transcoded>(std::move(stream), encoding);
  stream->skip(stream->peek(3).substr(0, 3).size());  // the mark, as UTF-8 spells it
  return stream;
}

std::string read_text(const fs::path& path) {
  return std::string(as_utf8(std::make_shared<WholeFile>(path))->peek(SIZE_MAX));
}

}  // namespace lmsmith
