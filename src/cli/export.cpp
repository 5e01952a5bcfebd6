// lmsmith export: a model for other programs.
#include "formats/export.h"

#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "cli/shared_flags.h"
#include "core/names.h"
#include "io/log.h"

namespace lmsmith {
namespace {

constexpr std::array kTypeNames{"fp32", "bf16", "fp16"};  // in the order of DType

int export_command(Flags& flags) {
  std::string spec, format, out, tokenizer;
  std::string dtype = "fp32";
  bool json = false, force = false;
  add_model_argument(flags, spec);
  flags.add("--format NAME", format, fmt::format("one of {}", fmt::join(export_format_names(), ", "))).required();
  flags.add("--out PATH", out, "a folder for hf, else a file").required();
  flags.add("--dtype NAME", dtype, "fp32, bf16 or fp16 (default: fp32)");
  flags.add("--tokenizer TOKENIZER", tokenizer, "for a model that comes without its own");
  add_force_flag(flags, force);
  add_json_flag(flags, json);
  flags.parse();

  const auto type = parse_name<DType>(kTypeNames, dtype, "--dtype");
  check_export_format(format);
  Model model = load_model(spec);
  if (!tokenizer.empty()) {
    model.tokenizer = tokenizer_for(model, Tokenizer::load(tokenizer), tokenizer);
    if (model.tokenizer.size() > model.config.vocab) {
      refuse("--tokenizer {} has {} ids, and the model only {}; give the one that it was trained with", tokenizer,
             model.tokenizer.size(), model.config.vocab);
    }
  }
  export_model(model, format, {.path = out, .force = force, .inputs = {spec, tokenizer}}, type);
  if (json) {
    print_json({{"out", out}, {"format", format}, {"dtype", dtype}});
  } else {
    print_result(fmt::format("wrote {} ({}, {}) from {}\n", out, format, dtype, model.origin.string()));
  }
  return 0;
}

const Registration kExportCommand({.name = "export",
                                   .topic = Topic::models,
                                   .summary = "Write a model for Transformers, llama.cpp, llm.c or RWKV-LM",
                                   .example = "lmsmith export runs/notes --format hf --out notes-hf\n"
                                              "lmsmith export runs/notes --format gguf --dtype fp16 --out notes.gguf",
                                   .run = export_command});

}  // namespace
}  // namespace lmsmith
