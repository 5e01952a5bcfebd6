// Hugging Face's tokenizer.json. Every tokenizer that can encode is made by parsing one.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tokenizer/state.h"

namespace lmsmith {

// A feature that is not implemented is refused by name.
TokenizerState parse_tokenizer_json(std::string json, const std::string& name);

// With GPT-2's pre-tokenizer. `pieces` are the bytes of each id, of which `specials` are special tokens.
std::string write_tokenizer_json(const std::vector<std::string>& pieces, const std::vector<Merge>& merges,
                                 const std::vector<Token>& specials);

// From the older vocab.json and merges.txt, with the added tokens that the folder's other files list.
std::string convert_vocab_and_merges(const fs::path& folder);

}  // namespace lmsmith
