// A conversation as text, laid out by the tokenizer's chat template with the variables that Transformers gives it.
#pragma once

#include <cstdint>
#include <ctime>
#include <string>

#include "tokenizer/chat.h"
#include "tokenizer/jinja/value.h"
#include "tokenizer/state.h"

namespace lmsmith {

// The part of a conversation that a span of the text came from.
struct ChatPart {
  enum class Field : uint8_t { content, tool_calls, reasoning, other, tools };

  int64_t message;  // -1 for the tools and the variables
  Field field;

  jinja::Origin origin() const { return static_cast<jinja::Origin>((message + 1) * 8 + static_cast<int>(field)); }
  static ChatPart of(jinja::Origin origin) { return {origin / 8 - 1, static_cast<Field>(origin % 8)}; }
};

class ChatRenderer {
 public:
  ChatRenderer(const TokenizerState& tokenizer, const Conversation& conversation, std::time_t now);

  // The first `messages` of them.
  jinja::Text render(size_t messages, bool add_generation_prompt) const;

  // Refuses a whole rendering that lacks something that the model should see.
  void check_complete(const jinja::Text& text) const;

 private:
  jinja::Value message_value(const ChatMessage& message, int64_t index);
  jinja::Text render(jinja::List messages, bool add_generation_prompt) const;

  const TokenizerState& tokenizer_;
  const std::string* source_;
  std::time_t now_;
  size_t input_bytes_ = 0;
  jinja::List messages_;
  jinja::Dict variables_;
  std::vector<ChatPart> required_;
};

}  // namespace lmsmith
