// lmsmith generate
#include <cstdio>
#include <nlohmann/json.hpp>
#include <random>

#include "cli/command.h"
#include "cli/shared_flags.h"
#include "core/fail.h"
#include "core/stopwatch.h"
#include "formats/model_file.h"
#include "infer/generator.h"
#include "infer/inference.h"
#include "io/log.h"
#include "io/terminal.h"
#include "platform/os.h"
#include "tokenizer/chat.h"
#include "tokenizer/utf8.h"

namespace lmsmith {
namespace {

struct GenerateRequest {
  std::string model;
  std::string prompt;
  std::optional<std::string> system, tokenizer, chat_template;
  std::optional<int64_t> cache;
  bool chat = false;
  bool allow_special = false;
  Sampling sampling;
  DeviceOptions device;
  bool json = false;
};

GenerateRequest parse_generate(Flags& flags) {
  GenerateRequest r{.sampling = {.seed = std::random_device()()}};
  add_model_argument(flags, r.model);
  flags.add("--prompt TEXT", r.prompt, "the text to continue (default: none, which starts a document)");
  flags.add("--chat", r.chat, "reply to the prompt, through the model's chat template");
  flags.add("--system TEXT", r.system, "the system message of --chat");
  flags.add("--max-tokens N", r.sampling.max_tokens, "the most new tokens (default: 256)");
  flags.add("--temperature X", r.sampling.temperature, "0 always takes the likeliest token (default: 0.8)");
  flags.add("--top-k N", r.sampling.top_k, "choose among this many tokens; 0 for no limit (default: 0)");
  flags.add("--top-p X", r.sampling.top_p, "choose among the tokens that make up this probability (default: 0.95)");
  flags.add("--seed N", r.sampling.seed, "the same seed gives the same text (default: a new one each time)");
  flags.add("--cache N", r.cache, "attend to at most about this many tokens, to bound memory (default: all)");
  flags.add("--allow-special", r.allow_special, "read text that spells a special token as that token");
  flags.add("--tokenizer TOKENIZER", r.tokenizer, "for a model whose files have none");
  add_chat_template_flag(flags, r.chat_template);
  add_device_flags(flags, r.device);
  add_json_flag(flags, r.json);
  flags.parse();
  r.sampling.check();
  if (r.system && !r.chat) refuse("--system is part of a chat; add --chat");
  if (r.chat_template && !r.chat) refuse("--chat-template lays out a chat; add --chat");
  if (r.cache.value_or(1) < 1) refuse("--cache is {}; use 1 or more", r.cache.value_or(1));
  return r;
}

Tokenizer tokenizer_to_use(const GenerateRequest& request, const Model& model) {
  Tokenizer tokenizer = request.tokenizer
                            ? tokenizer_for(model, Tokenizer::load(*request.tokenizer), *request.tokenizer)
                            : model.tokenizer.with_files();
  if (!tokenizer.can_decode()) {
    refuse("{} has no tokenizer, so its ids have no text; give the one that made its data with --tokenizer",
           request.model);
  }
  if (!request.chat) return tokenizer;
  tokenizer = with_template_file(tokenizer, request.chat_template);
  if (tokenizer.chat_template().empty()) {
    warn("{} has no chat template, so it has probably not been trained to reply; using the default one", request.model);
  }
  return tokenizer.for_chat();
}

std::vector<Token> prompt_for(const GenerateRequest& request, const Tokenizer& tokenizer) {
  const Special special = request.allow_special ? Special::allowed : Special::as_text;
  if (!request.chat)
    return request.prompt.empty() ? std::vector<Token>{} : tokenizer.encode_prompt(request.prompt, special);
  std::vector<ChatMessage> messages{{"user", request.prompt}};
  if (request.system) messages.insert(messages.begin(), {"system", *request.system});
  return tokenizer.encode_chat(messages, special);
}

// On a terminal the prompt comes before the continuation; a pipe gets the continuation alone.
void echo_prompt(const GenerateRequest& request) {
  if (!request.json && !request.chat && os::terminal_columns() > 0)
    std::fputs(printable(request.prompt).c_str(), stderr);
}

int generate_command(Flags& flags) {
  const GenerateRequest request = parse_generate(flags);
  const Device device = open_device(request.device);
  const Model model = load_model(request.model);
  const Tokenizer tokenizer = tokenizer_to_use(request, model);
  const std::vector<Token> prompt = prompt_for(request, tokenizer);
  const int64_t context = std::min(longest_text(model.config), request.cache.value_or(INT64_MAX));
  const int64_t capacity =
      std::min(std::ssize(prompt) + std::clamp<int64_t>(request.sampling.max_tokens, 1, context), context);
  Inference inference(device, model.config, model.weights, {.capacity = capacity});

  echo_prompt(request);
  Utf8Stream stream;
  const Stopwatch watch;
  std::optional<double> first_token_at;
  const std::vector<Token> ids = generate(inference.decoder(), tokenizer, prompt, request.sampling, [&](Token id) {
    if (!first_token_at) first_token_at = watch.seconds();
    if (!request.json) print_result(stream.push(tokenizer.bytes_of(id)));
    return true;
  });
  // The first token also pays for reading the prompt, and is left out where there are others.
  const double seconds = watch.seconds();
  const auto count = static_cast<double>(ids.size());
  const double speed = count > 1 ? (count - 1) / (seconds - first_token_at.value_or(0)) : count / seconds;
  print_result(stream.finish());
  if (!request.json) std::fputc('\n', stderr);  // where both streams go to one place, the notices start a line

  if (inference.decoder().has_slid()) {
    notice("the text is longer than the model's context of {} tokens, so the window slid past its start", context);
  }
  notice("{} tokens at {:.1f} tok/s on {}", ids.size(), speed, device.description());
  if (request.json) {
    print_json({{"prompt_ids", prompt},
                {"ids", ids},
                {"text", tokenizer.decode(ids)},
                {"tok_per_s", speed},
                {"seed", request.sampling.seed}});
  }
  return 0;
}

const Registration kGenerateCommand({.name = "generate",
                                     .topic = Topic::models,
                                     .summary = "Continue a prompt, or reply to it",
                                     .example = "lmsmith generate runs/notes --prompt \"Once upon\"\n"
                                                "lmsmith generate tuned --chat --prompt \"What is a token?\"",
                                     .run = generate_command});

}  // namespace
}  // namespace lmsmith
