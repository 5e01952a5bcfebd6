#include "tokenizer/hf_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/text.h"
#include "io/json.h"

namespace lmsmith {
namespace {

// Null if it is missing.
const Json& member(const Json& object, const char* key) {
  static const Json null;
  return object.is_object() && object.contains(key) ? object[key] : null;
}

// The steps of a normalizer, pre-tokenizer or post-processor, with every `Sequence` opened.
void flatten(const Json& step, const char* list, std::vector<const Json*>& steps) {
  if (member(step, "type") == "Sequence") {
    for (const Json& inner : step.at(list)) flatten(inner, list, steps);
  } else if (!step.is_null()) {
    steps.push_back(&step);
  }
}

class Parser {
 public:
  Parser(const std::string& json, const std::string& name) : name_(name), root_(parse_json(json, name)) {}

  TokenizerState parse(std::string json) {
    const Json& model = member(root_, "model");
    if (!model.is_object()) refuse("{} has no \"model\", so it is not a tokenizer.json; give one that is", name_);
    check_model(model);
    for (const Json* step : steps_of("normalizer", "normalizers")) unsupported("the normalizer " + type_of(*step));
    read_pre_tokenizer();
    read_vocabulary(model);
    vocabulary_.bpe = Bpe(read_alphabet(model), read_merges(model.at("merges")));
    read_added_tokens();
    vocabulary_.json = std::move(json);

    std::optional<Token> end_of_text;
    for (const char* text : {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"}) {
      if (!end_of_text) end_of_text = vocabulary_.added_id(text);
    }
    const std::optional<Token> begin_of_text = read_begin_of_text();
    TokenizerState state = TokenizerState::of(name_, std::move(vocabulary_));
    if (state.is_bytes) state.name = "bytes";
    state.begin_of_text = begin_of_text;
    state.set_end_of_text(end_of_text);
    return state;
  }

 private:
  [[noreturn]] void unsupported(const std::string& feature) const {
    refuse("{} uses {}, which is not implemented; use a byte-level BPE like GPT-2's, SmolLM2's or Llama 3's", name_,
           feature);
  }

  static std::string type_of(const Json& step) { return step.at("type"); }

  std::vector<const Json*> steps_of(const char* key, const char* list) const {
    std::vector<const Json*> steps;
    flatten(member(root_, key), list, steps);
    return steps;
  }

  void check_unset(const Json& object, std::initializer_list<const char*> options) const {
    for (const char* option : options) {
      const Json& value = member(object, option);
      if (!value.is_null() && value != false && value != "" && value != 0)
        unsupported(fmt::format("{} = {}", option, dump_json(value)));
    }
  }

  void check_model(const Json& model) const {
    if (model.contains("type") && type_of(model) != "BPE") unsupported("the model " + type_of(model));
    if (!model.contains("merges")) unsupported("a model without merges, such as WordPiece or Unigram");
    check_unset(model, {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"});
  }

  // Digits or not, then one pattern: that of a Split, or ByteLevel's own.
  void read_pre_tokenizer() {
    Splitter& splitter = vocabulary_.splitter;
    int patterns = 0;
    bool byte_level = false;
    for (const Json* step : steps_of("pre_tokenizer", "pretokenizers")) {
      const std::string type = type_of(*step);
      if (byte_level) unsupported("the pre-tokenizer " + type + " after ByteLevel");
      if (type == "ByteLevel") {
        check_unset(*step, {"add_prefix_space"});
        patterns += static_cast<int>(member(*step, "use_regex") != false);
        byte_level = true;
      } else if (type == "Digits" && patterns == 0 && splitter.digits == Splitter::Digits::kept) {
        splitter.digits = member(*step, "individual_digits") == true ? Splitter::Digits::each : Splitter::Digits::runs;
      } else if (type == "Split") {
        splitter.pattern = read_split(*step);
        ++patterns;
      } else {
        unsupported("the pre-tokenizer " + type);
      }
    }
    if (!byte_level) unsupported("a pre-tokenizer without ByteLevel");
    if (patterns != 1)
      unsupported(patterns == 0 ? "use_regex = false without a Split" : "a Split with a second pattern");
  }

  Splitter::Pattern read_split(const Json& step) const {
    // The patterns match all of any text, so these two settings mean the same.
    const char* const keeps_matches = member(step, "invert") == true ? "Removed" : "Isolated";
    if (step.at("behavior") != keeps_matches) unsupported("a Split with the behavior " + dump_json(step["behavior"]));
    const Json& pattern = member(step.at("pattern"), "Regex");
    if (pattern == std::string(kLlama3Pattern)) return Splitter::Pattern::llama3;
    if (pattern == std::string(kGpt2Pattern)) return Splitter::Pattern::gpt2;
    unsupported("a Split with the pattern " + dump_json(step["pattern"]).substr(0, 300));
  }

  // Ids may have gaps, but not so many that a small file claims much memory.
  Token define(const Json& id, const std::string& bytes, TokenType type) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= id_limit_ || bytes.empty())
      refuse("{} gives the id {} to the token {}; ids run from 0 without large gaps, and no token is empty", name_,
             dump_json(id), dump_json(bytes));
    const Token token = id;
    if (token >= std::ssize(vocabulary_.pieces)) {
      vocabulary_.pieces.resize(token + 1);
      vocabulary_.types.resize(token + 1, TokenType::unused);
    }
    vocabulary_.pieces[token] = bytes;
    vocabulary_.types[token] = type;
    return token;
  }

  bool is_defined(const Json& id) const {
    return id.is_number_unsigned() && id.get<uint64_t>() < vocabulary_.types.size() &&
           vocabulary_.types[id] != TokenType::unused;
  }

  [[noreturn]] void refuse_second_use(const Json& id) const {
    refuse("{} gives the id {} to two tokens; mend or replace it", name_, dump_json(id));
  }

  void read_vocabulary(const Json& model) {
    const auto& vocab = model.at("vocab").get_ref<const Json::object_t&>();
    if (vocab.empty()) refuse("{} has an empty vocabulary; mend or replace it", name_);
    const bool ignore_merges = member(model, "ignore_merges") == true;
    ids_.reserve(vocab.size());
    id_limit_ = std::min(2 * std::ssize(vocab) + (1 << 18), kMaxVocabulary);
    for (const auto& [spelling, id] : vocab) {
      if (is_defined(id)) refuse_second_use(id);
      const std::optional<std::string> bytes = unspell(spelling);
      ids_[spelling] = define(id, bytes.value_or(spelling), TokenType::normal);
      if (ignore_merges && bytes) vocabulary_.whole_pieces[*bytes] = id;
    }
  }

  Bpe::ByteIds read_alphabet(const Json& model) {
    const Json& unknown = member(model, "unk_token");
    const Token stand_in = unknown.is_string() ? id_of(unknown.get<std::string>()) : kNoToken;
    Bpe::ByteIds ids{};
    for (int byte = 0; byte < 256; ++byte) {
      const Token id = id_of(spell(std::string(1, static_cast<char>(byte))));
      vocabulary_.lacking[byte] = id == kNoToken;
      ids[byte] = id == kNoToken ? stand_in : id;
    }
    if (vocabulary_.lacking.any() && stand_in != kNoToken) check_unset(model, {"fuse_unk"});
    return ids;
  }

  Token id_of(const std::string& spelling) const {
    const auto found = ids_.find(spelling);
    return found == ids_.end() ? kNoToken : found->second;
  }

  std::vector<Merge> read_merges(const Json& list) const {
    std::vector<Merge> merges;
    for (const Json& entry : list.get_ref<const Json::array_t&>()) {
      std::string left = entry.is_string() ? entry : entry.at(0);
      std::string right = entry.is_string() ? left.substr(left.find(' ') + 1) : entry.at(1).get<std::string>();
      if (entry.is_string()) left.resize(left.size() - std::min(right.size() + 1, left.size()));
      const Merge merge{id_of(left), id_of(right), id_of(left + right)};
      if (merge.left == kNoToken || merge.right == kNoToken || merge.result == kNoToken)
        refuse("{}: merge {}, {}, is not two tokens of the vocabulary that make a third; mend or replace it", name_,
               merges.size() + 1, dump_json(entry));
      merges.push_back(merge);
    }
    return merges;
  }

  void read_added_tokens() {
    for (const Json& token : member(root_, "added_tokens")) {
      check_unset(token, {"single_word", "lstrip", "rstrip"});
      const std::string text = token.at("content");
      const Json& id = token.at("id");
      if (is_defined(id) && id != id_of(text)) refuse_second_use(id);
      const TokenType type = member(token, "special") == true ? TokenType::control : TokenType::user_defined;
      vocabulary_.added.push_back(define(id, text, type));
      vocabulary_.added_starts[static_cast<uint8_t>(text[0])] = true;
    }
    std::ranges::stable_sort(vocabulary_.added, std::greater(),
                             [&](Token id) { return vocabulary_.pieces[id].size(); });
  }

  std::optional<Token> read_begin_of_text() const {
    for (const Json* step : steps_of("post_processor", "processors")) {
      if (type_of(*step) == "ByteLevel") continue;
      if (type_of(*step) != "TemplateProcessing") unsupported("the post-processor " + type_of(*step));
      const Json& first = member(step->at("single").at(0), "SpecialToken");
      if (!first.is_null()) return vocabulary_.added_id(first.at("id").get<std::string>());
    }
    return std::nullopt;
  }

  const std::string& name_;
  const Json root_;
  std::unordered_map<std::string, Token> ids_;  // by spelling
  uint64_t id_limit_ = 0;
  Vocabulary vocabulary_;
};

Json added_token(const Json& id, const Json& text, bool special) {
  Json token = Json::parse(R"({"single_word": false, "lstrip": false, "rstrip": false, "normalized": false})");
  token["id"] = id;
  token["content"] = text;
  token["special"] = special;
  return token;
}

Json empty_tokenizer() {
  return Json::parse(R"({
    "version": "1.0", "truncation": null, "padding": null, "added_tokens": [], "normalizer": null,
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
    "post_processor": null,
    "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
    "model": {"type": "BPE", "dropout": null, "unk_token": null, "continuing_subword_prefix": null,
              "end_of_word_suffix": null, "fuse_unk": false, "byte_fallback": false, "vocab": {}, "merges": []}})");
}

// By id, from tokenizer_config.json and the still older added_tokens.json.
std::map<Json, Json> listed_tokens(const fs::path& folder, const Json& vocab) {
  const auto read = [&](const char* file) { return fs::exists(folder / file) ? read_json(folder / file) : Json(); };
  std::map<Json, Json> tokens;
  const auto add_special = [&](const Json& id, const Json& text) { tokens[id] = added_token(id, text, true); };
  if (const Json& id = member(vocab, std::string(kEndOfText).c_str()); !id.is_null()) add_special(id, kEndOfText);
  const Json older = read("added_tokens.json");
  for (const auto& item : older.items()) add_special(item.value(), item.key());
  const Json config = read("tokenizer_config.json");
  for (const auto& item : member(config, "added_tokens_decoder").items()) {
    const Json id = parse_json(item.key(), (folder / "tokenizer_config.json").string());
    add_special(id, member(item.value(), "content"));
    if (item.value().is_object()) tokens[id].update(item.value());
  }
  return tokens;
}

}  // namespace

TokenizerState parse_tokenizer_json(std::string json, const std::string& name) {
  try {
    Parser parser(json, name);
    return parser.parse(std::move(json));
  } catch (const Json::exception& error) {
    refuse("{} is not a well-formed tokenizer.json ({}); mend or replace it", name, error.what());
  }
}

std::string write_tokenizer_json(const std::vector<std::string>& pieces, const std::vector<Merge>& merges,
                                 const std::vector<Token>& specials) {
  Json root = empty_tokenizer();
  Json& model = root["model"];
  for (Token id = 0; id < std::ssize(pieces); ++id) {
    const bool special = std::ranges::count(specials, id) > 0;
    model["vocab"][special ? pieces[id] : spell(pieces[id])] = id;
    if (special) root["added_tokens"].push_back(added_token(id, pieces[id], true));
  }
  for (const Merge& merge : merges)
    model["merges"].push_back(spell(pieces[merge.left]) + " " + spell(pieces[merge.right]));
  return dump_json(root, 1) + "\n";
}

std::string convert_vocab_and_merges(const fs::path& folder) {
  Json root = empty_tokenizer();
  Json& model = root["model"];
  model["vocab"] = read_json(folder / "vocab.json");
  for (auto& entry : listed_tokens(folder, model["vocab"])) root["added_tokens"].push_back(std::move(entry.second));
  if (const fs::path config = folder / "tokenizer_config.json"; fs::exists(config))
    root["pre_tokenizer"]["add_prefix_space"] = member(read_json(config), "add_prefix_space") == true;

  const MappedFile file(folder / "merges.txt");
  std::string_view text = file.bytes();
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  for (bool first = true; !text.empty(); first = false) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (!trimmed(line).empty() && !(first && line.starts_with("#version"))) model["merges"].push_back(trimmed(line));
  }
  return dump_json(root, 1) + "\n";
}

}  // namespace lmsmith
