#include "runtime/executable.h"

#include <cmath>
#include <cstring>

#include "ops/nf4.h"
#include "platform/interruption.h"
#include "platform/parallel.h"
#include "runtime/ternary_weights.h"

namespace lmsmith {
namespace {

constexpr int64_t kElementsPerThread = int64_t{1} << 19;

// In bytes of its buffer.
Range held_part_of(const Program& program, const Tensor& tensor) {
  return Range{tensor.offset, tensor.offset + tensor.bytes()}.within(program.buffers[tensor.buffer].held());
}

bool lies_on_host(const Program& program, const Tensor& tensor) {
  return program.buffers[tensor.buffer].space == Space::host;
}

// One core moves only a few gigabytes a second, and the host may hold a hundred.
void copy_in_parallel(const void* from, void* to, int64_t bytes) {
  os::in_parallel(bytes, kElementsPerThread * size_of(DType::f32), [=](int64_t first, int64_t end) {
    std::memcpy(static_cast<std::byte*>(to) + first, static_cast<const std::byte*>(from) + first, end - first);
  });
}

// Converts a range of the sequence that repeats `count` values for ever.
void convert_in_parallel(const float* values, int64_t count, const Range& range, std::byte* to, DType dtype) {
  os::in_parallel(range.size(), kElementsPerThread, [=](int64_t first, int64_t end) {
    for (int64_t size = 0; first < end; first += size) {
      const int64_t from = (range.first + first) % count;
      size = std::min(end - first, count - from);
      convert(values + from, DType::f32, to + first * size_of(dtype), dtype, size);
    }
  });
}

// With `count` values, over and over. A large matrix needs no copy: they are converted in place, or a piece at a time.
void fill(Executable& executable, const Tensor& tensor, const float* values, int64_t count) {
  const Range part = held_part_of(executable.program(), tensor);
  const int64_t unit = size_of(tensor.dtype);
  if (part.size() == 0) return;
  if (lies_on_host(executable.program(), tensor)) {
    executable.backend().synchronize();
    return convert_in_parallel(values, count, {(part.first - tensor.offset) / unit, (part.end - tensor.offset) / unit},
                               executable.address_of({.buffer = tensor.buffer, .offset = part.first}), tensor.dtype);
  }
  constexpr int64_t kPiece = 4 * kElementsPerThread;
  std::vector<std::byte> bytes(std::min(count, kPiece) * unit);
  for (int64_t first = 0; first < count; first += kPiece) {
    const int64_t size = std::min(kPiece, count - first);
    convert_in_parallel(values, count, {first, first + size}, bytes.data(), tensor.dtype);
    for (int64_t at = first; at < tensor.size(); at += count)
      executable.upload(tensor.slice(at, std::min(size, tensor.size() - at)), bytes.data());
  }
}

void fill_nf4(Executable& executable, const Parameter& parameter, const float* values, int64_t count) {
  const nf4::Quantised quantised = nf4::quantise(values, count);
  const Tensor& codes = parameter.codes;
  for (int64_t at = 0; at < codes.size(); at += std::ssize(quantised.codes))
    executable.upload(codes.slice(at, std::min(std::ssize(quantised.codes), codes.size() - at)),
                      quantised.codes.data());
  fill(executable, parameter.scales, quantised.scales.data(), std::ssize(quantised.scales));
}

}  // namespace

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
  const Range part = held_part_of(program_, tensor);
  if (part.size() == 0) return;
  std::byte* to = address_of({.buffer = tensor.buffer, .offset = part.first});
  const std::byte* from = static_cast<const std::byte*>(bytes) + (part.first - tensor.offset);
  if (!lies_on_host(program_, tensor)) return backend_.upload(to, from, part.size());
  backend_.synchronize();
  copy_in_parallel(from, to, part.size());
}

void Executable::download(const Tensor& tensor, void* bytes) {
  if (!lies_on_host(program_, tensor)) return backend_.download(bytes, address_of(tensor), tensor.bytes());
  backend_.synchronize();
  copy_in_parallel(address_of(tensor), bytes, tensor.bytes());
}

void Executable::write(const Tensor& tensor, const float* values) { fill(*this, tensor, values, tensor.size()); }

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

void Executable::load(const Parameters& parameters, const Parameter& parameter, float* values, int64_t count) {
  if (parameter.ternary) return load_ternary(*this, parameters, parameter, values);
  if (parameter.nf4) return fill_nf4(*this, parameter, values, count);
  fill(*this, parameter.working, values, count);
  if (parameter.most_exact() != parameter.working) fill(*this, parameter.master, values, count);
}

void Executable::load(const Parameters& parameters, const WeightSource& source) {
  std::vector<float> values;
  for (const Parameter& parameter : parameters.list()) {
    // Frozen weights are read regardless, since an adapter knows its base by their checksums.
    if (!parameter.frozen && !holds_part_of(parameter.working)) continue;
    interruption_point();
    if (std::ssize(values) < parameter.size()) values.resize(parameter.size());
    source(parameter, values.data());
    load(parameters, parameter, values.data(), parameter.size());
  }
}

void Executable::load_random(const Parameters& parameters, uint64_t seed) {
  constexpr int64_t kStretch = kNf4Block * 4099;  // a prime number of blocks, so that neighbouring rows differ
  std::vector<float> values;
  for (const Parameter& parameter : parameters.list()) {
    const Init& init = parameter.init;
    const bool alike = init.kind != Init::Kind::formula && init.part_scales.empty() && !parameter.ternary;
    Parameter drawn = parameter;
    if (alike && parameter.size() > kStretch) std::tie(drawn.rows, drawn.cols) = std::pair(1, kStretch);
    if (init.kind == Init::Kind::orthogonal && drawn.size() < parameter.size())
      drawn.init = Init::normal(init.scale / std::sqrt(std::max(parameter.rows, parameter.cols)));
    values.resize(drawn.size());
    initial_weights(seed)(drawn, values.data());
    load(parameters, parameter, values.data(), drawn.size());
  }
}

}  // namespace lmsmith
