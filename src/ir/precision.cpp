#include "ir/precision.h"

#include "core/names.h"

namespace lmsmith {

constexpr std::array kNames{"fp32", "tf32", "bf16", "fp16", "fp8"};

const char* name_of(Precision precision) { return kNames.at(static_cast<size_t>(precision)); }
Precision parse_precision(std::string_view name) { return parse_name<Precision>(kNames, name, "--precision"); }

}  // namespace lmsmith
