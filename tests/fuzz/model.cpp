// Models: llm.c's weights and optimizer state, manifests, and a config.json followed by a zero byte and safetensors.
#include "formats/llmc_state.h"
#include "formats/manifest.h"
#include "fuzz.h"

namespace lmsmith {
namespace {

void read_all(const ModelConfig& config, const WeightSource& weights) {
  const Parameters parameters = parameters_of(config);
  for (const Parameter& parameter : parameters.list()) weights(parameter, std::vector<float>(parameter.size()).data());
}

void read_state(std::string_view input) {
  static const ModelConfig kConfig = completed({.family = "gpt2", .layers = 1, .width = 1, .vocab = 3, .context = 1});
  const fs::path file = as_file(llmc_state_path("", 1, 0), input);
  LlmcState state = read_llmc_state(file.parent_path(), 1, LlmcLayout(kConfig));
  read_all(kConfig, state.master ? state.master : state.second_moment);
  for (int i = 0; i <= Twister::kWords; ++i) state.loaders.at(0).generator.draw();
}

fs::path as_model(std::string_view input) {
  if (BinHeader::peek(input).magic == BinHeader::kModel) return as_file("model.bin", input);
  const size_t end = input.find('\0');
  as_file("model.safetensors", input.substr(end + 1));
  return as_file("config.json", input.substr(0, end)).parent_path();
}

}  // namespace

void fuzz(std::string_view input) {
  if (BinHeader::peek(input).magic == BinHeader::kOptimizerState) return read_state(input);
  if (input.starts_with(R"({"files")")) {
    const fs::path manifest = as_file("unread", input);
    const fs::path folder = manifest.parent_path() / "checkpoint";
    make_folder(folder);
    fs::rename(manifest, folder / kManifestName);
    damage_in(folder);
    return;
  }
  const Model model = load_model(as_model(input).string());
  read_all(model.config, model.weights);
}

}  // namespace lmsmith
