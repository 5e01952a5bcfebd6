#include "runtime/executable.h"

#include "runtime/ternary_weights.h"

namespace lmsmith {

Executable::Executable(Backend& backend, Program program, MemoryPlan plan, const RunOptions& options)
    : backend_(backend), program_(std::move(program)), plan_(std::move(plan)) {
  device_arena_ = backend_.allocate(plan_.device_bytes, Space::device);
  if (plan_.host_bytes > 0) host_arena_ = backend_.allocate(plan_.host_bytes, Space::host);
  for (int32_t id = 0; const Buffer& buffer : program_.buffers) {
    const Tensor whole{.buffer = id++};
    if (!buffer.initial.empty()) backend_.upload(address_of(whole), buffer.initial.data(), std::ssize(buffer.initial));
  }
  for (Routine& routine : program_.routines) {
    for (Op& op : routine.ops) {
      Operands operands = op.operands();
      for (const Operand& operand : operands.writes(op.scratch)) operand.tensor->address = address_of(*operand.tensor);
    }
    runnables_.push_back(backend_.compile(routine.ops, program_.precision, options));
  }
}

std::byte* Executable::address_of(const Tensor& tensor) const {
  const Memory& arena = program_.buffers[tensor.buffer].space == Space::device ? device_arena_ : host_arena_;
  return arena.get() + (plan_.offsets[tensor.buffer] + tensor.offset - program_.buffers[tensor.buffer].first);
}

void Executable::upload(const Tensor& tensor, const void* bytes) {
  const Range part =
      Range{tensor.offset, tensor.offset + tensor.bytes()}.within(program_.buffers[tensor.buffer].held());
  if (part.size() == 0) return;
  backend_.upload(address_of({.buffer = tensor.buffer, .offset = part.first}),
                  static_cast<const std::byte*>(bytes) + (part.first - tensor.offset), part.size());
}

void Executable::download(const Tensor& tensor, void* bytes) {
  backend_.download(bytes, address_of(tensor), tensor.bytes());
}

void Executable::write(const Tensor& tensor, const float* values) {
  if (tensor.dtype == DType::f32) return upload(tensor, values);
  const auto bytes = std::make_unique_for_overwrite<std::byte[]>(tensor.bytes());
  convert(values, DType::f32, bytes.get(), tensor.dtype, tensor.size());
  upload(tensor, bytes.get());
}

void Executable::read(const Tensor& tensor, float* values) {
  if (tensor.dtype == DType::f32) return download(tensor, values);
  const auto bytes = std::make_unique_for_overwrite<std::byte[]>(tensor.bytes());
  download(tensor, bytes.get());
  convert(bytes.get(), tensor.dtype, values, DType::f32, tensor.size());
}

std::vector<float> Executable::read(const Tensor& tensor) {
  std::vector<float> values(tensor.size());
  read(tensor, values.data());
  return values;
}

void Executable::load(const Parameters& parameters, const WeightSource& source) {
  std::vector<float> values;
  for (const Parameter& parameter : parameters.list()) {
    if (std::ssize(values) < parameter.size()) values.resize(parameter.size());
    source(parameter, values.data());
    if (parameter.ternary) {
      load_ternary(*this, parameters, parameter, values.data());
      continue;
    }
    write(parameter.working, values.data());
    if (parameter.most_exact() != parameter.working) write(parameter.master, values.data());
  }
}

}  // namespace lmsmith
