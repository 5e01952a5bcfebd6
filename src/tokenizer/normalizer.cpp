#include "tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "core/fail.h"
#include "tokenizer/unicode.h"
#include "tokenizer/utf8.h"

namespace lmsmith {
namespace {

constexpr size_t kMaxGrowth = 32;          // NFKC alone can make 33 bytes of 3
constexpr size_t kMaxNormalizedRun = 512;  // bytes; utf8proc sorts a run of marks in quadratic time

// Hugging Face normalizes by Unicode 9, so it leaves alone these ranges of marks and variants that came later.
// clang-format off
constexpr int32_t kSinceUnicode9[][2] = {
    {0x7FD, 0x7FD}, {0x898, 0x89F}, {0x8CA, 0x8D3}, {0x9FE, 0x9FE}, {0xC3C, 0xC3C}, {0xD3B, 0xD3C}, {0xEBA, 0xEBA},
    {0x1715, 0x1715}, {0x1ABF, 0x1ACE}, {0x1DF6, 0x1DFA}, {0x32FF, 0x32FF}, {0xA7F2, 0xA7F4}, {0xA82C, 0xA82C},
    {0xAB69, 0xAB69}, {0x10781, 0x10785}, {0x10787, 0x107B0}, {0x107B2, 0x107BA}, {0x10D24, 0x10D27},
    {0x10EAB, 0x10EAC}, {0x10EFD, 0x10EFF}, {0x10F46, 0x10F50}, {0x10F82, 0x10F85}, {0x11070, 0x11070},
    {0x1133B, 0x1133B}, {0x1145E, 0x1145E}, {0x11839, 0x1183A}, {0x11938, 0x11938}, {0x1193D, 0x1193E},
    {0x11943, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34}, {0x11A47, 0x11A47}, {0x11A99, 0x11A99},
    {0x11D42, 0x11D42}, {0x11D44, 0x11D45}, {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x16FF0, 0x16FF1},
    {0x1E030, 0x1E06D}, {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF},
    {0x1E4EC, 0x1E4EF}, {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9},
};
// clang-format on

bool is_normalizable(int32_t code) {
  const auto* range = std::ranges::lower_bound(kSinceUnicode9, code, {}, [](const auto& r) { return r[1]; });
  return code >= 0 && (range == std::end(kSinceUnicode9) || (*range)[0] > code) && stand_in(code) == code;
}

// Whether a character can decompose, move, or join the one before it.
bool may_change(int32_t code, bool composes) {
  if (code < 0xA0) return false;
  const utf8proc_property_t& property = *utf8proc_get_property(code);
  const bool mark = property.category >= UTF8PROC_CATEGORY_MN && property.category <= UTF8PROC_CATEGORY_ME;
  const bool hangul = (code >= 0x1100 && code < 0x1200) || (!composes && code >= 0xAC00 && code < 0xD7A4);
  return (mark || hangul || property.decomp_seqindex != UINT16_MAX) && is_normalizable(code);
}

// The library sees only the runs that may change, each with the character before it, which is many times faster.
std::string in_normal_form(std::string_view text, int options) {
  const bool composes = (options & UTF8PROC_COMPOSE) != 0;
  std::string out;
  size_t copied = 0;
  for (size_t at = 0, before = 0; at < text.size();) {
    const Utf8Char c = first_char(text.substr(at));
    if (!may_change(c.code, composes)) {
      before = c.code < 0x80 ? at + static_cast<size_t>(c.code < 0) : at + (is_normalizable(c.code) ? 0 : c.length);
      at += c.length;
      continue;
    }
    while (at < text.size()) {
      const Utf8Char next = first_char(text.substr(at));
      if (!may_change(next.code, composes)) break;
      const bool is_starter = class_of(next.code) == CharClass::letter && (next.code < 0x1160 || next.code >= 0x1200);
      if (at - before >= (is_starter ? kMaxNormalizedRun / 2 : kMaxNormalizedRun)) break;
      at += next.length;
    }
    utf8proc_uint8_t* mapped = nullptr;
    const utf8proc_ssize_t length =
        utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data() + before),
                     static_cast<utf8proc_ssize_t>(at - before), &mapped,
                     static_cast<utf8proc_option_t>(options | UTF8PROC_STABLE));  // NOLINT(*EnumCastOutOfRange): flags
    const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(mapped, std::free);
    if (length < 0) fail("cannot normalize text: {}", utf8proc_errmsg(length));
    out.append(text, copied, before - copied).append(reinterpret_cast<const char*>(mapped), length);
    copied = before = at;
  }
  return out.append(text, copied);
}

std::string in_lower_case(std::string_view text) {
  std::string out;
  for (Utf8Char c{}; !text.empty(); text.remove_prefix(c.length)) {
    c = first_char(text);
    if (c.code < 0) {
      out += text[0];
    } else {
      append_utf8(out, to_lower(c.code));
      if (c.code == 0x130) append_utf8(out, 0x307);  // İ keeps its dot
    }
  }
  return out;
}

std::string with_replacements(std::string_view text, const Normalizer::Step& step, size_t limit) {
  std::string out;
  size_t copied = 0;
  for (const Pattern::Match& match : step.pattern.find_all(text)) {
    if (out.size() > limit) break;
    out.append(text, copied, match.begin - copied).append(step.content);
    copied = match.end;
  }
  return out.append(text, copied);
}

std::string normalize_step(const Normalizer::Step& step, std::string_view text, Place place, size_t limit) {
  using enum Normalizer::Step::Kind;
  switch (step.kind) {
    case nfc: return in_normal_form(text, UTF8PROC_COMPOSE);
    case nfd: return in_normal_form(text, UTF8PROC_DECOMPOSE);
    case nfkc: return in_normal_form(text, UTF8PROC_COMPOSE | UTF8PROC_COMPAT);
    case nfkd: return in_normal_form(text, UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT);
    case lowercase: return in_lower_case(text);
    case strip_left: return std::string(text.substr(place == Place::continued ? 0 : end_of_space(text, 0)));
    case strip_right: return std::string(text.substr(0, start_of_space(text, text.size())));
    case prepend: return (text.empty() || place == Place::continued ? "" : step.content) + std::string(text);
    case replace: return with_replacements(text, step, limit);
  }
  return {};
}

}  // namespace

std::string Normalizer::apply(std::string_view text, Place place) const {
  const size_t limit = kMaxGrowth * (text.size() + 1024);
  std::string out(text);
  for (const Step& step : steps) {
    out = normalize_step(step, out, place, limit);
    if (out.size() > limit)
      refuse("the tokenizer's normalizer makes a text more than {} times as long; mend or replace it", kMaxGrowth);
  }
  return out;
}

}  // namespace lmsmith
