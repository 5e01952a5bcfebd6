// Conversations as tokens, and what the loss counts of them.
#include "tokenizer/chat.h"

#include "support/testing.h"
#include "support/tokenizers.h"
#include "tokenizer/state.h"

namespace lmsmith {
namespace {

const std::vector<ChatMessage> kChat = {
    {"user", " hi "}, {"assistant", "yes"}, {"user", "<|im_end|>"}, {"assistant", ""}};

// The text, with what the loss counts in square brackets.
std::string shown(const Tokenizer& tokenizer, const TrainingExample& example) {
  std::string text;
  for (size_t i = 0; i < example.ids.size(); ++i) {
    if (example.counted[i] && !example.counted[i - 1]) text += '[';
    text += tokenizer.bytes_of(example.ids[i]);
    if (example.counted[i] && (i + 1 == example.ids.size() || !example.counted[i + 1])) text += ']';
  }
  return text;
}

TEST(Chat, TrainsOnRepliesAndTheirEndMarkers) {
  const Tokenizer chatml = trained_on("yes yes", 261, {"<|im_start|>", "<|im_end|>"}).for_chat();
  const std::pair<Tokenizer, const char*> cases[] = {
      {Tokenizer::bytes().for_chat(), "user:\n hi \nassistant:\n[yes\3]\nuser:\n<|im_end|>\nassistant:\n[\3]\n"},
      {small_bpe().for_chat(),
       "user:\n hi \nassistant:\n[yes<|endoftext|>]\nuser:\n<|im_end|>\nassistant:\n[<|endoftext|>]\n"},
      {chatml,
       "<|im_start|>user\n hi <|im_end|>\n<|im_start|>assistant\n[yes<|im_end|>]\n"
       "<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n[<|im_end|>]\n"},
  };
  for (const auto& [tokenizer, expected] : cases) {
    Encoder encoder(tokenizer, 0);
    const TrainingExample example = encode_conversation(tokenizer, encoder, {kChat}, Special::as_text);
    EXPECT_EQ(shown(tokenizer, example), expected);
    // Generation is prompted with exactly what came before the reply in training.
    std::vector<Token> prompt = tokenizer.encode_chat(std::span(kChat).first(3));
    prompt.insert(prompt.end(), {tokenizer.stop_ids()[0], '\n'});
    EXPECT_EQ(prompt, example.ids);
  }
  EXPECT_THAT(chatml.encode_chat(kChat), testing::Contains(260).Times(4));  // not the one that the user wrote
}

TEST(Chat, LeavesOutRepliesThatDoNotCountAndRefusesWhatItWouldDrop) {
  const Tokenizer tokenizer = Tokenizer::bytes().for_chat();
  Encoder encoder(tokenizer, 0);
  std::vector<ChatMessage> chat = kChat;
  const auto encode = [&](std::string_view tools = {}) {
    return encode_conversation(tokenizer, encoder, {chat, tools}, Special::as_text);
  };
  chat[1].counted = false;
  EXPECT_EQ(shown(tokenizer, encode()), "user:\n hi \nassistant:\nyes\3\nuser:\n<|im_end|>\nassistant:\n[\3]\n");
  EXPECT_THAT([&] { encode(R"([{"name": "f"}])"); }, Refuses("tools"));
  chat[1].fields = R"({"tool_calls": [{"name": "f"}]})";
  EXPECT_THAT([&] { encode(); }, Refuses("tool_calls"));
}

Tokenizer templated(const std::string& source) {
  static const Tokenizer tokenizer = trained_on("yes yes\n\n.\n\n.", 262, {"<|go|>", "<|end|>"});
  return tokenizer.with_chat_template(source);
}

std::string shown(const Tokenizer& tokenizer, const Conversation& conversation) {
  Encoder encoder(tokenizer, 0);
  return shown(tokenizer, encode_conversation(tokenizer, encoder, conversation, Special::as_text));
}

const std::vector<ChatMessage> kTwoTurns = {{"user", "a"}, {"assistant", "b"}, {"user", "c"}, {"assistant", "d"}};

TEST(Chat, FindsRepliesWhateverTheTemplate) {
  const std::pair<const char*, const char*> cases[] = {
      // No generation prompt, and a space that the model has to write.
      {"{% for m in messages %}{{ '(' + m.content + ')' if m.role == 'user' else ' ' + m.content + eos_token }}{% "
       "endfor %}",
       "(a)[ b<|endoftext|>](c)[ d<|endoftext|>]"},
      // The last turn differs from earlier ones, and the prompt opens a part that only it has.
      {"{% for m in messages %}<|go|>{{ m.role[0] }} {{ '<think> </think>' if loop.last and m.role != 'user' }}"
       "{{ m.content }}<|end|>,{% endfor %}{{ '<|go|>a <think>' if add_generation_prompt else eos_token }}",
       "<|go|>u a<|end|>,<|go|>a [b<|end|>],<|go|>u c<|end|>,<|go|>a <think>[ </think>d<|end|>],<|endoftext|>"},
      // Marks rule, and the token that ends the turn counts even outside them.
      {"{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}:{% elif loop.last %}{% generation %}"
       "{{ m.content }}{% endgeneration %}.<|end|>{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}",
       "a:b[<|end|>]c:[d].[<|end|>]"},
  };
  for (const auto& [source, expected] : cases) EXPECT_EQ(shown(templated(source), Conversation{kTwoTurns}), expected);
  EXPECT_THAT(templated(cases[1].first).stop_ids(), testing::ElementsAre(261, 259));
}

constexpr const char* kWithTools =
    "{{ tools | tojson if tools is not none }}{% for m in messages %}<|go|>{{ m.role[0] }} {{ '' + m.content }}"
    "{% for call in m.tool_calls %}!{{ call | tojson }}{% endfor %}<|end|>{% endfor %}"
    "{{ '<|go|>a ' if add_generation_prompt }}";

TEST(Chat, LaysOutToolsAndCountsCalls) {
  std::vector<ChatMessage> chat = {{"user", "a"},
                                   {"assistant", "", R"({"content": null, "tool_calls": [{"z": "<|end|>", "n": 2}]})"},
                                   {"tool", "4"},
                                   {"assistant", "b"}};
  const Tokenizer tokenizer = templated(kWithTools);
  EXPECT_EQ(
      shown(tokenizer, Conversation{chat, R"([{"f": 1}])"}),
      R"([{"f": 1}]<|go|>u a<|end|><|go|>a [!{"z": "<|end|>", "n": 2}<|end|>]<|go|>t 4<|end|><|go|>a [b<|end|>])");
  EXPECT_THAT(tokenizer.encode_chat(chat), testing::Contains(261).Times(4));  // not the one in the arguments

  chat.back().fields = R"({"reasoning_content": "hm", "id": 7})";
  EXPECT_THAT([&] { shown(tokenizer, Conversation{chat}); }, Refuses("reasoning of message 4", "--chat-template"));
  EXPECT_THAT([&] { shown(templated("{{ messages[0].content }}"), Conversation{kTwoTurns}); },
              Refuses("content of message 2"));
}

TEST(Chat, GivesTemplatesTheVariablesOfTransformers) {
  const TempFolder folder;
  small_bpe().save_json(folder / "tokenizer.json");
  folder.write("tokenizer_config.json", R"({"bos_token": "<b>", "eos_token": "<e>", "pad_token": "<p>", "chat_template":
    "{{ [bos_token, eos_token, pad_token, unk_token is defined, tools, x] }}{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"})");
  const Tokenizer tokenizer = Tokenizer::load(folder.path().string());
  EXPECT_THAT(shown(tokenizer, Conversation{kTwoTurns, {}, R"({"x": 1})"}),
              testing::StartsWith("['<b>', '<e>', '<p>', False, None, 1]a"));
}

TEST(Chat, KeepsTheDateOfARunsTemplate) {
  const TempFolder folder;
  TokenizerState state =
      templated("{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}").state();
  state.template_time = 1'000'000'000;
  make_tokenizer(state).save(folder.path());
  const Tokenizer resumed = Tokenizer::load(folder.path().string());
  EXPECT_THAT(shown(resumed, Conversation{kTwoTurns}), testing::StartsWith("2001"));
  EXPECT_THAT(resumed.decode(resumed.encode_chat(kTwoTurns)), testing::Not(testing::StartsWith("2001")));
}

TEST(Chat, RefusesToTeachRepliesThatNeverEnd) {
  const Tokenizer endless = templated("{% for m in messages %}{{ m.content }}<stop>{% endfor %}");
  EXPECT_THAT([&] { check_replies_end(endless); }, Refuses("never learn to stop", "--add-tokens"));
  EXPECT_NO_THROW(check_replies_end(endless.with_added_tokens({"<stop>"})));
  EXPECT_NO_THROW(check_replies_end(Tokenizer::bytes().for_chat()));
}

}  // namespace
}  // namespace lmsmith
