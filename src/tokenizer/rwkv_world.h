// RWKV's World vocabulary, rwkv_vocab_v20230424.txt.
#pragma once

#include <string>
#include <string_view>

#include "tokenizer/tokenizer.h"

namespace lmsmith {

bool is_world_vocabulary(std::string_view bytes);

// Id 0, which the file leaves out, is the end of text.
Tokenizer parse_world_vocabulary(std::string_view bytes, const std::string& name);

}  // namespace lmsmith
