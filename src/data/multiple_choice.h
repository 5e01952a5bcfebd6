// HellaSwag, and any other task in its format.
#pragma once

#include <vector>

#include "platform/file.h"
#include "tokenizer/tokenizer.h"

namespace lmsmith {

struct ChoiceItem {
  std::vector<Token> context;               // never empty
  std::vector<std::vector<Token>> endings;  // at least two, none empty
  int label = 0;                            // the right ending
};

// Reads JSON Lines with `ctx`, `endings` and `label`, or llm.c's .bin, which holds GPT-2's ids and needs no tokenizer
// files. An id of `vocab` or more is an InputError.
std::vector<ChoiceItem> read_multiple_choice(const fs::path& path, const Tokenizer& tokenizer, int64_t vocab);

}  // namespace lmsmith
