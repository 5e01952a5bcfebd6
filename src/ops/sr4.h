// SR4: AdamW whose moments, and with SR4-W a ternary layer's latent weights too, are rounded stochastically to 4 bits.
//
// Every back end runs the functions of this file, in which each operation is one IEEE fp32 operation in a fixed order.
// The same gradients therefore give the same bytes everywhere.
#pragma once

#include <cmath>

#include "core/random.h"
#include "ir/step_state.h"
#include "ops/update.h"

namespace lmsmith {

// Codes are nibbles, the low one of a byte first, in whole blocks that are filled up with zeros.
struct Sr4 {
  static constexpr const char* kName = "sr4";
  Descent descent;  // with `levels`, it has no weights
  Tensor gradient;
  Tensor first_moment, second_moment;  // u8 codes if there are `scales`, else f32
  Tensor scales;                       // [blocks, 2] f32: of the first moment and of the second
  Tensor levels;                       // u8 codes: the weights over `level_size`, from -7 to 7
  float level_size = 1;
  double beta1, beta2, weight_decay;
  float epsilon;
  uint64_t seed;
  uint32_t tensor_id;
  int64_t first_block = 0;  // of a slice, within its tensor

  void operands(Operands& o) {
    descent.operands(o.reads(gradient).updates(first_moment, second_moment, scales, levels));
  }
};

namespace sr4 {

constexpr int kBlock = 128;  // elements that share their scales
constexpr int kQuad = 4;     // elements that share a call of the generator
constexpr int kTopLevel = 7;

// nvcc would fuse these. On the host, this file is used only where contraction is off: see ops/CMakeLists.txt.
#ifdef __CUDA_ARCH__
__device__ inline float times(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double times(double a, double b) { return __dmul_rn(a, b); }
__device__ inline float over(float a, float b) { return __fdiv_rn(a, b); }
__device__ inline float root_of(float a) { return __fsqrt_rn(a); }
#else
template <class Real>
LMSMITH_HOST_DEVICE Real times(Real a, Real b) {
  return a * b;
}
LMSMITH_HOST_DEVICE inline float over(float a, float b) { return a / b; }
LMSMITH_HOST_DEVICE inline float root_of(float a) { return sqrtf(a); }
#endif

LMSMITH_HOST_DEVICE constexpr float byte_of(uint64_t bytes, uint32_t index) {
  return static_cast<float>(static_cast<uint32_t>(bytes >> (8 * index)) & 0xffU);
}

// The first moment's magnitudes: 0, 3, 6, 9, 13, 18, 24 and 32, over 32.
struct Magnitudes {
  static constexpr uint32_t kCount = 8;
  LMSMITH_HOST_DEVICE static constexpr float at(uint32_t j) { return byte_of(0x2018120d09060300, j) * 0x1p-5F; }
};

// The second moment's values are the squares of 2, 3, 4, 6, 8, 11, 15, 20, 26, 34, 44, 56, 70, 86, 105 and 128, over
// 128. None is 0, which would make updates explode.
struct Variances {
  static constexpr uint32_t kCount = 16;
  LMSMITH_HOST_DEVICE static constexpr float root(uint32_t j) {
    return byte_of(j < 8 ? 0x140f0b0806040302 : 0x80695646382c221a, j % 8) * 0x1p-7F;
  }
  LMSMITH_HOST_DEVICE static float at(uint32_t j) { return times(root(j), root(j)); }
};

// One of the two entries around value / scale, the nearer the likelier. `bits` are 16 random ones.
template <class Table>
LMSMITH_HOST_DEVICE uint32_t pick(float value, float scale, uint32_t bits) {
  const float x = scale == 0 ? 0 : over(value, scale);
  uint32_t j = 0;
  for (uint32_t i = 1; i + 1 < Table::kCount; ++i) j += Table::at(i) <= x ? 1 : 0;
  const float chance = (static_cast<float>(bits) + 0.5F) * 0x1p-16F;
  return x - Table::at(j) > times(chance, Table::at(j + 1) - Table::at(j)) ? j + 1 : j;
}

LMSMITH_HOST_DEVICE inline float clamped(float x, float bound) {
  if (x < -bound) return -bound;
  return x > bound ? bound : x;
}

LMSMITH_HOST_DEVICE inline int level_of(uint32_t code) { return static_cast<int>((code & 15U) ^ 8U) - 8; }

// The code of one of the two levels around z.
LMSMITH_HOST_DEVICE inline uint32_t level_code(float z, uint32_t bits) {
  z = clamped(z, kTopLevel);
  const float below = floorf(z);
  return static_cast<uint32_t>(static_cast<int>(below) + (z - below > uniform(bits) ? 1 : 0)) & 15U;
}

enum Stream : uint8_t { kMomentStream, kLevelStream };

struct Scales {
  float first, second;
};

// An op as a kernel takes it.
struct Update {
  explicit Update(const Sr4& op)
      : step(op.descent.step.data<StepInput>()),
        result(op.descent.result.data<StepResult>()),
        b1(static_cast<float>(op.beta1)),
        o1(static_cast<float>(1 - op.beta1)),
        b2(static_cast<float>(op.beta2)),
        o2(static_cast<float>(1 - op.beta2)),
        epsilon(op.epsilon),
        rate_scale(op.descent.rate_scale),
        weight_decay(op.weight_decay),
        level_size(op.level_size),
        seed(op.seed),
        tensor_id(op.tensor_id),
        first_quad(op.first_block * (kBlock / kQuad)) {}

  // Reads the scalars that change from step to step. False if this one is skipped.
  LMSMITH_HOST_DEVICE bool begin() {
    const double eta = times(step->rate, rate_scale);
    rate = static_cast<float>(eta);
    level_rate = static_cast<float>(eta / level_size);
    kept = static_cast<float>(1 - times(eta, weight_decay));
    c1 = step->first_correction;
    c2 = step->second_correction;
    updates = step->updates;
    factor = result->grad_factor;
    return result->skip == 0;
  }

  // Moves both moments on, and returns the direction to descend in.
  LMSMITH_HOST_DEVICE float advance(float gradient, float& m, float& v) const {
    const float g = times(factor, gradient);
    m = times(b1, m) + times(o1, g);
    v = times(b2, v) + times(o2, times(g, g));
    return clamped(over(times(m, c1), root_of(times(v, c2)) + epsilon), 4);
  }
  LMSMITH_HOST_DEVICE float moved(float weight, float direction) const {
    return times(weight, kept) - times(rate, direction);
  }

  LMSMITH_HOST_DEVICE RandomBits random(int64_t quad, Stream stream) const {
    return philox(seed, static_cast<uint32_t>(first_quad + quad), stream, updates, tensor_id);
  }

  const StepInput* step;
  const StepResult* result;
  float b1, o1, b2, o2, epsilon;
  double rate_scale, weight_decay, level_size;
  uint64_t seed;
  uint32_t tensor_id;
  int64_t first_quad;
  float rate = 0, level_rate = 0, kept = 0, c1 = 0, c2 = 0, factor = 0;
  uint32_t updates = 0;
};

// Four neighbours on their way through a step; their codes come and go as 16 bits. Each stage returns its share of the
// block's maximum that the next one needs.
class Quad {
 public:
  // `count` of the four exist. Returns the largest second moment.
  LMSMITH_HOST_DEVICE float advance(const Update& update, int64_t index, int count, const float* gradient,
                                    uint32_t first_codes, uint32_t second_codes, Scales scales) {
    count_ = count;
    bits_ = update.random(index, kMomentStream);
    float top = 0;
    for (int i = 0; i < kQuad; ++i) {
      const uint32_t first = first_codes >> (4 * i);
      const uint32_t second = (second_codes >> (4 * i)) & 15U;
      m_[i] = times(times(Magnitudes::at(first & 7U), Variances::root(second)), scales.first);
      if ((first & 8U) != 0) m_[i] = -m_[i];
      v_[i] = times(Variances::at(second), scales.second);
      direction[i] = update.advance(gradient[i], m_[i], v_[i]);
      if (i < count && v_[i] > top) top = v_[i];
    }
    return top;
  }

  // The first moment is stored over the second's root, so that its noise shrinks with the denominator it will meet.
  // Returns the largest such quotient.
  LMSMITH_HOST_DEVICE float round_second(float scale, uint16_t& codes) {
    float top = 0;
    codes = 0;
    for (int i = 0; i < kQuad; ++i) {
      if (i >= count_) continue;
      const uint32_t code = pick<Variances>(v_[i], scale, bits_.word[i] >> 16);
      codes |= code << (4 * i);
      m_[i] = over(m_[i], Variances::root(code));
      if (fabsf(m_[i]) > top) top = fabsf(m_[i]);
    }
    return top;
  }

  LMSMITH_HOST_DEVICE void round_first(float scale, uint16_t& codes) const {
    codes = 0;
    for (int i = 0; i < kQuad; ++i) {
      if (i >= count_) continue;
      const uint32_t code = pick<Magnitudes>(fabsf(m_[i]), scale, bits_.word[i] & 0xffffU);
      const uint32_t with_sign = m_[i] < 0 && code > 0 ? code + 8 : code;
      codes |= with_sign << (4 * i);
    }
  }

  LMSMITH_HOST_DEVICE void move_levels(const Update& update, int64_t index, uint16_t& codes) const {
    const RandomBits bits = update.random(index, kLevelStream);
    uint32_t moved = 0;
    for (int i = 0; i < kQuad; ++i) {
      const auto level = static_cast<float>(level_of(codes >> (4 * i)));
      const float z = times(level, update.kept) - times(update.level_rate, direction[i]);
      if (i < count_) moved |= level_code(z, bits.word[i]) << (4 * i);
    }
    codes = static_cast<uint16_t>(moved);
  }

  float direction[kQuad];

 private:
  int count_;
  float m_[kQuad], v_[kQuad];
  RandomBits bits_;
};

constexpr int64_t code_bytes(int64_t elements) { return round_up(elements, kBlock) / 2; }

// The op's blocks from `first` up to `end`, on the host.
void update_blocks(const Sr4& op, int64_t first, int64_t end);

// SR4-W's grid for a matrix with this many inputs. A scale that followed the weights would creep up with their noise.
float level_size_for(int64_t inputs);

// Weights to `code_bytes` of levels, and back. A weight that lies on the grid keeps its value.
void pack_levels(const float* weights, int64_t count, float level_size, uint64_t seed, uint32_t tensor_id,
                 uint8_t* codes);
void unpack_levels(const uint8_t* codes, int64_t count, float level_size, float* weights);
bool lie_on_grid(const float* weights, int64_t count, float level_size);

}  // namespace sr4
}  // namespace lmsmith
