#include "data/blocks.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "core/fail.h"
#include "core/units.h"
#include "io/log.h"
#include "platform/interruption.h"
#include "platform/os.h"
#include "tokenizer/encoder.h"
#include "tokenizer/utf8.h"

namespace lmsmith {
namespace {

constexpr size_t kBlockBytes = size_t{1} << 18;
constexpr size_t kLargeBlockBytes = 8 * kBlockBytes;
constexpr int kMaxThreads = 24;  // one thread reads, and cannot feed more

// Each thread takes its turn to read a block, works on it, and waits for its turn to deliver. There is no queue, so
// memory is one block a thread.
class Pipeline {
 public:
  Pipeline(std::span<const DataFile> files, const DataOptions& options, const Tokenizer& tokenizer,
           const std::string& label)
      : files_(files), options_(options), tokenizer_(tokenizer), bar_(label, total_size(files)) {}

  void work(BlockWorker& worker) {
    while (!failed_) {
      std::unique_lock reading(read_mutex_);
      const int64_t number = blocks_read_++;
      Block block;
      std::exception_ptr error;
      try {
        if (!read(block)) return;
        if (block.bytes.size() < kLargeBlockBytes) reading.unlock();  // large blocks go one at a time
        worker.process(block);
      } catch (...) {
        error = std::current_exception();
      }
      if (error && reading) files_ = {};
      deliver(number, worker, block, error);
    }
  }

  void finish() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  static double total_size(std::span<const DataFile> files) {
    double total = 0;
    for (const DataFile& file : files) {
      if (file.pipe) return 0;
      total += static_cast<double>(file.size);
    }
    return total;
  }

  bool read(Block& block) {
    for (; !files_.empty(); files_ = files_.subspan(1), ++files_read_) {
      interruption_point();
      if (!reader_) reader_.emplace(files_[0].open(options_), files_[0].content, tokenizer_);
      block.file = files_read_;
      const bool more = reader_->next(block);
      const int64_t done = bytes_before_ + reader_->file_position();
      bar_.update(static_cast<double>(done), format_bytes(done));
      if (more) return true;
      bytes_before_ = done;
      reader_.reset();
    }
    return false;
  }

  void deliver(int64_t number, BlockWorker& worker, const Block& block, const std::exception_ptr& error) {
    std::unique_lock lock(deliver_mutex_);
    turn_.wait(lock, [&] { return blocks_delivered_ == number; });
    if (!error_) error_ = error;
    try {
      if (!error_) worker.deliver(block);
    } catch (...) {
      error_ = std::current_exception();
    }
    failed_ = error_ != nullptr;
    ++blocks_delivered_;
    turn_.notify_all();
  }

  std::mutex read_mutex_;
  std::span<const DataFile> files_;  // those still to read
  size_t files_read_ = 0;
  const DataOptions& options_;
  const Tokenizer& tokenizer_;
  std::optional<BlockReader> reader_;
  int64_t blocks_read_ = 0;
  int64_t bytes_before_ = 0;
  ProgressBar bar_;

  std::mutex deliver_mutex_;
  std::condition_variable turn_;
  int64_t blocks_delivered_ = 0;
  std::exception_ptr error_;
  std::atomic<bool> failed_ = false;
};

}  // namespace

BlockReader::BlockReader(StreamPtr stream, Content content, Tokenizer tokenizer)
    : stream_(std::move(stream)), content_(content), tokenizer_(std::move(tokenizer)) {
  if (content != Content::shard) return;
  header_ = ShardHeader::of(*stream_);
  stream_->skip(header_.offset);
}

bool BlockReader::next(Block& block) {
  block.content = content_;
  block.source = stream_->name();
  block.opens_file = !std::exchange(started_, true);
  block.first_line = line_;
  if (content_ == Content::shard) return next_ids(block);

  const size_t length = content_ == Content::text ? cut_text() : cut_lines();
  block.bytes = stream_->peek(length).substr(0, length);
  stream_->skip(length);
  if (holds_records(content_)) line_ += std::ranges::count(block.bytes, '\n');
  return length > 0;
}

// Only `wanted` bytes are looked at, so that where the cuts fall does not depend on how a pipe delivers them.
size_t BlockReader::cut_text() {
  for (size_t wanted = kBlockBytes;; wanted += kBlockBytes) {
    const std::string_view text = stream_->peek(wanted).substr(0, wanted);
    if (text.size() < wanted) return text.size();
    if (const size_t cut = last_safe_cut(tokenizer_, text, wanted - kBlockBytes)) return cut;
    if (wanted >= kMaxUncutBytes) return whole_characters(text);
  }
}

size_t BlockReader::cut_lines() {
  for (size_t wanted = kBlockBytes; wanted <= kMaxLineBytes; wanted += kBlockBytes) {
    const std::string_view text = stream_->peek(wanted).substr(0, wanted);
    if (text.size() < wanted) return text.size();
    const size_t line_end = text.substr(wanted - kBlockBytes).rfind('\n');
    if (line_end != std::string_view::npos) return wanted - kBlockBytes + line_end + 1;
  }
  refuse("{} {} {} is longer than {}; give each document a record of its own, or put a long one in a text file",
         stream_->name(), unit_of(content_), line_, format_bytes(kMaxLineBytes));
}

bool BlockReader::next_ids(Block& block) {
  const std::string_view bytes = stream_->peek(kBlockBytes).substr(0, kBlockBytes);
  const int64_t end = stream_->position() + std::ssize(bytes);
  if (bytes.size() < kBlockBytes || end > header_.file_size()) header_.check_file_size(end, block.source);
  block.ids.resize(bytes.size() / header_.width);
  unpack_ids(bytes, header_.width, block.ids);
  const int64_t first = (stream_->position() - header_.offset) / header_.width;
  check_ids(block.ids, tokenizer_.size(), block.source, first, header_.width, header_.offset);
  stream_->skip(bytes.size());
  return !bytes.empty();
}

void process_blocks(std::span<const DataFile> files, const DataOptions& options, const Tokenizer& tokenizer,
                    const std::string& label, const std::function<std::unique_ptr<BlockWorker>()>& make_worker) {
  const int threads = std::min(options.threads > 0 ? options.threads : os::usable_cores(), kMaxThreads);
  std::vector<std::unique_ptr<BlockWorker>> workers(threads);
  std::ranges::generate(workers, make_worker);
  Pipeline pipeline(files, options, tokenizer, label);
  {
    std::vector<std::jthread> others;
    for (int i = 1; i < threads; ++i) others.emplace_back([&, i] { pipeline.work(*workers[i]); });
    pipeline.work(*workers[0]);
  }
  pipeline.finish();
}

}  // namespace lmsmith
