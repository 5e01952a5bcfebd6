#include "tokenizer/pre_tokenizer.h"

namespace lmsmith {
namespace {

void split_piece(const PreTokenizer::Step& step, std::string_view text, TextPieces& out) {
  using enum PreTokenizer::Behavior;
  bool after_delimiter = false;
  const auto add = [&](size_t begin, size_t end, bool matched) {
    const bool delimiter = matched != step.invert;
    const bool joins = (step.behavior == merged_with_previous && delimiter && !after_delimiter) ||
                       (step.behavior == merged_with_next && !delimiter && after_delimiter) ||
                       (step.behavior == contiguous && delimiter == after_delimiter);
    if (!joins) out.close();
    if (!delimiter || step.behavior != removed) out.text.append(text, begin, end - begin);
    after_delimiter = delimiter;
  };
  size_t at = 0;
  for (const Pattern::Match& match : step.pattern.find_all(text)) {
    if (at < match.begin) add(at, match.begin, false);
    add(match.begin, match.end, true);
    at = match.end;
  }
  if (at < text.size()) add(at, text.size(), false);
}

void write_spaces(const PreTokenizer::Step& step, std::string_view text, bool prefixed, TextPieces& out) {
  if (prefixed && !text.starts_with(' ') && !text.starts_with(step.space)) out.text += step.space;
  for (size_t space = 0; (space = text.find(' ')) != std::string_view::npos; text.remove_prefix(space + 1))
    out.text.append(text, 0, space).append(step.space);
  out.text += text;
}

}  // namespace

TextPieces PreTokenizer::apply_steps(std::string_view text, Place place) const {
  TextPieces pieces{std::string(text)};
  pieces.close();
  for (const Step& step : steps) {
    TextPieces next;
    for (size_t i = 0; i < pieces.ends.size(); ++i) {
      if (step.kind == Step::Kind::split) {
        split_piece(step, pieces[i], next);
      } else {
        const bool prefixed = step.prefix == Prefix::always
                                  ? i > 0 || place != Place::continued
                                  : step.prefix == Prefix::first && i == 0 && place == Place::start;
        write_spaces(step, pieces[i], prefixed, next);
      }
      next.close();
    }
    pieces = std::move(next);
  }
  return pieces;
}

}  // namespace lmsmith
