// A tokenizer as llama.cpp reads it.
#include <algorithm>
#include <array>

#include "core/fail.h"
#include "core/text.h"
#include "formats/gguf.h"
#include "tokenizer/state.h"

namespace lmsmith {
namespace {

// llama.cpp ends generation at each of these.
constexpr std::array kStopKeys{"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                               "tokenizer.ggml.eom_token_id"};

constexpr int32_t kUnknownTokenType = 2;

// llama.cpp knows each way of splitting text by a name.
struct GgufPreTokenizer {
  const char* name;
  std::string_view pattern;
  bool ignores_merges;
  Splitter::Digits digits = Splitter::Digits::kept;
};

constexpr std::string_view kO200kPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kTekkenPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr GgufPreTokenizer kGgufPreTokenizers[] = {
    {"gpt-2", kGpt2Pattern, false},      {"smollm", kGpt2Pattern, false, Splitter::Digits::each},
    {"llama-bpe", kLlama3Pattern, true}, {"smaug-bpe", kLlama3Pattern, false},
    {"qwen2", kQwen2Pattern, false},     {"gpt-4o", kO200kPattern, false},
    {"tekken", kTekkenPattern, true},
};

[[noreturn]] void refuse_pipeline(const Tokenizer& tokenizer) {
  refuse("llama.cpp has no tokenizer that splits text as {} does; export with --format hf", tokenizer.name());
}

void add_byte_level_keys(GgufKeys& keys, const Tokenizer& tokenizer) {
  const Vocabulary& vocabulary = *tokenizer.state().vocabulary;
  const auto& [steps, splitter] = vocabulary.pre_tokenizer;
  // llama.cpp has no normalizer, and runs the models that ask for NFC without.
  const auto is_nfc = [](const Normalizer::Step& step) { return step.kind == Normalizer::Step::Kind::nfc; };
  if (steps.size() != (splitter ? 0 : 1) || !std::ranges::all_of(vocabulary.normalizer.steps, is_nfc))
    refuse_pipeline(tokenizer);
  const auto* known = std::ranges::find_if(kGgufPreTokenizers, [&](const GgufPreTokenizer& pre) {
    if (pre.ignores_merges == vocabulary.model.whole_pieces.empty()) return false;
    if (!splitter) return steps[0].isolates() && steps[0].pattern.source() == pre.pattern;
    const std::optional<Splitter> theirs = Splitter::of(pre.pattern);
    return theirs && theirs->kind == splitter->kind && pre.digits == splitter->digits;
  });
  if (known == std::end(kGgufPreTokenizers)) refuse_pipeline(tokenizer);
  keys.add_text("tokenizer.ggml.model", "gpt2");
  keys.add_text("tokenizer.ggml.pre", known->name);
  keys.add_texts("tokenizer.ggml.merges", tokenizer.merges());
}

// llama.cpp writes each space as ▁, splits nowhere, and first joins the pair whose result has the highest score.
void add_sentencepiece_keys(GgufKeys& keys, const Tokenizer& tokenizer, int64_t vocab) {
  const Vocabulary& vocabulary = *tokenizer.state().vocabulary;
  const auto pieces_of = [&](std::string_view text) {
    return vocabulary.pre_tokenizer.apply_steps(vocabulary.normalizer.apply(text, Place::start), Place::start);
  };
  const TextPieces probe = pieces_of("Aé ﬁ  1,\n");
  const bool prefixed = probe.text.starts_with(kMetaspace);
  if (probe.ends.size() != 1 || probe.text.substr(prefixed ? kMetaspace.size() : 0) != "Aé▁ﬁ▁▁1,\n" ||
      vocabulary.pre_tokenizer.splitter || std::ranges::count(vocabulary.model.byte_ids, kNoToken) > 0) {
    refuse_pipeline(tokenizer);
  }
  const std::vector<Merge>& merges = vocabulary.model.bpe.merges();
  std::vector<float> scores(vocab, -static_cast<float>(merges.size()));
  for (size_t rank = merges.size(); rank-- > 0;) scores[merges[rank].result] = -static_cast<float>(rank);
  keys.add_text("tokenizer.ggml.model", "llama");
  keys.add_numbers("tokenizer.ggml.scores", scores);
  keys.add_flag("tokenizer.ggml.add_space_prefix", prefixed);
}

// RWKV's greedy matcher takes any bytes, with no merges.
bool is_greedy(const Tokenizer& tokenizer) {
  const Vocabulary& vocabulary = *tokenizer.state().vocabulary;
  const auto& [steps, splitter] = vocabulary.pre_tokenizer;
  return tokenizer.is_bytes() ||
         (!vocabulary.model.greedy.empty() && !splitter && steps.empty() && vocabulary.normalizer.steps.empty());
}

void add_vocabulary(GgufKeys& keys, const Tokenizer& tokenizer, int64_t vocab) {
  const TokenModel& model = tokenizer.state().vocabulary->model;
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  for (Token id = 0; id < vocab; ++id) {
    TokenType type = tokenizer.type_of(id);
    std::string& token =
        tokens.emplace_back(type == TokenType::unused ? fmt::format("<|unused_{}|>", id) : tokenizer.spelling(id));
    if (type == TokenType::normal && is_greedy(tokenizer)) {
      token.clear();
      for (const uint8_t byte : tokenizer.bytes_of(id)) token += fmt::format("\\x{:02x}", byte);
      // llama.cpp would print the byte that ends a reply.
      if (std::ranges::count(tokenizer.stop_ids(), id) > 0) type = TokenType::control;
    }
    if (type == TokenType::user_defined) token = tokenizer.bytes_of(id);  // which is matched before spaces become ▁
    types.push_back(id == model.unknown && !model.byte_level ? kUnknownTokenType : static_cast<int32_t>(type));
  }
  keys.add_texts("tokenizer.ggml.tokens", tokens);
  keys.add_integers("tokenizer.ggml.token_type", types);
}

}  // namespace

void add_tokenizer_keys(GgufKeys& keys, const Tokenizer& tokenizer, int64_t vocab) {
  if (!tokenizer.can_encode()) {
    refuse("GGUF holds the tokenizer, and this model comes with none that can encode; name one with --tokenizer");
  }
  if (tokenizer.size() > vocab) {
    refuse("the tokenizer {} has {} ids, more than the model's {}; name one that fits with --tokenizer",
           tokenizer.name(), tokenizer.size(), vocab);
  }
  if (is_greedy(tokenizer)) {
    keys.add_text("tokenizer.ggml.model", "rwkv");
  } else if (!tokenizer.state().vocabulary->model.greedy.empty()) {
    refuse_pipeline(tokenizer);
  } else if (tokenizer.state().vocabulary->model.byte_level) {
    add_byte_level_keys(keys, tokenizer);
  } else {
    add_sentencepiece_keys(keys, tokenizer, vocab);
  }
  add_vocabulary(keys, tokenizer, vocab);

  if (const auto id = tokenizer.bos_id()) keys.add_count("tokenizer.ggml.bos_token_id", *id);
  if (const auto id = tokenizer.named_id("pad_token")) keys.add_count("tokenizer.ggml.padding_token_id", *id);
  if (const auto id = tokenizer.named_id("unk_token")) keys.add_count("tokenizer.ggml.unknown_token_id", *id);
  keys.add_flag("tokenizer.ggml.add_bos_token", tokenizer.begin_of_text().has_value());
  // A template's eos_token is the first, so that goes to the token that Transformers calls so.
  std::vector<Token> stops = tokenizer.stop_ids();
  if (contains(tokenizer.chat_template(), "eos_token"))
    std::ranges::stable_partition(stops, [&](Token id) { return id == tokenizer.named_id("eos_token"); });
  for (size_t i = 0; i < std::min(stops.size(), kStopKeys.size()); ++i) keys.add_count(kStopKeys[i], stops[i]);
  if (!tokenizer.chat_template().empty()) keys.add_text("tokenizer.chat_template", tokenizer.chat_template());
  for (const auto& [name, source] : tokenizer.state().other_templates)
    keys.add_text("tokenizer.chat_template." + name, source);
}

}  // namespace lmsmith
