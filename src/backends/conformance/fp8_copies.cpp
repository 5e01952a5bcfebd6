#include "backends/conformance/fp8_copies.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace lmsmith {
namespace {

constexpr const char* kUnitsName = "FP8 units";
constexpr size_t kSlotFloats = sizeof(Fp8Slot) / sizeof(float);

std::vector<float> units_of(Executable& executable, const Tensor& scales) {
  std::vector<float> table = executable.read(scales);
  for (size_t i = 0; i < table.size(); ++i) table[i] = i % kSlotFloats == 0 ? table[i] : 0;
  return table;
}

}  // namespace

Fp8Copies::Fp8Copies(Program& program, const Fp8Scaling& scaling, const Results* followed)
    : scaling_(scaling), followed_(followed) {
  for (Routine& routine : program.routines) {
    for (Op& op : routine.ops) {
      auto* derive = op.as<Derive>();
      if (derive == nullptr) continue;
      for (Tensor* bytes : {&derive->also.fp8, &derive->also.fp8_transposed}) {
        if (!*bytes) continue;
        copies_.push_back({fmt::format("FP8 copy {} [{} x {}]", copies_.size(), bytes->rows, bytes->cols), derive->in,
                           *bytes, derive->also.fp8_scale, bytes != &derive->also.fp8});
        if (followed == nullptr) continue;
        program.buffers[bytes->buffer].purpose = Purpose::state;
        *bytes = {};
      }
    }
  }
}

void Fp8Copies::prepare(Executable& executable) const {
  if (followed_ == nullptr) {
    for (int round = 0; round < kFp8CalibrationRounds; ++round) {
      executable.run(0);
      executable.run(scaling_.rescale);
    }
    return;
  }
  executable.write(scaling_.scales, followed_->at(kUnitsName).data());
  for (const Copy& copy : copies_) executable.write(copy.bytes, followed_->at(copy.name).data());
}

std::vector<float> Fp8Copies::wanted_of(Executable& executable, const Copy& copy) const {
  const bool e5m2 = copy.bytes.dtype == DType::e5m2;
  const float largest = e5m2 ? 57344 : 448;
  const float unit = executable.read(copy.scale)[0];
  const std::vector<float> source = executable.read(copy.source);
  std::vector<float> values = followed_->at(copy.name);
  for (int64_t i = 0; i < copy.bytes.size(); ++i) {
    const int64_t from = copy.transposed ? i % copy.bytes.cols * copy.bytes.rows + i / copy.bytes.cols : i;
    const float exact = std::clamp(source[from] / unit, -largest, largest);
    const float half_step = std::ldexp(e5m2 ? 0x1p-3F : 0x1p-4F, std::max(std::ilogb(exact), e5m2 ? -14 : -6));
    values[i] = exact + std::clamp(values[i] - exact, -half_step, half_step);
  }
  return values;
}

void Fp8Copies::collect(Executable& executable, Results& results) const {
  for (const Copy& copy : copies_)
    results[copy.name] = followed_ == nullptr ? executable.read(copy.bytes) : wanted_of(executable, copy);
  const std::vector<float>& units = results[kUnitsName] = units_of(executable, scaling_.scales);
  executable.run(scaling_.rescale);
  const std::vector<float> next = units_of(executable, scaling_.scales);
  std::vector<float>& growth = results["growth of the FP8 units"];
  for (size_t i = 0; i < next.size(); i += kSlotFloats) growth.push_back(next[i] / units[i]);
}

}  // namespace lmsmith
