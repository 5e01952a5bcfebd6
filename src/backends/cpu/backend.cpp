// The CPU back end, for the instruction set that this module is compiled for.
#include "backends/cpu/kernels.h"
#include "backends/cpu/tile.h"
#include "ops/matmul.h"
#include "ops/norm.h"
#include "platform/hardware.h"
#include "platform/os.h"
#include "runtime/host_backend.h"

namespace lmsmith::cpu {

void Context::gather(int64_t parts, int64_t offset, const Total& total) const {
  if (!total) return;
  if (!total.accumulate) std::fill_n(total.tensor.data<float>(), total.tensor.size(), 0.0F);
  for (int64_t part = 0; part < parts; ++part) add_scaled(total.tensor, 1, of_part(part) + offset, total.tensor.size());
}

Tensor Context::shared(DType type, int64_t rows, int64_t cols, const Tensor& before) const {
  auto* start = reinterpret_cast<std::byte*>(of_part(most_parts(pool.threads())));
  const int64_t offset = before.offset + before.bytes();
  return {INT32_MAX, type, offset, rows, cols, start + offset};
}

Scratch Kernels::scratch_for(const Op& op) const {
  const auto found = scratch_.find(op.name());
  if (found == scratch_.end()) return {};
  const Scratch wanted = found->second(op);
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  return {round_up(wanted.per_thread, kLine), round_up(wanted.per_part, kLine), wanted.shared};
}

namespace {

class CpuBackend final : public HostBackend, Target {
 public:
  CpuBackend(int threads, Units for_bf16)
      : info_{.kind = DeviceKind::cpu,
              .name = os::processor_name(),
              .precisions = {Precision::fp32, Precision::bf16, Precision::fp8},
              .fastest = for_bf16 == Units::fp32 ? Precision::fp32 : Precision::bf16,
              .threads = threads},
        context_(threads, for_bf16),
        workspaces_(allocate(threads * kWorkspaceFloats * size_of(DType::f32), Space::host)) {
    context_.workspaces = reinterpret_cast<float*>(workspaces_.get());
    for (const auto add : {add_attention_kernels, add_decoding_kernels, add_elementwise_kernels, add_embed_kernels,
                           add_loss_kernels, add_low_bit_kernels, add_matmul_kernels, add_norm_kernels,
                           add_rotary_kernels, add_rwkv_kernels, add_sparse_attention_kernels, add_update_kernels}) {
      add(kernels_);
    }
    add_adapter_kernels(kernels_);
    add_fp8_kernels(kernels_);
  }

  const DeviceInfo& info() const override { return info_; }
  const Target& target() const override { return *this; }

  // Processors do not publish a rate that holds under vector load, so it is measured.
  double peak_flops(Precision precision) const override {
    const Units units = context_.units_for(storage_type(precision));
    if (!one_core_flops_.contains(units)) one_core_flops_[units] = measure_tile_flops(units);
    return one_core_flops_[units] * std::min(info_.threads, os::usable_cores());
  }

  Memory allocate(int64_t bytes, Space space) override {
    Memory memory = HostBackend::allocate(bytes, space);
    os::prefer_huge_pages(memory.get(), bytes);
    return memory;
  }

 private:
  bool offers(const Op& fused) const override {
    if (const auto* op = fused.as<Matmul>()) {
      return op->out && !op->thin && !op->keeps_derivative && !is_gated(op->activation) && !op->also.fp8_scale &&
             (!op->activates() || op->activated) && (!op->also.column_sums || op->batch == 1);
    }
    const auto* op = fused.as<NormBackward>();
    return op != nullptr && op->d_in && !op->also.fp8_scale;
  }

  std::string why_slow(const Op& /*op*/, Precision precision) const override {
    return precision == Precision::fp8
               ? "a CPU rounds as FP8 does but multiplies in bf16, so --precision bf16 is faster"
               : "";
  }

  int64_t scratch_bytes(const Op& op) const override {
    const Scratch wanted = kernels_.scratch_for(op);
    return (wanted.per_thread * info_.threads + wanted.per_part * most_parts(info_.threads) + wanted.shared) *
           size_of(DType::f32);
  }

  std::function<void()> prepare(const Op& op) override {
    return [this, &op, &kernel = kernels_.find(op, "the CPU"), wanted = kernels_.scratch_for(op)] {
      context_.scratch = op.scratch.data<float>();
      context_.wanted = wanted;
      kernel(op, context_);
    };
  }

  DeviceInfo info_;
  Kernels kernels_;
  Context context_;
  Memory workspaces_;
  mutable std::map<Units, double> one_core_flops_;
};

}  // namespace
}  // namespace lmsmith::cpu

lmsmith::Backend* lmsmith_open_cpu_kernels(int threads, lmsmith::cpu::Units for_bf16) {
  return new lmsmith::cpu::CpuBackend(threads, for_bf16);
}
