// Hugging Face's tokenizer.json. Every tokenizer that can encode is made by parsing one.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.h"
#include "tokenizer/state.h"

namespace lmsmith {

// Changes a tokenizer.json before it is read, and returns whether it did.
using Amendment = std::function<bool(Json& root)>;

// A feature that is not implemented is refused by name.
TokenizerState parse_tokenizer_json(std::string json, const std::string& name, const Amendment& amend = {});

// With GPT-2's pre-tokenizer. `pieces` are the bytes of each id, of which `specials` are special tokens.
std::string write_tokenizer_json(const std::vector<std::string>& pieces, const std::vector<Merge>& merges,
                                 const std::vector<Token>& specials);

// The same with no token yet.
Json empty_tokenizer_json();
// An entry of its "added_tokens".
Json added_token_json(const Json& id, const Json& content, bool special);
// Null if `object` is none, or lacks the key.
const Json& json_member(const Json& object, std::string_view key);

}  // namespace lmsmith
