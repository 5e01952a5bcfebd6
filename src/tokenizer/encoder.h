// Encoding much text: it remembers common words, and finds where a stream may be cut for other threads.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "tokenizer/tokenizer.h"

namespace lmsmith {

// For one thread.
class Encoder {
 public:
  // `expected_bytes` of text in all decide how much it remembers, up to 4 MiB. A tokenizer that cannot encode is
  // refused.
  explicit Encoder(Tokenizer tokenizer, size_t expected_bytes = SIZE_MAX);

  // Appends. The text after a cut is `Place::continued`.
  void encode(std::string_view text, Special special, std::vector<Token>& out, Place place = Place::start);
  // For the text between two added tokens: the pipeline from the normalizer on.
  void encode_between(std::string_view text, Special special, std::vector<Token>& out, Place place);

  // Bytes met so far for which the vocabulary has no token.
  int64_t lacking_bytes() const { return lacking_bytes_; }

 private:
  using Key = std::array<uint64_t, 2>;  // up to 15 bytes, and their count

  struct alignas(32) Word {
    Key key{};
    std::array<Token, 4> ids{};  // kNoToken after the last
  };

  // A piece whose place in `words_` is on its way from memory.
  struct Lookup {
    std::string_view piece;
    Key key;
    Word* word;
  };

  void encode_normalized(std::string_view text, std::vector<Token>& out, Place place);
  void finish(const Lookup& lookup, std::vector<Token>& out);

  Tokenizer tokenizer_;
  std::vector<Word> words_;  // a newcomer takes the place of whatever shares its hash
  int64_t lacking_bytes_ = 0;
};

// The last position from `from` on at which `text` can be cut with no effect on the ids, whatever comes after it; 0 if
// there is none.
size_t last_safe_cut(const Tokenizer& tokenizer, std::string_view text, size_t from = 0);

// Tells the user of `count` lacking bytes, if there were any.
void warn_of_lacking_bytes(const Tokenizer& tokenizer, int64_t count);

}  // namespace lmsmith
