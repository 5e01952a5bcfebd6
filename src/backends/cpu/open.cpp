// Opens the build of the CPU back end that suits this processor, or the one that LMSMITH_CPU_ISA names.
#include <vector>

#include "backends/cpu/units.h"
#include "core/fail.h"
#include "platform/hardware.h"
#include "platform/os.h"
#include "runtime/backend_module.h"

namespace lmsmith::cpu {
namespace {

struct InstructionSet {
  std::string name, module;
  Units for_bf16 = Units::fp32;
};

// Those that this processor runs, the fastest last.
std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets{{"baseline", "cpu-baseline"}};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("sse4.2") || !__builtin_cpu_supports("popcnt")) {
    refuse("--device cpu needs SSE4.2, which this processor lacks; give a virtual machine the host's processor type");
  }
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) return sets;
  sets.push_back({"avx2", "cpu-avx2"});
  if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw")) return sets;
  sets.push_back({"avx512", "cpu-avx512"});
  if (!__builtin_cpu_supports("avx512bf16")) return sets;
  // On Intel's processors the dot product of pairs does half the work of an fp32 multiply-add in the same time.
  sets.insert(__builtin_cpu_is("intel") ? sets.end() - 1 : sets.end(), {"avx512-bf16", "cpu-avx512", Units::bf16_dot});
  if (os::enable_amx()) sets.push_back({"amx", "cpu-avx512", Units::amx});
#endif
  return sets;
}

InstructionSet chosen_instruction_set() {
  const std::vector<InstructionSet> sets = instruction_sets();
  const std::string wanted = os::environment("LMSMITH_CPU_ISA").value_or("");
  if (wanted.empty()) return sets.back();
  std::string list;
  for (const InstructionSet& set : sets) {
    if (set.name == wanted) return set;
    list += (list.empty() ? "" : ", ") + set.name;
  }
  refuse("LMSMITH_CPU_ISA is \"{}\"; unset it, or choose one that this processor runs: {}", wanted, list);
}

}  // namespace
}  // namespace lmsmith::cpu

lmsmith::Backend* lmsmith_open_cpu(int threads) {
  using namespace lmsmith;
  const cpu::InstructionSet set = cpu::chosen_instruction_set();
  const std::optional<os::Library> module = os::Library::open_module(set.module);
  if (!module) fail("the module lmsmith-{} is missing; install lmsmith again", set.module);
  return module->function<decltype(lmsmith_open_cpu_kernels)>("lmsmith_open_cpu_kernels")(threads, set.for_bf16);
}
