#include "backends/cpu/fp8.h"

#include <cmath>
#include <numeric>

#include "passes/fp8.h"

namespace lmsmith::cpu {
namespace {

constexpr int kSignOfBf16 = 0x8000;
constexpr int kSignOfFp8 = 0x80;

int largest_magnitude(const Tensor& in) {
  const auto* first = in.data<uint16_t>();
  return std::accumulate(first, first + in.size(), 0, [](int most, int bits) {
    const int magnitude = bits & ~kSignOfBf16;
    return std::max(most, std::isnan(from_bf16(magnitude)) ? 0 : magnitude);
  });
}

}  // namespace

void quantise(const Tensor& in, const Byproducts& also, Context& context) {
  Fp8Scale& scale = *also.fp8_scale.data<Fp8Scale>();
  scale.maximum = std::max(scale.maximum, from_bf16(largest_magnitude(in)));
  const Tensor& copy = also.fp8 ? also.fp8 : also.fp8_transposed;
  if (!copy) return;
  auto* plain = also.fp8.data<uint8_t>();
  auto* transposed = also.fp8_transposed.data<uint8_t>();
  context.split(in.rows, in.cols, [&](Part part) {
    std::vector<uint8_t> codes(kSignOfBf16, kSignOfFp8);  // of each magnitude, found when it is first met
    const auto code_of = [&](int bits) {
      const int magnitude = bits & ~kSignOfBf16;
      if (codes[magnitude] == kSignOfFp8)
        store_element(codes.data(), copy.dtype, magnitude, from_bf16(magnitude) / scale.unit);
      return static_cast<uint8_t>(codes[magnitude] | (bits == magnitude ? 0 : kSignOfFp8));
    };
    for (int64_t top = part.begin; top < part.end; top += kCacheLine) {
      for (int64_t col = 0; col < in.cols; ++col) {
        for (int64_t row = top; row < std::min(top + kCacheLine, part.end); ++row) {
          const uint8_t code = code_of(in.data<uint16_t>()[row * in.cols + col]);
          if (plain != nullptr) plain[row * in.cols + col] = code;
          if (transposed != nullptr) transposed[col * in.rows + row] = code;
        }
      }
    }
  });
}

Tensor widened(const Tensor& fp8, Context& context, const Tensor& before) {
  std::array<uint8_t, 256> codes{};
  std::array<uint16_t, 256> values{};
  std::iota(codes.begin(), codes.end(), 0);
  lmsmith::convert(codes.data(), fp8.dtype, values.data(), DType::bf16, codes.size());
  const Tensor copy = context.shared(DType::bf16, fp8.rows, fp8.cols, before);
  context.split(fp8.size(), [&](Part part) {
    std::transform(fp8.data<uint8_t>() + part.begin, fp8.data<uint8_t>() + part.end, copy.data<uint16_t>() + part.begin,
                   [&](uint8_t code) { return values[code]; });
  });
  return copy;
}

void add_fp8_kernels(Kernels& kernels) { kernels.add(rescale_all); }

}  // namespace lmsmith::cpu
