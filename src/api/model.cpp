#include "lmsmith/model.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/fail.h"
#include "data/corpus.h"
#include "formats/export.h"
#include "generation/prompts.h"
#include "generation/sampling.h"
#include "generation/text_engine.h"
#include "infer/inference.h"
#include "platform/interruption.h"

namespace lmsmith {

struct LanguageModel::State {
  Device device;
  Model model;
  int threads = 0;
  std::optional<Prompter> text;
  // Either is kept from one call to the next, but not both: the device may not hold the weights twice.
  std::optional<TextEngine> generating;
  std::optional<Inference> probing;

  void free_device() {
    generating.reset();
    probing.reset();
  }

  // The tokenizer's files are fetched only when text is first used.
  const Prompter& prompter() { return text ? *text : text.emplace(model, PromptOptions{}); }
  const Tokenizer& tokenizer() { return prompter().tokenizer(); }

  std::string complete(Request request, const TextCallback& on_text) {
    request.sampling.check();
    const int64_t context = longest_text(model.config);
    const int64_t positions = positions_for(request, context);
    if (!generating || generating->context() < positions) {
      free_device();
      // With room to spare, so that a growing conversation seldom loads the weights again.
      const EngineShape shape{.context = std::min(2 * positions, context), .least_context = positions};
      generating.emplace(Engine(device, model.config, model.weights, shape), tokenizer());
    }
    const auto on_step = [&](std::string_view piece) { return piece.empty() || !on_text || on_text(piece); };
    return generating->complete(std::move(request), on_step).text;
  }

  Matrix probe(std::span<const Token> ids, Probed what) {
    const int64_t context = longest_text(model.config), vocab = model.config.vocab;
    if (ids.empty() || std::ssize(ids) > context)
      refuse("there are {} ids; give from 1 to the model's context of {}", ids.size(), context);
    if (const auto bad = std::ranges::find_if(ids, [&](Token id) { return id < 0 || id >= vocab; }); bad != ids.end())
      refuse("{} is not an id of this model, which has 0 to {}; use its own tokenizer", *bad, vocab - 1);
    if (!probing || !probing->probe().serves(what, std::ssize(ids))) {
      free_device();
      const int64_t length = std::min(static_cast<int64_t>(std::bit_ceil(ids.size())), context);
      probing.emplace(device, model.config, model.weights, InferenceShape{.probe = {what, length}});
    }
    return probing->probe().run(ids);
  }
};

LanguageModel::LanguageModel(const std::string& model, const DeviceOptions& device, const std::string& base)
    : state_(std::make_unique<State>(State{open_device(device), load_model(model, base), device.threads})) {}
LanguageModel::LanguageModel(LanguageModel&&) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&&) noexcept = default;
LanguageModel::~LanguageModel() = default;

std::vector<int32_t> LanguageModel::tokenize(std::string_view text) const { return state_->tokenizer().encode(text); }

std::string LanguageModel::detokenize(std::span<const int32_t> ids) const {
  return state_->tokenizer().decode_text(ids);
}

Evaluation LanguageModel::evaluate(const std::vector<std::string>& data, int64_t seq) {
  const Model& model = state_->model;
  const int64_t context = model.config.context;
  if (seq < 0 || seq > longest_text(model.config))
    refuse("seq is {}; use from 1 to the model's context of {}, or 0 for that", seq, context);
  const Dataset dataset =
      open_for_evaluation({.data = data, .threads = state_->threads}, model.tokenizer.with_cached_files());
  const EvalLoader loader(dataset, seq == 0 ? context : seq, model.config.vocab);
  if (loader.sequences() == 0)
    refuse("the data has {} token(s), and none to predict; give more text", dataset.tokens());

  state_->free_device();
  Inference inference(
      state_->device, model.config, model.weights,
      {.length = largest_of(loader.extents()).rows, .sequences = loader.sequences(), .examples = loader.extents()});
  const Score score = score_text(inference.scorer(), loader, [](double /*fraction*/) {
    interruption_point();
    return true;
  });
  return {score.loss(), std::exp(score.loss()), score.counted.tokens, score.bits_per_byte()};
}

Sampling LanguageModel::default_sampling() const { return lmsmith::default_sampling(state_->model.tokenizer); }

std::string LanguageModel::generate(std::string_view prompt, const Sampling& sampling, const TextCallback& on_text) {
  return state_->complete(state_->prompter().for_text(prompt, sampling), on_text);
}

std::string LanguageModel::chat(const std::vector<Message>& messages, const Sampling& sampling,
                                const TextCallback& on_text) {
  std::vector<ChatMessage> conversation;
  conversation.reserve(messages.size());
  for (const auto& [role, content] : messages) {
    if (role != "system" && role != "user" && role != "assistant" && role != "tool")
      refuse("message {} has the role \"{}\"; use system, user, assistant or tool", conversation.size() + 1, role);
    conversation.push_back({role, content});
  }
  Request request = state_->prompter().for_chat({conversation}, sampling);
  request.reuse_cache = true;
  return state_->complete(std::move(request), on_text);
}

Matrix LanguageModel::logits(std::span<const int32_t> ids) { return state_->probe(ids, Probed::logits); }

Matrix LanguageModel::hidden_states(std::span<const int32_t> ids) { return state_->probe(ids, Probed::hidden_states); }

void LanguageModel::export_to(const std::string& out, const ExportOptions& options) const {
  const std::string format = options.format.empty() ? export_format_of(out) : options.format;
  check_export_format(format);
  const ExportType type = parse_export_type(options.dtype, format);
  export_model(state_->model, format, {.path = out, .force = options.force}, type.floats, type.blocks);
}

}  // namespace lmsmith
