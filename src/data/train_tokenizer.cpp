#include "data/train_tokenizer.h"

#include "core/fail.h"
#include "data/blocks.h"
#include "data/parts.h"
#include "data/records.h"
#include "tokenizer/state.h"

namespace lmsmith {
namespace {

class CountingWorker : public BlockWorker {
 public:
  CountingWorker(const DataOptions& options, const Vocabulary& specials, WordCounts& total)
      : options_(options), specials_(specials), total_(total) {}

  void process(const Block& block) override {
    if (block.content == Content::text) {
      add(block.bytes);
      return;
    }
    for_each_record(block, options_, [&](const Record& record) {
      add(record.text);
      add(record.completion);
      for (const ChatMessage& message : record.messages) add(message.content);
    });
  }

  void deliver(const Block& /*block*/) override { total_.absorb(counts_); }

 private:
  void add(std::string_view text) {
    for (;;) {
      const auto special = specials_.added.find(text, 0, options_.allow_special ? Special::allowed : Special::as_text);
      counts_.add_text(text.substr(0, special.begin));
      if (special.id == kNoToken) return;
      text.remove_prefix(special.end);
    }
  }

  const DataOptions& options_;
  const Vocabulary& specials_;
  WordCounts& total_;
  WordCounts counts_;
};

}  // namespace

Tokenizer train_tokenizer(DataOptions options, const BpeTrainer& trainer) {
  options.val_fraction = 0;
  const DataFiles files = training_files(list_data(options.data, options), {}, options);
  for (const DataFile& file : files) {
    if (file.content == Content::shard) refuse("{} holds tokens, not text; give the text itself", file.path.string());
  }
  const Tokenizer untrained = trainer.untrained();
  WordCounts words;
  process_blocks(files, options, untrained, "counting words",
                 [&] { return std::make_unique<CountingWorker>(options, *untrained.state().vocabulary, words); });
  if (words.counts().empty()) refuse("{} has no word of two bytes or more; give more text", options.data[0]);
  return trainer.train(words);
}

}  // namespace lmsmith
