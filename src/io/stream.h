// Bytes from a file or a pipe, the layers that unpack them, and the one place where they become text.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "platform/file.h"

namespace lmsmith {

class Stream {
 public:
  explicit Stream(std::string name) : name_(std::move(name)) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  const std::string& name() const { return name_; }

  // The unread bytes at hand: at least `count`, unless the stream ends first. Valid until the next `peek`.
  std::string_view peek(size_t count = 1);
  void skip(size_t count);
  std::string_view take_line();  // with its line feed, if it has one; valid as long as a `peek`
  int64_t position() const { return position_; }

  // How far the file underneath has been read.
  virtual int64_t file_position() const { return position_; }
  // The name that tells the content's format: for "a.JSONL.gz" it is "a.jsonl".
  virtual std::string inner_name() const;

 protected:
  static constexpr size_t kRefillBytes = size_t{1} << 16;

  // Appends some bytes, possibly none; false at the end.
  virtual bool refill(std::string& buffer) = 0;

 private:
  std::string name_;
  std::string buffer_;
  size_t used_ = 0;
  int64_t position_ = 0;
  bool ended_ = false;
};

using StreamPtr = std::shared_ptr<Stream>;

// A stream that reads from another.
class Layer : public Stream {
 public:
  explicit Layer(StreamPtr source) : Stream(source->name()), source_(std::move(source)) {}
  int64_t file_position() const override { return source_->file_position(); }
  std::string inner_name() const override { return source_->inner_name(); }

 protected:
  Stream& source() const { return *source_; }

 private:
  StreamPtr source_;
};

StreamPtr open_file(const fs::path& path);  // "-" is standard input

// Text with a byte-order mark comes as UTF-8 without it, and any other byte for byte.
StreamPtr as_utf8(StreamPtr stream);
std::string read_text(const fs::path& path);  // all of a file, in that way

}  // namespace lmsmith
