#include "data/encode.h"

#include <algorithm>
#include <optional>

#include "core/fail.h"
#include "data/blocks.h"
#include "data/dataset_state.h"
#include "data/records.h"
#include "tokenizer/chat.h"
#include "tokenizer/encoder.h"

namespace lmsmith {
namespace {

struct Job {
  const DataOptions& options;
  const Tokenizer& tokenizer;
  const TokenSink& sink;
  std::optional<Token> delimiter;
  size_t expected_bytes;
  Tally total;
};

class EncodingWorker : public BlockWorker {
 public:
  explicit EncodingWorker(Job& job)
      : job_(job), special_(job.options.allow_special ? Special::allowed : Special::as_text) {}

  void process(const Block& block) override {
    tally_ = {};
    ids_ = block.ids;
    first_place_.clear();
    if (block.content == Content::shard) {
      if (job_.delimiter) tally_.documents = std::ranges::count(ids_, *job_.delimiter);
      for (const Token id : ids_) tally_.bytes += job_.tokenizer.text_length(id);
      return;
    }
    if (!encoder_) encoder_ = std::make_unique<Encoder>(job_.tokenizer, job_.expected_bytes);
    const int64_t lacked_before = encoder_->lacking_bytes();
    if (block.content == Content::text) {
      add_text(block.bytes, block.opens_file);
    } else {
      for_each_record(block, job_.options.text_field, [&](const Record& record) { add(record); });
    }
    tally_.lacking_bytes = encoder_->lacking_bytes() - lacked_before;
  }

  void deliver(const Block& block) override {
    const bool of_examples = tally_.examples() > 0;
    if (!ids_.empty() && job_.total.tokens > 0 && of_examples != (job_.total.examples() > 0))
      refuse_mixed_data(first_place_.empty() ? block.source : first_place_);
    tally_.tokens = std::ssize(ids_);
    job_.total += tally_;
    if (!ids_.empty()) job_.sink(ids_, of_examples);
    if (block.bytes.size() > kMaxUncutBytes / 8)
      ids_ = std::vector<Token>();  // or every thread would come to hold as much
  }

 private:
  void add_text(std::string_view text, bool opens_document) {
    if (opens_document && job_.delimiter) ids_.push_back(*job_.delimiter);
    tally_.documents += static_cast<int64_t>(opens_document);
    tally_.bytes += std::ssize(text);
    encoder_->encode(text, special_, ids_);
  }

  void add(const Record& record) {
    if (first_place_.empty()) first_place_ = record.where;
    if (record.kind == Record::Kind::document) {
      add_text(record.text, true);
    } else {
      const TrainingExample example = encode_example(record);
      for (size_t i = 0; i < example.ids.size(); ++i)
        ids_.push_back(example.ids[i] | (i == 0 ? kExampleStartMark : kCountedMark * example.counted[i]));
    }
    if (tally_.documents > 0 && tally_.examples() > 0) refuse_mixed_data(record.where);
  }

  TrainingExample encode_example(const Record& record) {
    if (record.kind == Record::Kind::completion) {
      ++tally_.completions;
      if (!for_completions_) for_completions_ = with_end_marker(job_.tokenizer);
      return encode_completion(*for_completions_, *encoder_, record.text, record.completion, special_);
    }
    ++tally_.conversations;
    if (!for_chat_) for_chat_ = job_.tokenizer.for_chat();
    try {
      return encode_conversation(*for_chat_, *encoder_, {record.messages}, special_);
    } catch (const InputError& error) {
      refuse("{}: {}", record.where, error.what());
    }
  }

  Job& job_;
  Special special_;
  std::unique_ptr<Encoder> encoder_;
  std::optional<Tokenizer> for_completions_;
  std::optional<Tokenizer> for_chat_;

  // Of the present block.
  std::vector<Token> ids_;
  Tally tally_;
  std::string first_place_;
};

}  // namespace

Tally& Tally::operator+=(const Tally& other) {
  documents += other.documents;
  completions += other.completions;
  conversations += other.conversations;
  tokens += other.tokens;
  bytes += other.bytes;
  lacking_bytes += other.lacking_bytes;
  return *this;
}

Tally encode_files(std::span<const DataFile> files, const DataOptions& options, const Tokenizer& tokenizer,
                   const TokenSink& sink, bool delimit) {
  Job job{options, tokenizer, sink};
  if (delimit) job.delimiter = tokenizer.begin_of_text() ? tokenizer.begin_of_text() : tokenizer.end_of_text();
  for (const DataFile& file : files) job.expected_bytes += file.pipe ? kMaxUncutBytes : file.size;
  process_blocks(files, options, tokenizer, "tokenising", [&] { return std::make_unique<EncodingWorker>(job); });
  return job.total;
}

Tokenizer ready_to_encode(std::span<const DataFile> files, const Tokenizer& tokenizer) {
  const bool has_text = std::ranges::any_of(files, [](const DataFile& file) { return file.content != Content::shard; });
  if (!has_text) return tokenizer;
  Tokenizer whole = tokenizer.with_files();
  (void)Encoder(whole, 0);  // refuses one that cannot encode, before any text is cut at its words
  return whole;
}

void refuse_mixed_data(std::string_view where) {
  refuse("{}: fine-tuning examples and plain documents are mixed; train on one kind at a time", where);
}

}  // namespace lmsmith
