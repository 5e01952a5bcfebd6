// A model's Jinja chat template, on a conversation with a tool call.
#include "../support/tokenizers.h"
#include "fuzz.h"
#include "tokenizer/chat.h"

void lmsmith::fuzz(std::string_view input) {
  const ChatMessage messages[] = {{"system", ""},
                                  {"user", " a\n"},
                                  {"assistant", "", R"({"tool_calls": [{"name": "f", "arguments": {"x": [1.5]}}]})"},
                                  {"tool", "é"},
                                  {"assistant", "b"}};
  const Tokenizer tokenizer = small_bpe().with_chat_template(std::string(input));
  Encoder encoder(tokenizer, 0);
  const TrainingExample example = encode_conversation(tokenizer, encoder, {messages}, Special::as_text);
  require(example.ids.size() == example.counted.size());
}
