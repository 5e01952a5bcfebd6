// A template may render a turn differently once another follows, so replies are found in the whole rendering: from
// where the messages' own text went, and from what the template writes when it prompts for a reply.
#include "tokenizer/transcript.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace lmsmith {

Transcript::Transcript(const Tokenizer& tokenizer, const Conversation& conversation, bool for_training, Special special)
    : tokenizer_(tokenizer),
      messages_(conversation.messages),
      special_(special),
      renderer_(tokenizer.state(), conversation, for_training ? tokenizer.state().template_time : std::time(nullptr)),
      text_(renderer_.render(messages_.size(), !for_training)) {
  renderer_.check_complete(text_);
  find_stretches();
  find_markers();
  if (!for_training) return;
  find_replies();
  choose_counted();
}

bool Transcript::is_from_input(size_t begin, size_t end) const {
  for (auto span = std::ranges::upper_bound(text_.spans, begin, {}, &jinja::Span::end);
       span != text_.spans.end() && span->begin < end; ++span) {
    if (span->begin < span->end) return true;
  }
  return false;
}

void Transcript::find_stretches() {
  for (const jinja::Span& span : text_.spans) {
    if (span.origin < 0) continue;
    const ChatPart part = ChatPart::of(span.origin);
    if (stretches_.empty() || stretches_.back().message != part.message)
      stretches_.push_back({part.message, {span.begin, span.end}});
    stretches_.back().range.end = span.end;
    if (part.field == ChatPart::Field::content || part.field == ChatPart::Field::reasoning)
      stretches_.back().has_prose = true;
  }
}

void Transcript::find_markers() {
  const Vocabulary& vocabulary = *tokenizer_.state().vocabulary;
  const AddedTokens::Filter counts = [&](size_t begin, size_t end) {
    return special_ == Special::allowed || !is_from_input(begin, end);
  };
  const auto find_in = [&](const AddedTokens& tokens, size_t at, size_t end) {
    const std::string_view text = std::string_view(text_.bytes).substr(0, end);
    for (AddedTokens::Match marker{}; (marker = tokens.find(text, at, counts)).id != kNoToken; at = marker.end) {
      // Those that are matched after normalizing, and are not special, are the encoder's to find.
      const bool raw = &tokens == &vocabulary.added_raw;
      if (raw || tokenizer_.type_of(marker.id) == TokenType::control || vocabulary.normalizer.steps.empty())
        markers_.push_back(marker);
    }
  };
  find_in(vocabulary.added_raw, 0, text_.bytes.size());
  for (size_t i = 0, raw = markers_.size(); i <= raw; ++i)
    find_in(vocabulary.added_normalized, i == 0 ? 0 : markers_[i - 1].end,
            i < raw ? markers_[i].begin : text_.bytes.size());

  // The default template may end a reply with an ordinary token, which must not merge with its neighbours.
  const Token stop = tokenizer_.stop_ids().empty() ? kNoToken : tokenizer_.stop_ids()[0];
  const bool ordinary = tokenizer_.type_of(stop) == TokenType::normal || tokenizer_.type_of(stop) == TokenType::byte;
  for (const auto& [message, range, has_prose] : stretches_) {
    const std::string_view bytes = tokenizer_.bytes_of(stop);
    if (ordinary && is_reply(message) && std::string_view(text_.bytes).substr(range.end).starts_with(bytes))
      markers_.push_back({range.end, range.end + bytes.size(), stop});
  }
  std::ranges::stable_sort(markers_, {}, &AddedTokens::Match::begin);
}

std::span<const AddedTokens::Match> Transcript::markers_in(Range range) const {
  const auto first = std::ranges::upper_bound(markers_, range.begin, {}, &AddedTokens::Match::end);
  return {first, std::max(first, std::ranges::lower_bound(markers_, range.end, {}, &AddedTokens::Match::begin))};
}

bool Transcript::is_stop(const AddedTokens::Match& marker) const {
  return std::ranges::count(tokenizer_.stop_ids(), marker.id) > 0;
}

// What the template writes after the last text of the first `messages`, if it takes them alone.
std::optional<std::string> Transcript::tail_of(size_t messages, bool add_generation_prompt) const {
  try {
    const jinja::Text text = renderer_.render(messages, add_generation_prompt);
    const auto last =
        std::find_if(text.spans.rbegin(), text.spans.rend(), [](const jinja::Span& span) { return span.origin >= 0; });
    return text.bytes.substr(last == text.spans.rend() ? 0 : last->end);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// How far the text goes on as expected. Where it stops doing so, that is the start of the marker or word.
size_t Transcript::end_of_match(std::string_view expected, Range within) const {
  const std::string_view text = std::string_view(text_.bytes).substr(within.begin, within.end - within.begin);
  const auto length = static_cast<size_t>(std::ranges::mismatch(text, expected).in1 - text.begin());
  if (length == expected.size() || length == text.size()) return within.begin + length;
  size_t end = within.begin + text.substr(0, length).find_last_of(kBlanks) + 1;
  for (const AddedTokens::Match& marker : markers_in({within.begin, within.begin + length + 1}))
    end = std::max(end, marker.end <= within.begin + length ? marker.end : marker.begin);
  return end;
}

// `gap` is the template's text between the messages before and the reply's own.
size_t Transcript::start_of_reply(int64_t message, Range gap) {
  std::string& prompt = prompt_after_role_[message > 0 ? messages_[message - 1].role : ""];
  if (prompt.empty() || end_of_match(prompt, gap) != gap.begin + prompt.size()) {
    const std::optional<std::string> tail = tail_of(message, true);
    if (!tail) return gap.end;
    prompt = *tail;
  }
  return end_of_match(prompt, gap);
}

// `after` is the template's text between the reply's own and the next message's.
size_t Transcript::end_of_reply(int64_t message, size_t start, Range after) const {
  // Generation ends at the first stop, unless the reply has more to say and then stops again.
  std::optional<size_t> end;
  for (const AddedTokens::Match& marker : markers_in({start, after.end})) {
    if (is_stop(marker) && (!end || is_from_input(*end, marker.begin))) end = marker.end;
  }
  if (end) return *end;
  const size_t closed = end_of_match(tail_of(message + 1, false).value_or(""), after);
  const auto markers = markers_in({after.begin, closed});
  return markers.empty() ? closed : markers.back().end;
}

void Transcript::find_replies() {
  std::vector<bool> shown(messages_.size());
  for (const Stretch& stretch : stretches_) {
    if (stretch.message >= 0) shown[stretch.message] = true;
  }
  int64_t reached = -1;  // the last message so far
  for (size_t i = 0; i <= stretches_.size(); ++i) {
    const auto begin_of = [&](size_t j) {
      return j < stretches_.size() ? stretches_[j].range.begin : text_.bytes.size();
    };
    const Range gap{i == 0 ? 0 : stretches_[i - 1].range.end, begin_of(i)};
    const int64_t message = i < stretches_.size() ? stretches_[i].message : std::ssize(messages_);
    const auto add = [&](int64_t reply, size_t start, std::optional<Range> after) {
      start = std::max(start, replies_.empty() ? 0 : replies_.back().range.end);
      replies_.push_back(
          {reply,
           {start,
            std::max(start, end_of_reply(reply, start, after.value_or(Range{std::min(start, gap.end), gap.end})))}});
    };
    // An empty reply may have left no trace of its own.
    for (int64_t empty = reached + 1; empty < message; ++empty) {
      if (is_reply(empty) && !shown[empty]) add(empty, start_of_reply(empty, gap), {});
    }
    // A reply may go on after a tool's answer, but a tool's name in that answer is not part of it.
    if (i < stretches_.size() && is_reply(message) && (message > reached || stretches_[i].has_prose)) {
      add(message, message > reached ? start_of_reply(message, gap) : gap.end,
          Range{stretches_[i].range.end, begin_of(i + 1)});
      // Generation starts right here, so training must start a token here too.
      if (replies_.back().range.begin == gap.end) cuts_.push_back(gap.end);
    }
    reached = std::max(reached, message);
  }
}

// The template's {% generation %} marks rule, if it has any, but the token that ends a reply always counts.
void Transcript::choose_counted() {
  std::vector<Range> ranges;
  for (size_t begin = 0; const jinja::Span& span : text_.spans) {
    if (span.origin == jinja::kGenerationBegins) begin = span.begin;
    if (span.origin == jinja::kGenerationEnds) ranges.push_back({begin, span.begin});
  }
  const bool marked = !ranges.empty();
  for (const auto& [message, range] : replies_) {
    if (messages_[message].counted) continue;
    const Range reply = range;
    std::erase_if(ranges, [&](Range mark) { return mark.begin < reply.end && reply.begin < mark.end; });
  }
  for (const auto& [message, range] : replies_) {
    if (!messages_[message].counted) continue;
    const auto markers = markers_in(range);
    if (!marked) ranges.push_back(range);
    if (marked && !markers.empty() && is_stop(markers.back()))
      ranges.push_back({markers.back().begin, markers.back().end});
  }
  std::ranges::sort(ranges, {}, &Range::begin);
  for (const Range& range : ranges) {
    if (range.begin == range.end) continue;
    if (counted_.empty() || counted_.back().end < range.begin) counted_.push_back(range);
    counted_.back().end = std::max(counted_.back().end, range.end);
  }
}

bool Transcript::counts_at(size_t position) const {
  const auto range = std::ranges::upper_bound(counted_, position, {}, &Range::end);
  return range != counted_.end() && range->begin <= position;
}

// Text without a marker or a cut. Where counting starts or stops inside it, so do the ids that the text before shares.
void Transcript::encode_text(Encoder& encoder, Range range, Place place, TrainingExample& example) const {
  const auto ids_up_to = [&](size_t end) {
    std::vector<Token> ids;
    encoder.encode_between(std::string_view(text_.bytes).substr(range.begin, end - range.begin), Special::as_text, ids,
                           place);
    return ids;
  };
  const std::vector<Token> ids = ids_up_to(range.end);
  const size_t first = example.ids.size();
  example.ids.insert(example.ids.end(), ids.begin(), ids.end());
  for (auto counted = std::ranges::upper_bound(counted_, range.begin, {}, &Range::end);
       counted != counted_.end() && counted->begin < range.end; ++counted) {
    for (const bool counts : {false, true}) {
      const size_t edge = std::clamp(counts ? counted->end : counted->begin, range.begin, range.end);
      const size_t shared =
          edge == range.end ? ids.size() : std::ranges::mismatch(ids, ids_up_to(edge)).in1 - ids.begin();
      example.counted.resize(std::max(example.counted.size(), first + shared), counts);
    }
  }
  example.mark_new_ids(false);
}

TrainingExample Transcript::encode(Encoder& encoder) const {
  TrainingExample example;
  size_t at = 0;
  Place place = Place::start;
  auto cut = cuts_.begin();
  const auto encode_up_to = [&](size_t end) {
    for (; at < end; place = Place::continued) {
      while (cut != cuts_.end() && *cut <= at) ++cut;
      const size_t next = cut == cuts_.end() ? end : std::min(*cut, end);
      encode_text(encoder, {at, next}, place, example);
      at = next;
    }
  };
  for (const AddedTokens::Match& marker : markers_) {
    if (marker.begin < at) continue;
    encode_up_to(marker.begin);
    example.ids.push_back(marker.id);
    // It may have swallowed white space on either side.
    const size_t spelled = std::min(text_.bytes.find_first_not_of(kBlanks, marker.begin), marker.end - 1);
    example.mark_new_ids(counts_at(spelled));
    at = marker.end;
    place = Place::after_token;
  }
  encode_up_to(text_.bytes.size());
  if (!example.counted.empty()) example.counted[0] = false;  // nothing predicts it
  return example;
}

}  // namespace lmsmith
