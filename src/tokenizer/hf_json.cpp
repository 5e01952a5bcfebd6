#include "tokenizer/hf_json.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "tokenizer/utf8.h"

namespace lmsmith {
namespace {

constexpr size_t kMaxPipelineSteps = 64;
constexpr size_t kMaxMatchedTokenBytes = 1024;  // for tokens that are looked for at every position
constexpr int64_t kAnyWordLength = 1'000'000'000;

// The steps of one stage of the pipeline, with every `Sequence` opened.
void flatten(const Json& step, const char* list, std::vector<const Json*>& steps) {
  if (json_member(step, "type") == "Sequence") {
    for (const Json& inner : step.at(list)) flatten(inner, list, steps);
  } else if (!step.is_null()) {
    steps.push_back(&step);
  }
}

// The byte that a token such as <0x0A> falls back on.
std::optional<uint8_t> fallback_byte(std::string_view spelling) {
  uint8_t byte = 0;
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) return std::nullopt;
  return std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr == &spelling[5] ? std::optional(byte) : std::nullopt;
}

class PipelineReader {
 public:
  PipelineReader(const Json& root, const std::string& name) : name_(name), root_(root) {}

  TokenizerState read(std::string json) {
    const Json& model = json_member(root_, "model");
    if (!model.is_object()) refuse("{} has no \"model\", so it is not a tokenizer.json; give one that is", name_);
    read_normalizer();
    read_pre_tokenizer();
    check_model(model);
    read_decoder();
    read_vocabulary(model);
    read_symbols(model);
    if (model.contains("merges")) read_merges(model.at("merges"));
    read_added_tokens();
    vocabulary_.json = std::move(json);

    const auto [before, after] = read_post_processor();
    std::optional<Token> end_of_text;
    for (const char* text : {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"}) {
      if (!end_of_text) end_of_text = vocabulary_.added_id(text);
    }
    TokenizerState state = TokenizerState::of(name_, std::move(vocabulary_));
    if (state.is_bytes) state.name = "bytes";
    state.begin_of_text = before;
    state.after_text = after;
    state.set_end_of_text(after ? after : end_of_text);
    for (const auto& [key, id] : {std::pair("bos_token", before), std::pair("eos_token", state.end_of_text)}) {
      if (id && state.vocabulary->types[*id] == TokenType::control)
        state.named_tokens[key] = state.vocabulary->spellings[*id];
    }
    return state;
  }

 private:
  using Step = PreTokenizer::Step;
  using Behavior = PreTokenizer::Behavior;
  using Prefix = PreTokenizer::Prefix;

  [[noreturn]] void unsupported(const std::string& feature) const {
    refuse("{} uses {}, which is not implemented; use a BPE tokenizer without it", name_, feature);
  }

  static std::string type_of(const Json& step) { return step.at("type"); }
  static bool is_set(const Json& object, std::string_view key) { return json_member(object, key) == true; }

  std::vector<const Json*> steps_of(const char* key, const char* list) const {
    std::vector<const Json*> steps;
    flatten(json_member(root_, key), list, steps);
    if (steps.size() > kMaxPipelineSteps)
      unsupported(fmt::format("a {} of more than {} steps", key, kMaxPipelineSteps));
    return steps;
  }

  void check_unset(const Json& object, std::initializer_list<const char*> options) const {
    for (const char* option : options) {
      const Json& value = json_member(object, option);
      if (!value.is_null() && value != false && value != "" && value != 0)
        unsupported(fmt::format("{} = {}", option, dump_json(value)));
    }
  }

  // The position of `value` among `names`.
  template <class Enum>
  Enum choice(const Json& value, std::initializer_list<const char*> names, const std::string& what) const {
    const auto found = std::ranges::find_if(names, [&](const char* name) { return value == name; });
    if (found == names.end()) unsupported(what + " " + dump_json(value));
    return static_cast<Enum>(found - names.begin());
  }

  Pattern pattern_of(const Json& step) const {
    const Json& pattern = step.at("pattern");
    if (pattern.contains("String")) return Pattern::literal(pattern.at("String"));
    try {
      return Pattern::regex(pattern.at("Regex"));
    } catch (const InputError& error) {
      refuse("{}: {}; mend or replace it", name_, error.what());
    }
  }

  void read_normalizer() {
    using enum Normalizer::Step::Kind;
    std::vector<Normalizer::Step>& steps = vocabulary_.normalizer.steps;
    for (const Json* step : steps_of("normalizer", "normalizers")) {
      const std::string type = type_of(*step);
      if (type == "Prepend") {
        steps.push_back({prepend, step->at("prepend")});
      } else if (type == "Replace") {
        steps.push_back({replace, step->at("content"), pattern_of(*step)});
      } else if (type == "Strip") {
        if (is_set(*step, "strip_left")) steps.push_back({strip_left});
        if (is_set(*step, "strip_right")) steps.push_back({strip_right});
      } else {
        steps.push_back(
            {choice<Normalizer::Step::Kind>(type, {"NFC", "NFD", "NFKC", "NFKD", "Lowercase"}, "the normalizer")});
      }
    }
  }

  void add_split(Pattern pattern, Behavior behavior, bool invert = false) {
    vocabulary_.pre_tokenizer.steps.push_back({Step::Kind::split, std::move(pattern), behavior, invert});
  }

  void add_spaces(std::string space, Prefix prefix) {
    vocabulary_.pre_tokenizer.steps.push_back(
        {.kind = Step::Kind::spaces, .space = std::move(space), .prefix = prefix});
  }

  Behavior behavior_of(const Json& step) const {
    return choice<Behavior>(step.value("behavior", "Isolated"),
                            {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"},
                            "the behavior");
  }

  Prefix prefix_of(const Json& metaspace) const {
    if (json_member(metaspace, "add_prefix_space") == false) return Prefix::never;
    return choice<Prefix>(metaspace.value("prepend_scheme", "always"), {"never", "first", "always"},
                          "the prepend_scheme");
  }

  void read_pre_tokenizer() {
    bool& byte_level = vocabulary_.model.byte_level = false;
    for (const Json* step : steps_of("pre_tokenizer", "pretokenizers")) {
      const std::string type = type_of(*step);
      if (byte_level) unsupported("the pre-tokenizer " + type + " after ByteLevel");
      if (type == "ByteLevel") {
        byte_level = true;
        if (is_set(*step, "add_prefix_space")) add_spaces(" ", Prefix::always);
        if (json_member(*step, "use_regex") != false)
          add_split(Pattern::regex(std::string(kGpt2Pattern)), Behavior::isolated);
      } else if (type == "Split") {
        add_split(pattern_of(*step), behavior_of(*step), is_set(*step, "invert"));
      } else if (type == "Digits") {
        add_split(Pattern::regex(R"(\p{N})"),
                  is_set(*step, "individual_digits") ? Behavior::isolated : Behavior::contiguous);
      } else if (type == "Punctuation") {
        add_split(Pattern::regex(R"([\p{P}$+<=>^`|~])"), behavior_of(*step));
      } else if (type == "Whitespace") {
        add_split(Pattern::regex(R"([\w\x{200C}\x{200D}]+|[^\w\x{200C}\x{200D}\s]+)"), Behavior::removed, true);
      } else if (type == "WhitespaceSplit") {
        add_split(Pattern::regex(R"(\s+)"), Behavior::removed);
      } else if (type == "Metaspace") {
        const std::string space = step->at("replacement");
        if (space.empty() || first_char(space).length != std::ssize(space))
          unsupported("a replacement that is not one character");
        add_spaces(space, prefix_of(*step));
        if (json_member(*step, "split") != false) add_split(Pattern::literal(space), Behavior::merged_with_next);
      } else {
        unsupported("the pre-tokenizer " + type);
      }
    }
    use_splitter();
  }

  // For the last steps, if it has their patterns.
  void use_splitter() {
    auto& [steps, splitter] = vocabulary_.pre_tokenizer;
    if (steps.empty() || !steps.back().isolates()) return;
    splitter = Splitter::of(steps.back().pattern.source());
    if (!splitter) return;
    steps.pop_back();
    if (steps.empty() || steps.back().pattern.source() != R"(\p{N})" || steps.back().invert) return;
    if (steps.back().behavior != Behavior::isolated && steps.back().behavior != Behavior::contiguous) return;
    splitter->digits = steps.back().behavior == Behavior::isolated ? Splitter::Digits::each : Splitter::Digits::runs;
    steps.pop_back();
  }

  // WordPiece is read in the one form that always takes the longest token.
  static bool is_greedy(const Json& model) {
    return json_member(model, "type") == "WordPiece" && json_member(model, "continuing_subword_prefix") == "" &&
           json_member(model, "max_input_chars_per_word") >= kAnyWordLength;
  }

  void check_model(const Json& model) const {
    if (is_greedy(model) && vocabulary_.model.byte_level) return;
    if (model.contains("type") && type_of(model) != "BPE") unsupported("the model " + type_of(model));
    if (!model.contains("merges")) unsupported("a model without merges, such as WordPiece or Unigram");
    check_unset(model, {"dropout", "continuing_subword_prefix", "end_of_word_suffix"});
  }

  // Every decoder that is read works on one token at a time, so each id's bytes are settled here.
  void read_decoder() {
    const std::vector<const Json*> steps = steps_of("decoder", "decoders");
    joins_with_spaces_ = vocabulary_.strips_space = steps.empty() && !vocabulary_.model.byte_level;
    bool fused = false;
    for (const Json* step : steps) {
      const std::string type = type_of(*step);
      if (vocabulary_.model.byte_level) {
        if (type != "ByteLevel") unsupported("the decoder " + type + " for a byte-level vocabulary");
      } else if (type == "Metaspace") {
        decoder_.steps.push_back({Normalizer::Step::Kind::replace, " ", Pattern::literal(step->at("replacement"))});
        vocabulary_.strips_space = prefix_of(*step) != Prefix::never;
      } else if (type == "Replace") {
        decoder_.steps.push_back({Normalizer::Step::Kind::replace, step->at("content"), pattern_of(*step)});
      } else if (type == "Strip" && fused && step->at("content") == " " && step->at("start") <= 1 &&
                 step->at("stop") == 0) {
        vocabulary_.strips_space = step->at("start") == 1;
      } else if (type == "Fuse") {
        fused = true;
      } else if (type != "ByteFallback") {
        unsupported("the decoder " + type);
      }
    }
  }

  std::string decoded(const std::string& spelling, TokenType type) const {
    if (vocabulary_.model.byte_level)
      return type == TokenType::normal ? unspell(spelling).value_or(spelling) : spelling;
    return (joins_with_spaces_ ? " " : "") + decoder_.apply(spelling, Place::start);
  }

  // Ids may have gaps, but not so many that a small file claims much memory.
  Token define(const Json& id, const std::string& spelling, TokenType type) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= id_limit_ || spelling.empty())
      refuse("{} gives the id {} to the token {}; ids run from 0 without large gaps, and no token is empty", name_,
             dump_json(id), dump_json(spelling));
    const Token token = id;
    if (token >= std::ssize(vocabulary_.pieces)) {
      vocabulary_.pieces.resize(token + 1);
      vocabulary_.spellings.resize(token + 1);
      vocabulary_.types.resize(token + 1, TokenType::unused);
    }
    vocabulary_.pieces[token] = decoded(spelling, type);
    vocabulary_.spellings[token] = spelling;
    vocabulary_.types[token] = type;
    return token;
  }

  void check_free(const Json& id, const std::string& spelling) const {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= vocabulary_.types.size()) return;
    if (vocabulary_.types[id] != TokenType::unused && vocabulary_.spellings[id] != spelling)
      refuse("{} gives the id {} to two tokens; mend or replace it", name_, dump_json(id));
  }

  void check_length(const std::string& token) const {
    if (token.size() > kMaxMatchedTokenBytes)
      unsupported(fmt::format("a token of more than {} bytes", kMaxMatchedTokenBytes));
  }

  void read_vocabulary(const Json& json) {
    TokenModel& model = vocabulary_.model;
    const auto& vocab = json.at("vocab").get_ref<const Json::object_t&>();
    if (vocab.empty()) refuse("{} has an empty vocabulary; mend or replace it", name_);
    const bool ignore_merges = is_set(json, "ignore_merges");
    const bool greedy = is_greedy(json);
    ids_.reserve(vocab.size());
    id_limit_ = std::min(2 * std::ssize(vocab) + (1 << 18), kMaxVocabulary);
    for (const auto& [spelling, number] : vocab) {
      check_free(number, spelling);
      const Token id = ids_[spelling] = define(number, spelling, TokenType::normal);
      if (!ignore_merges && !greedy) continue;
      const std::optional<std::string> text = model.byte_level ? unspell(spelling) : spelling;
      if (text && ignore_merges) model.whole_pieces[*text] = id;
      if (text && greedy && json_member(json, "unk_token") != spelling) {
        check_length(*text);
        model.greedy.insert(*text, id);
      }
    }
  }

  void read_symbols(const Json& json) {
    TokenModel& model = vocabulary_.model;
    if (const Json& unknown = json_member(json, "unk_token"); unknown.is_string()) model.unknown = id_of(unknown);
    model.fuse_unknown = is_set(json, "fuse_unk");
    model.byte_ids.fill(kNoToken);
    if (model.byte_level) {
      for (int byte = 0; byte < 256; ++byte) {
        const std::string text(1, static_cast<char>(byte));
        model.byte_ids[byte] = id_of(spell(text));
        if (model.byte_ids[byte] == kNoToken) check_unset(json, {"byte_fallback"});
        if (is_greedy(json) && model.greedy.longest_prefix(text).length == 0)
          unsupported("WordPiece without every byte");
      }
      return;
    }
    for (const auto& [spelling, id] : ids_) {
      const Utf8Char c = first_char(spelling);
      if (c.length == std::ssize(spelling)) model.character_ids[c.code] = id;
      if (const auto byte = fallback_byte(spelling); byte && is_set(json, "byte_fallback")) {
        model.byte_ids[*byte] = id;
        vocabulary_.pieces[id] = static_cast<char>(*byte);
        vocabulary_.types[id] = TokenType::byte;
      }
    }
  }

  Token id_of(const std::string& spelling) const {
    const auto found = ids_.find(spelling);
    return found == ids_.end() ? kNoToken : found->second;
  }

  void read_merges(const Json& list) {
    TokenModel& model = vocabulary_.model;
    if (!model.byte_level && model.whole_pieces.empty() && id_of(std::string(kMetaspace)) != kNoToken)
      model.ends_word.set();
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
      // The spelling of a byte or of the unknown token does not say which text it stands for.
      const bool opaque = vocabulary_.types[merge.left] == TokenType::byte || merge.left == model.unknown ||
                          vocabulary_.types[merge.right] == TokenType::byte || merge.right == model.unknown;
      if (opaque) model.ends_word.reset();
      if (right.starts_with(kMetaspace)) model.ends_word.reset(static_cast<uint8_t>(left.back()));
    }
    model.bpe = Bpe(std::move(merges));
  }

  void read_added_tokens() {
    for (const Json& json : json_member(root_, "added_tokens")) {
      AddedToken token{kNoToken,
                       json.at("content"),
                       is_set(json, "special"),
                       is_set(json, "single_word"),
                       is_set(json, "lstrip"),
                       is_set(json, "rstrip")};
      check_length(token.content);
      check_free(json.at("id"), token.content);
      token.id = define(json.at("id"), token.content, token.special ? TokenType::control : TokenType::user_defined);
      const bool normalized = is_set(json, "normalized");
      vocabulary_.added.add(token);
      if (normalized) token.content = vocabulary_.normalizer.apply(token.content, Place::start);
      (normalized ? vocabulary_.added_normalized : vocabulary_.added_raw).add(std::move(token));
    }
  }

  // The tokens before and after every text.
  std::array<std::optional<Token>, 2> read_post_processor() const {
    std::array<std::optional<Token>, 2> around;
    const auto put = [&](bool after, const std::string& spelling) {
      if (around[after]) unsupported("a post-processor that puts several tokens on one side of a text");
      around[after] = vocabulary_.added_id(spelling);
      if (!around[after] && id_of(spelling) != kNoToken) around[after] = id_of(spelling);
      if (!around[after])
        refuse("{}: the post-processor adds {}, which is no token; mend or replace it", name_, spelling);
    };
    for (const Json* step : steps_of("post_processor", "processors")) {
      const std::string type = type_of(*step);
      if (type == "TemplateProcessing") {
        for (bool after = false; const Json& item : step->at("single")) {
          after = after || item.contains("Sequence");
          if (!item.contains("SpecialToken")) continue;
          const std::string name = item.at("SpecialToken").at("id");
          const Json& tokens = json_member(json_member(json_member(*step, "special_tokens"), name), "tokens");
          for (const Json& spelling : tokens.is_null() ? Json(name) : tokens) put(after, spelling);
        }
      } else if (type == "RobertaProcessing" || type == "BertProcessing") {
        put(false, step->at("cls").at(0));
        put(true, step->at("sep").at(0));
      } else if (type != "ByteLevel") {  // which changes only offsets
        unsupported("the post-processor " + type);
      }
    }
    return around;
  }

  const std::string& name_;
  const Json& root_;
  std::unordered_map<std::string, Token> ids_;  // by spelling
  uint64_t id_limit_ = 0;
  Normalizer decoder_;  // a decoder's replacements are a normalizer's
  bool joins_with_spaces_ = false;
  Vocabulary vocabulary_;
};

}  // namespace

const Json& json_member(const Json& object, std::string_view key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

Json added_token_json(const Json& id, const Json& content, bool special) {
  return {{"id", id},        {"content", content}, {"special", special},    {"single_word", false},
          {"lstrip", false}, {"rstrip", false},    {"normalized", !special}};
}

Json empty_tokenizer_json() {
  return Json::parse(R"({
    "version": "1.0", "truncation": null, "padding": null, "added_tokens": [], "normalizer": null,
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
    "post_processor": null,
    "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
    "model": {"type": "BPE", "dropout": null, "unk_token": null, "continuing_subword_prefix": null,
              "end_of_word_suffix": null, "fuse_unk": false, "byte_fallback": false, "vocab": {}, "merges": []}})");
}

TokenizerState parse_tokenizer_json(std::string json, const std::string& name, const Amendment& amend) {
  try {
    Json root = parse_json(json, name);
    if (amend && json_member(root, "model").is_object() && amend(root)) json = dump_json(root, 1) + "\n";
    return PipelineReader(root, name).read(std::move(json));
  } catch (const Json::exception& error) {
    refuse("{} is not a well-formed tokenizer.json ({}); mend or replace it", name, error.what());
  }
}

std::string write_tokenizer_json(const std::vector<std::string>& pieces, const std::vector<Merge>& merges,
                                 const std::vector<Token>& specials) {
  Json root = empty_tokenizer_json();
  Json& model = root["model"];
  for (Token id = 0; id < std::ssize(pieces); ++id) {
    const bool special = std::ranges::count(specials, id) > 0;
    model["vocab"][special ? pieces[id] : spell(pieces[id])] = id;
    if (special) root["added_tokens"].push_back(added_token_json(id, pieces[id], true));
  }
  for (const Merge& merge : merges)
    model["merges"].push_back(spell(pieces[merge.left]) + " " + spell(pieces[merge.right]));
  return dump_json(root, 1) + "\n";
}

}  // namespace lmsmith
