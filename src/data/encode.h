// Data files to one stream of tokens, on every core.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "data/files.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

struct Tally {
  int64_t documents = 0;
  int64_t completions = 0;
  int64_t conversations = 0;
  int64_t tokens = 0;
  int64_t bytes = 0;          // of text
  int64_t lacking_bytes = 0;  // that the vocabulary has no token for

  int64_t examples() const { return completions + conversations; }
  Tally& operator+=(const Tally& other);
};

// Takes the tokens in order. Those of fine-tuning examples carry the marks of dataset_state.h; they never come mixed
// with others.
using TokenSink = std::function<void(std::span<const Token> tokens, bool of_examples)>;

enum class DocumentLayout : uint8_t {
  bare,       // the text's ids, and nothing else
  documents,  // with boundaries
  continued,  // the same, for tokens that will follow others
  marked,     // as `documents`, and each starts with the mark that an example has
};

struct Encoded {
  Tally tally;
  std::vector<int64_t> file_ends;  // how many tokens there are after each file
};

Encoded encode_files(std::span<const DataFile> files, const DataOptions& options, const Tokenizer& tokenizer,
                     const TokenSink& sink, DocumentLayout layout = DocumentLayout::documents);

// Each document follows the tokenizer's `begin_of_text`, or else its `end_of_text`. Where it has neither, the marker
// that ends its answers stands between documents, so that a single text stays exactly its bytes.
std::optional<Token> document_boundary(const Tokenizer& tokenizer, const DataOptions& options);

// The tokenizer to keep with data of this kind: it stops at the markers that the data has, and has a chat template if
// the data needed one.
Tokenizer tokenizer_after(const Tally& tally, const Tokenizer& tokenizer, const DataOptions& options);

// The tokenizer, with its files fetched if `files` hold text.
Tokenizer ready_to_encode(std::span<const DataFile> files, const Tokenizer& tokenizer);

[[noreturn]] void refuse_mixed_data(std::string_view where);

}  // namespace lmsmith
