// Finding, loading and saving tokenizers.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/text.h"
#include "hub/hub.h"
#include "io/json.h"
#include "tokenizer/chat.h"
#include "tokenizer/hf_json.h"
#include "tokenizer/llmc_bin.h"
#include "tokenizer/state.h"

namespace lmsmith {
namespace {

constexpr const char* kGpt2Name = "openai-community/gpt2";
constexpr const char* kJsonFile = "tokenizer.json";
constexpr const char* kConfigFile = "tokenizer_config.json";
constexpr const char* kLlmcFile = "tokenizer.bin";
constexpr const char* kOwnKey = "lmsmith";  // in the config, for what Hugging Face's keys cannot say

Json read_object(const fs::path& path) {
  if (!fs::exists(path)) return Json::object();
  Json value = read_json(path);
  if (!value.is_object()) refuse("{} is not a JSON object; mend or replace it", path.string());
  return value;
}

// One id, a list of them or null, without those that the tokenizer does not have.
std::vector<Token> ids_in(const Json& value, int64_t size) {
  std::vector<Token> ids;
  for (const Json& id : value) {
    if (id.is_number_unsigned() && id < size) ids.push_back(id);
  }
  return ids;
}

std::optional<Token> id_in(const Json& value, int64_t size) {
  const std::vector<Token> ids = ids_in(value, size);
  return ids.empty() ? std::nullopt : std::optional(ids[0]);
}

std::string template_in(const fs::path& folder, Json& config) {
  if (const fs::path file = folder / "chat_template.jinja"; fs::exists(file)) return read_file(file);
  const Json& templates = config["chat_template"];
  if (templates.is_string()) return templates;
  for (const Json& named : templates) {
    if (named.at("name") == "default") return named.at("template");
  }
  return {};
}

void read_special_tokens(const fs::path& folder, Json& config, TokenizerState& state) {
  if (Json& own = config[kOwnKey]; !own.is_null()) {
    state.end_of_text = id_in(own["end_of_text"], state.size);
    state.stop_ids = ids_in(own["stop_ids"], state.size);
    return;
  }
  for (const Token id : ids_in(read_object(folder / "generation_config.json")["eos_token_id"], state.size)) {
    if (std::ranges::count(state.stop_ids, id) == 0) state.stop_ids.push_back(id);
  }
  const Json& eos = config["eos_token"].is_object() ? config["eos_token"]["content"] : config["eos_token"];
  if (const auto id = eos.is_string() ? state.vocabulary->added_id(eos.get<std::string>()) : std::nullopt) {
    state.stop_first_at(*id);
    if (!state.end_of_text) state.end_of_text = id;
  }
  if (const auto id = end_of_turn(state)) state.stop_first_at(*id);
}

std::optional<TokenizerState> vocabulary_in(const fs::path& folder, Json& config) {
  if (const fs::path file = folder / kJsonFile; fs::exists(file)) return parse_tokenizer_json(read_file(file), file);
  if (fs::exists(folder / "vocab.json") && fs::exists(folder / "merges.txt"))
    return parse_tokenizer_json(convert_vocab_and_merges(folder), folder / "{vocab.json,merges.txt}");
  if (const fs::path file = folder / kLlmcFile; fs::exists(file)) return Tokenizer::load(file.string()).state();

  if (config[kOwnKey].is_null()) return std::nullopt;
  const Json& ids = config[kOwnKey]["ids"];
  if (ids == "gpt2") return Tokenizer::gpt2_ids().state();
  if (ids.is_null()) refuse("{} has lost its {}; restore the file", folder.string(), kJsonFile);
  if (!ids.is_number_unsigned() || ids < 1 || ids > INT32_MAX)
    refuse("{} claims {} ids; mend or replace it", (folder / kConfigFile).string(), dump_json(ids));
  return Tokenizer::ids_only(ids.get<int64_t>()).state();
}

Tokenizer renamed(const Tokenizer& tokenizer, std::string_view name) {
  TokenizerState state = tokenizer.state();
  state.name = name;
  return make_tokenizer(std::move(state));
}

Tokenizer load_folder(const fs::path& folder, std::string_view name) {
  std::vector<fs::path> places;
  std::error_code no_run;
  for (const auto& entry : fs::directory_iterator(folder / "checkpoints", no_run)) {
    if (entry.path().filename().string().starts_with("step-")) places.push_back(entry.path());
  }
  std::ranges::sort(places, std::greater());
  places.insert(places.begin(), folder);
  places.push_back(folder / "best");
  for (const fs::path& place : places) {
    if (const auto found = Tokenizer::find_in(place)) return *found;
  }
  refuse("{} holds no tokenizer; it needs a tokenizer.json, or a vocab.json and a merges.txt", name);
}

Tokenizer load_from_hub(std::string_view name) {
  const fs::path folder =
      hub::fetch(name, {}, {kJsonFile, kConfigFile, "chat_template.jinja", "generation_config.json"});
  if (!fs::exists(folder / kJsonFile)) hub::fetch(name, {"vocab.json", "merges.txt"}, {"added_tokens.json"});
  return renamed(load_folder(folder, name), name);
}

Tokenizer load_file(const fs::path& path) {
  const MappedFile file(path);
  const BinHeader header = BinHeader::peek(file.bytes());
  if (header.magic == BinHeader::kTokenizer) return parse_llmc_tokenizer(file.bytes(), path);
  if (header.magic == BinHeader::kModel) {
    const int64_t size = header.values[1];
    const fs::path exported = path.parent_path() / (path.stem().string() + "_tokenizer.json");
    if (fs::exists(exported)) return Tokenizer::load(exported.string());
    if (size == kGpt2Size) return Tokenizer::gpt2_ids().with_cached_files();
    refuse("{} is an llm.c model of {} ids, which holds no tokenizer; give the tokenizer's own file", path.string(),
           size);
  }
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  if (path.filename() == kJsonFile || path.filename() == "vocab.json" || path.filename() == "merges.txt")
    return load_folder(folder, folder.string());
  if (!contains(file.bytes().substr(0, 64), "{"))
    refuse("{} is neither a tokenizer.json nor an llm.c tokenizer: its magic number at byte 0 is {}, not {}",
           path.string(), header.magic, BinHeader::kTokenizer);
  return make_tokenizer(parse_tokenizer_json(std::string(file.bytes()), path));
}

bool lacks_gpt2_files(const Tokenizer& tokenizer) {
  return !tokenizer.can_encode() && tokenizer.fingerprint() == kGpt2Fingerprint;
}

}  // namespace

Tokenizer Tokenizer::load(std::string_view spec) {
  if (spec == "bytes") return bytes();
  if (spec == "gpt2") return renamed(load_from_hub(kGpt2Name), spec);
  std::error_code ignored;
  if (fs::is_directory(spec, ignored)) return load_folder(spec, spec);
  if (fs::exists(spec, ignored)) return load_file(spec);
  if (hub::is_name(spec) && !spec.ends_with(".json") && !spec.ends_with(".bin")) return load_from_hub(spec);
  refuse("there is no tokenizer '{}'; give bytes, gpt2, a tokenizer.json, a folder, an llm.c .bin or a hub name", spec);
}

std::optional<Tokenizer> Tokenizer::find_in(const fs::path& folder) {
  try {
    Json config = read_object(folder / kConfigFile);
    std::optional<TokenizerState> state = vocabulary_in(folder, config);
    if (!state) return std::nullopt;
    state->chat_template = template_in(folder, config);
    read_special_tokens(folder, config, *state);
    return make_tokenizer(std::move(*state));
  } catch (const Json::exception& error) {
    refuse("{} is not well formed ({}); mend or replace it", (folder / kConfigFile).string(), error.what());
  }
}

Tokenizer Tokenizer::with_files() const {
  const Tokenizer cached = with_cached_files();
  return lacks_gpt2_files(cached) ? load("gpt2") : cached;
}

Tokenizer Tokenizer::with_cached_files() const {
  const fs::path folder = lacks_gpt2_files(*this) ? hub::cached_snapshot(kGpt2Name) : fs::path();
  const std::optional<Tokenizer> found = folder.empty() ? std::nullopt : find_in(folder);
  return found ? renamed(*found, "gpt2") : *this;
}

void Tokenizer::save(const fs::path& folder) const {
  Json config = Json::object();
  Json& own = config[kOwnKey];
  own["stop_ids"] = stop_ids();
  if (const auto id = end_of_text()) own["end_of_text"] = *id;
  if (!can_decode()) own["ids"] = lacks_gpt2_files(*this) ? Json("gpt2") : Json(size());
  if (can_encode()) {
    config["tokenizer_class"] = "PreTrainedTokenizerFast";
    config["clean_up_tokenization_spaces"] = false;
    // Naming an ordinary token here would make Transformers treat its spelling as special.
    const auto name_if_special = [&](const char* key, std::optional<Token> id) {
      if (id && type_of(*id) == TokenType::control) config[key] = bytes_of(*id);
    };
    name_if_special("bos_token", begin_of_text());
    name_if_special("eos_token", stop_ids().empty() ? std::nullopt : std::optional(stop_ids()[0]));
  }
  if (!chat_template().empty()) config["chat_template"] = chat_template();

  make_folder(folder);
  if (can_encode()) save_json(folder / kJsonFile);
  if (!can_encode() && can_decode()) save_llmc(folder / kLlmcFile);
  write_file(folder / kConfigFile, dump_json(config, 2) + "\n");
}

void Tokenizer::save_json(const fs::path& file) const {
  if (!can_encode()) refuse("the tokenizer {} has no merges, which a tokenizer.json needs; give one that has", name());
  write_file(file, state_->vocabulary->json);
}

void Tokenizer::save_llmc(const fs::path& file) const { write_file(file, write_llmc_tokenizer(*this)); }

}  // namespace lmsmith
