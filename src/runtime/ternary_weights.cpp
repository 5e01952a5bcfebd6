#include "runtime/ternary_weights.h"

#include "ir/recorder.h"
#include "ops/ternary.h"

namespace lmsmith {
namespace {

std::vector<Ternarise> views_of(const Parameter& parameter, const Tensor& latent, const Tensor& out) {
  std::vector<Ternarise> ops;
  int64_t first = 0;
  for (const int64_t rows : parameter.parts.empty() ? std::vector{parameter.rows} : parameter.parts) {
    ops.push_back({latent, out.view(first, rows, parameter.cols), first, sr4::level_size_for(parameter.cols)});
    first += rows * parameter.cols;
  }
  return ops;
}

// `latent` may be `values` itself.
void view_on_host(const Parameter& parameter, void* latent, DType latent_type, float* values) {
  const Tensor from{.buffer = 0, .dtype = latent_type, .address = static_cast<std::byte*>(latent)};
  const Tensor to{.buffer = 1, .address = reinterpret_cast<std::byte*>(values)};
  for (const Ternarise& op : views_of(parameter, from, to)) {
    ternary::write_view(op, ternary::sum_magnitudes(op, 0, op.out.size()), 0, op.out.size());
  }
}

}  // namespace

void record_ternary_view(Recorder& recorder, const Parameter& parameter) {
  for (const Ternarise& op : views_of(parameter, parameter.most_exact(), parameter.working)) recorder.emit(op);
}

void load_ternary(Executable& executable, const Parameters& parameters, const Parameter& parameter, float* values) {
  if (parameter.levels) {
    std::vector<uint8_t> codes(sr4::code_bytes(parameter.size()));
    sr4::pack_levels(values, parameter.size(), sr4::level_size_for(parameter.cols), parameters.packing_seed,
                     parameter.id, codes.data());
    executable.upload(parameter.levels, codes.data());
    view_on_host(parameter, codes.data(), DType::u8, values);
  } else {
    if (parameter.master != parameter.working) executable.write(parameter.master, values);
    view_on_host(parameter, values, DType::f32, values);
  }
  executable.write(parameter.working, values);
}

WeightSource ternary_view_of(WeightSource latent) {
  return [latent = std::move(latent)](const Parameter& parameter, float* values) {
    latent(parameter, values);
    if (parameter.ternary) view_on_host(parameter, values, DType::f32, values);
  };
}

}  // namespace lmsmith
