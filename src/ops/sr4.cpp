#include "ops/sr4.h"

#include <algorithm>
#include <array>

#include "platform/subnormals.h"

namespace lmsmith::sr4 {
namespace {

void move_weights(const Sr4& op, const Update& update, int64_t first, int64_t count, const float* directions) {
  float* weights = op.descent.master.data<float>() + first;
  for (int64_t i = 0; i < count; ++i) weights[i] = update.moved(weights[i], directions[i]);
  const Tensor working = op.descent.working.slice(first, count);
  if (working) convert(weights, DType::f32, working.data(), working.dtype, count);
}

void update_wide_block(const Sr4& op, const Update& update, int64_t first, int count) {
  std::array<float, kBlock> directions{};
  for (int64_t i = first; i < first + count; ++i) {
    directions[i - first] = update.advance(op.gradient.data<float>()[i], op.first_moment.data<float>()[i],
                                           op.second_moment.data<float>()[i]);
  }
  move_weights(op, update, first, count, directions.data());
}

void update_packed_block(const Sr4& op, const Update& update, int64_t first, int count) {
  const int64_t base = first / kQuad;
  const int64_t used = ceil_div(count, kQuad);
  uint16_t* first_codes = op.first_moment.data<uint16_t>() + base;
  uint16_t* second_codes = op.second_moment.data<uint16_t>() + base;
  Scales& stored = op.scales.data<Scales>()[first / kBlock];
  std::array<float, kBlock> gradient{};
  std::array<float, kBlock> directions{};
  std::copy_n(op.gradient.data<float>() + first, count, gradient.begin());

  std::array<Quad, kBlock / kQuad> quads{};
  Scales scales{};
  for (int q = 0, i = 0; q < used; ++q, i += kQuad) {
    const float top =
        quads[q].advance(update, base + q, count - i, &gradient[i], first_codes[q], second_codes[q], stored);
    scales.second = std::max(scales.second, top);
    std::copy_n(quads[q].direction, kQuad, &directions[i]);
    if (op.levels) quads[q].move_levels(update, base + q, op.levels.data<uint16_t>()[base + q]);
  }
  for (int q = 0; q < used; ++q)
    scales.first = std::max(scales.first, quads[q].round_second(scales.second, second_codes[q]));
  for (int q = 0; q < used; ++q) quads[q].round_first(scales.first, first_codes[q]);
  stored = scales;
  if (!op.levels) move_weights(op, update, first, count, directions.data());
}

float nearest_level(float weight, float level_size) { return clamped(std::rint(weight / level_size), kTopLevel); }

}  // namespace

void update_blocks(const Sr4& op, int64_t first, int64_t end) {
  const os::FloatMode ieee(os::Subnormals::kept);  // a back end's threads may flush them, which would change the bytes
  Update update(op);
  if (!update.begin()) return;
  for (int64_t at = first * kBlock; at < end * kBlock; at += kBlock) {
    const auto count = static_cast<int>(std::min<int64_t>(kBlock, op.gradient.size() - at));
    (op.scales ? update_packed_block : update_wide_block)(op, update, at, count);
  }
}

float level_size_for(int64_t inputs) { return static_cast<float>(0.25 / std::sqrt(inputs)); }

void pack_levels(const float* weights, int64_t count, float level_size, uint64_t seed, uint32_t tensor_id,
                 uint8_t* codes) {
  std::fill_n(codes, code_bytes(count), 0);
  RandomBits bits{};
  for (int64_t i = 0; i < count; ++i) {
    if (i % kQuad == 0) bits = philox(seed, static_cast<uint32_t>(i / kQuad), kLevelStream, 0, tensor_id);
    // The quotient of a weight that came from the grid can be an ulp off its level.
    const float nearest = nearest_level(weights[i], level_size);
    const float z = nearest * level_size == weights[i] ? nearest : weights[i] / level_size;
    codes[i / 2] |= level_code(z, bits.word[i % kQuad]) << (4 * (i % 2));
  }
}

void unpack_levels(const uint8_t* codes, int64_t count, float level_size, float* weights) {
  for (int64_t i = 0; i < count; ++i)
    weights[i] = static_cast<float>(level_of(codes[i / 2] >> (4 * (i % 2)))) * level_size;
}

bool lie_on_grid(const float* weights, int64_t count, float level_size) {
  return std::all_of(weights, weights + count, [=](float w) { return nearest_level(w, level_size) * level_size == w; });
}

}  // namespace lmsmith::sr4
