// A rendered conversation as tokens, and where in it the assistant speaks.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tokenizer/chat_template.h"

namespace lmsmith {

// The text is encoded whole, as Transformers encodes it, but a special token counts only where the template wrote it.
class Transcript {
 public:
  Transcript(const Tokenizer& tokenizer, const Conversation& conversation, bool for_training, Special special);

  TrainingExample encode(Encoder& encoder) const;

 private:
  struct Range {
    size_t begin;
    size_t end;
  };
  // Neighbouring spans from one message.
  struct Stretch {
    int64_t message;
    Range range;
    bool has_prose;  // and not only calls or names
  };
  struct Reply {
    int64_t message;
    Range range;  // from the end of the generation prompt to the end of the token that closes the turn
  };

  bool is_from_input(size_t begin, size_t end) const;
  bool is_reply(int64_t message) const { return message >= 0 && messages_[message].role == "assistant"; }
  void find_stretches();
  void find_markers();
  void find_replies();
  void choose_counted();

  std::optional<std::string> tail_of(size_t messages, bool add_generation_prompt) const;
  size_t end_of_match(std::string_view expected, Range within) const;
  size_t start_of_reply(int64_t message, Range gap);
  size_t end_of_reply(int64_t message, size_t start, Range after) const;
  std::span<const AddedTokens::Match> markers_in(Range range) const;
  bool is_stop(const AddedTokens::Match& marker) const;

  bool counts_at(size_t position) const;
  void encode_text(Encoder& encoder, Range range, Place place, TrainingExample& example) const;

  const Tokenizer& tokenizer_;
  std::span<const ChatMessage> messages_;
  Special special_;
  ChatRenderer renderer_;
  jinja::Text text_;

  // Each in the order of the text.
  std::vector<Stretch> stretches_;
  std::vector<AddedTokens::Match> markers_;
  std::vector<Reply> replies_;
  std::vector<size_t> cuts_;  // that no token crosses
  std::vector<Range> counted_;

  std::map<std::string, std::string> prompt_after_role_;
};

}  // namespace lmsmith
