#include "models/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "core/fail.h"
#include "io/fields.h"

namespace lmsmith {
namespace {

using RopeKind = RopeScaling::Kind;
constexpr std::array<std::string_view, 5> kRopeTypes{"llama3", "linear", "dynamic", "yarn", "longrope"};

double yarn_magnitude(double factor, double strength = 1) {
  return 1 + 0.1 * strength * std::log(std::max(factor, 1.));
}

// What multiplies the frequency of a pair.
double slowing(const RopeScaling& s, double base, int64_t pairs, int64_t pair) {
  const double fastest_turns = static_cast<double>(s.original_context) / (2 * std::numbers::pi);
  const auto count = static_cast<double>(pairs);
  const auto index = static_cast<double>(pair);
  const auto blend = [&](double kept) { return std::lerp(1 / s.factor, 1., std::clamp(kept, 0., 1.)); };
  switch (s.kind) {
    case RopeKind::llama3:
      return blend((fastest_turns * std::pow(base, -index / count) - s.slow_turns) / (s.fast_turns - s.slow_turns));
    case RopeKind::yarn: {
      const auto pair_with = [&](double turns) { return count * std::log(fastest_turns / turns) / std::log(base); };
      const double first = std::max(std::floor(pair_with(s.fast_turns)), 0.);
      const double last = std::min(std::ceil(pair_with(s.slow_turns)), 2 * count - 1);
      return blend(1 - (index - first) / (last == first ? 1e-3 : last - first));
    }
    case RopeKind::linear: return 1 / s.factor;
    case RopeKind::longrope: return 1 / s.short_factors.at(pair);
    default: return 1;
  }
}

}  // namespace

double RopeScaling::usual_attention_factor() const {
  if (kind == Kind::yarn) return yarn_magnitude(factor);
  return kind == Kind::longrope && factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(original_context)) : 1;
}

std::vector<double> rope_frequencies(double base, int64_t channels, const std::optional<RopeScaling>& scaling) {
  std::vector<double> frequencies;
  for (int64_t pair = 0; pair < channels / 2; ++pair) {
    const double plain = std::pow(base, -static_cast<double>(2 * pair) / static_cast<double>(channels));
    frequencies.push_back(scaling ? plain * slowing(*scaling, base, channels / 2, pair) : plain);
  }
  return frequencies;
}

std::optional<RopeScaling> rope_scaling_from(const Fields& fields, int64_t context, int64_t original_context) {
  fields.allow_keys({"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor",
                     "original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "beta_slow",
                     "beta_fast", "mscale", "mscale_all_dim", "truncate", "finetuned", "short_factor", "long_factor"});
  const char* key = fields.has("rope_type") ? "rope_type" : "type";
  fields.allow_only(
      key, {R"("default")", R"("llama3")", R"("linear")", R"("dynamic")", R"("yarn")", R"("longrope")", R"("su")"});
  fields.allow_only("truncate", {"true"});
  const std::string type = fields.text(key, "default");
  if (type == "default") return {};

  const auto* named = std::ranges::find(kRopeTypes, type == "su" ? "longrope" : type);  // its first name
  RopeScaling s{.kind = static_cast<RopeKind>(named - kRopeTypes.begin())};
  if (s.kind == RopeKind::linear || s.kind == RopeKind::dynamic) {
    s.factor = fields.positive("factor");
    return s;
  }
  s.original_context =
      original_context > 0 ? original_context : fields.count("original_max_position_embeddings", context);
  s.factor = fields.positive("factor", static_cast<double>(context) / static_cast<double>(s.original_context));
  s.attention_factor = s.usual_attention_factor();
  if (s.kind == RopeKind::llama3) {
    s.slow_turns = fields.positive("low_freq_factor");
    s.fast_turns = fields.positive("high_freq_factor");
  } else if (s.kind == RopeKind::yarn) {
    s.slow_turns = fields.positive("beta_slow", 1);
    s.fast_turns = fields.positive("beta_fast", 32);
    if (fields.has("mscale") && fields.has("mscale_all_dim")) {
      s.attention_factor = yarn_magnitude(s.factor, fields.positive("mscale")) /
                           yarn_magnitude(s.factor, fields.positive("mscale_all_dim"));
    }
  } else {
    s.short_factors = fields.positives("short_factor");
    s.long_factors = fields.positives("long_factor");
  }
  if (s.kind != RopeKind::llama3) s.attention_factor = fields.positive("attention_factor", s.attention_factor);
  if (s.fast_turns <= s.slow_turns || s.original_context < 2) {
    refuse("{} has a ramp from {} to {} turns in {} positions, which cannot be; mend or replace it", fields.source(),
           s.slow_turns, s.fast_turns, s.original_context);
  }
  return s;
}

Json rope_scaling_to_json(const RopeScaling& s) {
  Json json{{"rope_type", kRopeTypes.at(static_cast<size_t>(s.kind))}, {"factor", s.factor}};
  if (s.kind == RopeKind::linear || s.kind == RopeKind::dynamic) return json;
  json["original_max_position_embeddings"] = s.original_context;
  if (s.kind == RopeKind::llama3) json.update({{"low_freq_factor", s.slow_turns}, {"high_freq_factor", s.fast_turns}});
  if (s.kind == RopeKind::yarn) json.update({{"beta_slow", s.slow_turns}, {"beta_fast", s.fast_turns}});
  if (s.kind == RopeKind::longrope) json.update({{"short_factor", s.short_factors}, {"long_factor", s.long_factors}});
  if (s.attention_factor != s.usual_attention_factor()) json["attention_factor"] = s.attention_factor;
  return json;
}

}  // namespace lmsmith
