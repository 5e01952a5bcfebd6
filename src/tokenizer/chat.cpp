#include "tokenizer/chat.h"

#include <algorithm>

#include "core/fail.h"
#include "core/text.h"
#include "tokenizer/jinja.h"
#include "tokenizer/state.h"

namespace lmsmith {
namespace {

constexpr uint8_t kEndByte = 0x03;

constexpr std::string_view kChatMl =
    R"({% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }})"
    R"({% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})";

// For a vocabulary without ChatML's markers. Only replies are followed by `end`: to a pretrained model it means that
// what came before no longer matters.
std::string plain_template(const Tokenizer& tokenizer) {
  return fmt::format(R"({}{{% for message in messages %}}{{{{ message['role'] + ':\n' + message['content'] }}}})"
                     R"({{% if message['role'] == 'assistant' %}}{}{{% endif %}}{{{{ '\n' }}}}{{% endfor %}})"
                     R"({{% if add_generation_prompt %}}{{{{ 'assistant:\n' }}}}{{% endif %}})",
                     tokenizer.bytes_of(tokenizer.begin_of_text().value_or(kNoToken)),
                     tokenizer.bytes_of(tokenizer.stop_ids().at(0)));
}

void check_template(const Tokenizer& tokenizer) {
  if (end_of_turn(tokenizer.state())) return;
  if (!tokenizer.stop_ids().empty() && tokenizer.chat_template() == plain_template(tokenizer)) return;
  refuse(
      "the chat template of {} is unknown: its turns end in neither ChatML's token <|im_end|> nor Llama 3's "
      "<|eot_id|>; remove chat_template from a copy of the model to get the default",
      tokenizer.name());
}

// Text runs on from fragment to fragment, as it does when Transformers encodes the rendered string.
class Transcript {
 public:
  Transcript(const Tokenizer& tokenizer, Encoder& encoder, Special special)
      : tokenizer_(tokenizer), encoder_(encoder), special_(special) {}

  TrainingExample encode(std::span<const ChatMessage> messages, bool training) {
    check_template(tokenizer_);
    const Token end = end_of_turn(tokenizer_.state()).value_or(tokenizer_.stop_ids().at(0));
    const std::string_view end_text = tokenizer_.bytes_of(end);
    const Token begin = tokenizer_.begin_of_text().value_or(kNoToken);
    const TemplateInput input{messages, !training, std::string(tokenizer_.bytes_of(begin)), std::string(end_text)};

    bool in_reply = false;
    bool counted = false;
    for (const Fragment& fragment : render_template(tokenizer_.chat_template(), input)) {
      std::string_view text = fragment.text;
      if (fragment.message != Fragment::kTemplate) {
        // A reply is encoded apart from its heading, because that is how the model will be prompted.
        in_reply = training && messages[fragment.message].role == "assistant";
        if (in_reply) flush(false);
        counted = messages[fragment.message].counted;
        pending_ += text;
        continue;
      }
      if (const size_t at = in_reply ? text.find(end_text) : std::string_view::npos; at != std::string_view::npos) {
        pending_ += text.substr(0, at);
        flush(counted, end);
        text.remove_prefix(at + end_text.size());
        in_reply = false;
      }
      if (in_reply) break;
      add_markup(text);
    }
    if (in_reply) refuse("the chat template of {} does not end a reply with {}; mend it", tokenizer_.name(), end_text);
    flush(false);
    return std::move(example_);
  }

 private:
  void add_markup(std::string_view text) {
    const Vocabulary& vocabulary = *tokenizer_.state().vocabulary;
    for (;;) {
      const Vocabulary::Match marker = vocabulary.find_added(text, Special::allowed);
      pending_ += text.substr(0, marker.position);
      if (marker.id == kNoToken) return;
      flush(false, marker.id);
      text.remove_prefix(marker.position + vocabulary.pieces[marker.id].size());
    }
  }

  void flush(bool counted, Token marker = kNoToken) {
    encoder_.encode(pending_, special_, example_.ids);
    pending_.clear();
    if (marker != kNoToken) example_.ids.push_back(marker);
    example_.mark_new_ids(counted);
  }

  const Tokenizer& tokenizer_;
  Encoder& encoder_;
  Special special_;
  std::string pending_;
  TrainingExample example_;
};

}  // namespace

std::optional<Token> end_of_turn(const TokenizerState& state) {
  for (const char* marker : {"<|im_end|>", "<|eot_id|>"}) {
    if (state.vocabulary && contains(state.chat_template, marker)) return state.vocabulary->added_id(marker);
  }
  return std::nullopt;
}

Tokenizer with_end_marker(const Tokenizer& tokenizer) {
  if (!tokenizer.stop_ids().empty()) return tokenizer;
  TokenizerState state = tokenizer.state();
  if (!tokenizer.can_encode() || state.vocabulary->lacking[kEndByte])
    refuse("the tokenizer {} has no token to end an answer with; use one that has {}", tokenizer.name(), kEndOfText);
  state.stop_ids = {state.vocabulary->bpe.id_of(kEndByte)};
  return make_tokenizer(std::move(state));
}

Tokenizer Tokenizer::for_chat() const {
  if (!chat_template().empty()) return *this;
  TokenizerState state = with_files().state();
  state.chat_template = kChatMl;
  if (const auto end = end_of_turn(state); end && state.vocabulary->added_id("<|im_start|>")) {
    state.stop_first_at(*end);
    return make_tokenizer(std::move(state));
  }
  const Tokenizer marked = with_end_marker(make_tokenizer(std::move(state)));
  state = marked.state();
  state.chat_template = plain_template(marked);
  return make_tokenizer(std::move(state));
}

std::vector<Token> Tokenizer::encode_chat(std::span<const ChatMessage> messages, Special special) const {
  const Tokenizer tokenizer = for_chat();
  Encoder encoder(tokenizer, 0);
  std::vector<Token> ids = Transcript(tokenizer, encoder, special).encode(messages, false).ids;
  warn_of_lacking_bytes(tokenizer, encoder.lacking_bytes());
  return ids;
}

TrainingExample encode_conversation(const Tokenizer& tokenizer, Encoder& encoder, const Conversation& conversation,
                                    Special special) {
  const auto has_fields = [](const ChatMessage& message) { return !message.fields.empty(); };
  if (!conversation.tools.empty() || !conversation.variables.empty() ||
      std::ranges::any_of(conversation.messages, has_fields)) {
    refuse(
        "the chat template of {} lays out only roles and contents, not tools, tool_calls or other fields; remove them",
        tokenizer.name());
  }
  return Transcript(tokenizer, encoder, special).encode(conversation.messages, true);
}

TrainingExample encode_completion(const Tokenizer& tokenizer, Encoder& encoder, std::string_view prompt,
                                  std::string_view completion, Special special) {
  const Token end = tokenizer.stop_ids().at(0);
  TrainingExample example;
  if (const auto begin = tokenizer.begin_of_text()) example.ids.push_back(*begin);
  encoder.encode(prompt, special, example.ids);
  if (example.ids.empty()) example.ids.push_back(tokenizer.end_of_text().value_or(end));  // something to predict from
  example.mark_new_ids(false);
  encoder.encode(completion, special, example.ids);
  example.ids.push_back(end);
  example.mark_new_ids(true);
  return example;
}

}  // namespace lmsmith
