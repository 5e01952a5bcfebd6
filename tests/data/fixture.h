// A scratch folder with a token cache of its own, and makers of the files that tests read.
#pragma once

#include <string>
#include <vector>

#include "data/corpus.h"
#include "data/shard_format.h"
#include "support/environment.h"
#include "support/testing.h"
#include "support/tokenizers.h"

namespace lmsmith {

inline std::string shard_of(const std::vector<Token>& ids, int width = 2) {
  std::string bytes;
  pack_ids(ids, width, bytes);
  return ShardHeader{width, std::ssize(ids)}.bytes() + bytes;
}

inline std::vector<Token> ids_of(const Dataset& data) {
  std::vector<Token> ids(data.tokens());
  data.read(0, ids, INT32_MAX);
  return ids;
}

inline std::string text_of(const Dataset& data) { return Tokenizer::bytes().decode(ids_of(data)); }

class DataTest : public testing::Test {
 protected:
  // All of one file, as training data.
  Dataset open(const std::string& name, std::string_view contents, DataOptions options = {},
               const Tokenizer& tokenizer = Tokenizer::bytes()) const {
    options.data = {folder_.write(name, contents)};
    options.val_fraction = 0;
    return open_corpus(options, tokenizer).train;
  }

  TempFolder folder_;
  TempFolder cache_;
  ScopedVariable variable_{"LMSMITH_CACHE", cache_.path()};
};

}  // namespace lmsmith
