// Each line is an id, the token as a Python string or bytes literal, and its length in bytes: 257 '\t\t' 2
#include "tokenizer/rwkv_world.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/text.h"
#include "tokenizer/hf_json.h"
#include "tokenizer/text_files.h"

namespace lmsmith {
namespace {

// A byte-level WordPiece with no prefix takes the longest token each time, as RWKV does. In this form the tokenizer is
// saved like any other, and Hugging Face reads it.
constexpr std::string_view kGreedyModel = R"({"type": "WordPiece", "unk_token": "<|endoftext|>",
  "continuing_subword_prefix": "", "max_input_chars_per_word": 1000000000, "vocab": {"<|endoftext|>": 0}})";

std::optional<std::string> python_literal(std::string_view text) {
  const bool of_bytes = text.starts_with('b');
  if (of_bytes) text.remove_prefix(1);
  if (text.size() < 2 || text.front() != text.back() || !contains("'\"", text.substr(0, 1))) return std::nullopt;
  return unescaped(text.substr(1, text.size() - 2), of_bytes);
}

}  // namespace

bool is_world_vocabulary(std::string_view bytes) { return bytes.starts_with("1 '") || bytes.starts_with("1 b'"); }

Tokenizer parse_world_vocabulary(std::string_view bytes, const std::string& name) {
  Json root = empty_tokenizer_json();
  root["pre_tokenizer"]["use_regex"] = false;
  root["added_tokens"].push_back(added_token_json(0, kEndOfText, true));
  root["model"] = Json::parse(kGreedyModel);
  Json& vocab = root["model"]["vocab"];
  for (int64_t number = 1; !bytes.empty(); ++number) {
    const std::string_view line = trimmed(take_line(bytes));
    if (line.empty()) continue;
    const size_t first = line.find(' ');
    const size_t last = line.rfind(' ');
    uint32_t id = 0;
    const bool has_id = first < last && std::from_chars(line.begin(), &line[first], id).ptr == &line[first];
    const std::optional<std::string> token =
        has_id ? python_literal(line.substr(first + 1, last - first - 1)) : std::nullopt;
    if (!token || line.substr(last + 1) != std::to_string(token->size()))
      refuse("{} line {} is not an id, a quoted token and its length in bytes; mend or replace the file", name, number);
    vocab[spell(*token)] = id;
  }
  return make_tokenizer(parse_tokenizer_json(dump_json(root, 1) + "\n", name));
}

}  // namespace lmsmith
