#include "tokenizer/jinja/text.h"

#include <algorithm>

#include "core/fail.h"
#include "core/units.h"

namespace lmsmith::jinja {
namespace {

thread_local Budget* active_budget = nullptr;

}  // namespace

Budget::Budget(size_t max_text_bytes, int64_t steps) : max_text_bytes_(max_text_bytes), steps_(steps) {
  active_budget = this;
}

Budget::~Budget() { active_budget = nullptr; }

void Budget::spend_steps(int64_t steps) {
  if (active_budget == nullptr) return;
  active_budget->steps_ -= steps;
  if (active_budget->steps_ < 0) refuse("it takes more steps than the limit");
}

void Budget::spend_bytes(size_t bytes) { spend_steps(static_cast<int64_t>(bytes / 16) + 1); }

void Budget::check_text(size_t bytes) {
  if (active_budget != nullptr && bytes > active_budget->max_text_bytes_)
    refuse("its output passes the limit of {}", format_bytes(static_cast<int64_t>(active_budget->max_text_bytes_)));
}

Text Text::of(std::string bytes, Origin origin) {
  Text text{std::move(bytes)};
  if (origin != kTemplateText) text.spans.push_back({0, text.bytes.size(), origin});
  return text;
}

void Text::append(std::string_view more) {
  Budget::check_text(bytes.size() + more.size());
  Budget::spend_bytes(more.size());
  bytes += more;
}

void Text::append(const Text& more) {
  const size_t offset = bytes.size();
  append(more.bytes);
  Budget::spend_bytes(more.spans.size() * 2 * sizeof(Span));
  for (const Span& span : more.spans) {
    if (!spans.empty() && span.origin >= 0 && spans.back().origin == span.origin &&
        spans.back().end == offset + span.begin) {
      spans.back().end = offset + span.end;
    } else {
      spans.push_back({offset + span.begin, offset + span.end, span.origin});
    }
  }
}

Text Text::slice(size_t begin, size_t end) const {
  Budget::spend_bytes(end - begin);
  Text part{bytes.substr(begin, end - begin)};
  for (auto span = std::ranges::lower_bound(spans, begin, {}, &Span::end); span != spans.end() && span->begin <= end;
       ++span) {
    Budget::spend_bytes(sizeof(Span));
    // What was empty, or has become so, still has a place.
    const Span clipped{std::max(span->begin, begin) - begin, std::min(span->end, end) - begin, span->origin};
    if (clipped.begin < clipped.end || span->begin == span->end || begin == end) part.spans.push_back(clipped);
  }
  return part;
}

Text Text::mapped(const std::function<void(Utf8Char, std::string_view, std::string&)>& write) const {
  Text out;
  size_t at = 0;
  const auto write_up_to = [&](size_t end) {
    for (Utf8Char c{}; at < end; at += c.length) {
      const std::string_view rest = std::string_view(bytes).substr(at, end - at);
      c = first_char(rest);
      write(c, rest.substr(0, c.length), out.bytes);
      Budget::check_text(out.bytes.size());
    }
    return out.bytes.size();
  };
  for (const Span& span : spans) out.spans.push_back({write_up_to(span.begin), write_up_to(span.end), span.origin});
  Budget::spend_bytes(write_up_to(bytes.size()) + bytes.size() + spans.size() * sizeof(Span));
  return out;
}

}  // namespace lmsmith::jinja
