// Opens the build of the CPU back end that suits this processor, or the one that LMSMITH_CPU_ISA names.
#include <vector>

#include "core/fail.h"
#include "core/os.h"
#include "ops/backend_module.h"

namespace lmsmith::cpu {
namespace {

// Those that this processor runs, the fastest last.
std::vector<std::string> instruction_sets() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("sse4.2") || !__builtin_cpu_supports("popcnt")) {
    refuse("--device cpu needs SSE4.2, which this processor lacks; give a virtual machine the host's processor type");
  }
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return {"baseline"};
  }
  if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq")) {
    return {"baseline", "avx2"};
  }
  return {"baseline", "avx2", "avx512"};
#else
  return {"baseline"};
#endif
}

std::string chosen_instruction_set() {
  const std::vector<std::string> sets = instruction_sets();
  const std::string wanted = os::environment("LMSMITH_CPU_ISA").value_or("");
  if (wanted.empty()) return sets.back();
  std::string list;
  for (const std::string& set : sets) {
    if (set == wanted) return set;
    list += (list.empty() ? "" : ", ") + set;
  }
  refuse("LMSMITH_CPU_ISA is \"{}\"; unset it, or choose one that this processor runs: {}", wanted, list);
}

}  // namespace
}  // namespace lmsmith::cpu

lmsmith::Backend* lmsmith_open_cpu(int threads) {
  using namespace lmsmith;
  const std::string name = "cpu-" + cpu::chosen_instruction_set();
  const std::optional<os::Library> module = os::Library::open_module(name);
  if (!module) fail("the module lmsmith-{} is missing; install lmsmith again", name);
  return module->function<Backend*(int)>("lmsmith_open_cpu_kernels")(threads);
}
