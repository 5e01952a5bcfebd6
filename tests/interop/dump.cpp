// What no command prints, for comparing with Transformers: a model's logits and gradients on one sequence, in fp32.
//
//   interop_dump MODEL FOLDER < ids
//
// FOLDER becomes a Hugging Face model whose weights are the gradients, and also gets outputs.safetensors. An RWKV
// model's gradients go to gradients.pth in it instead.
#include <iostream>
#include <iterator>

#include "backends/device.h"
#include "core/fail.h"
#include "formats/export.h"
#include "formats/safetensors.h"
#include "train/loop/train_step.h"
#include "train/plan/fit.h"

namespace lmsmith {
namespace {

void dump(const std::string& spec, const fs::path& folder, const std::vector<Token>& ids) {
  const Model model = load_model(spec);
  const int64_t length = std::ssize(ids) - 1;
  const Device device = open_device({.precision = "fp32"});
  const StepConfig config{.model = model.config, .seq = length, .batch = 1, .sample_capacity = length};
  TrainStep step(*device.backend, fit_step(config, {}, *device.backend));
  step.load(model.weights);

  const auto fill = [&](int64_t, int64_t, Batch& batch) {
    const Batch::Rows rows = batch.add(1);
    std::copy(ids.begin(), ids.end() - 1, rows.tokens.begin());
    std::copy(ids.begin() + 1, ids.end(), rows.targets.begin());
  };
  const float loss = step.run({.counted_tokens = length, .fill = fill, .veto = [](auto&) { return true; }}).loss;
  const WeightSource gradients = [&](const Parameter& parameter, float* values) {
    step.executable().read(step.parameters().find(parameter.name).gradient, values);
  };
  const bool rwkv = model.config.recurrent();
  export_model({model.config, Tokenizer::bytes(), gradients}, rwkv ? "rwkv" : "hf",
               {rwkv ? folder / "gradients.pth" : folder}, DType::f32);

  SafetensorsWriter outputs(folder / "outputs.safetensors",
                            {{"loss", DType::f32, {}}, {"logits", DType::f32, {length, model.config.vocab}}});
  outputs.write(&loss, sizeof loss);
  for (const Token& id : std::span(ids).first(length)) {
    outputs.write_floats(step.decoder().read({&id, 1}).data(), model.config.vocab, DType::f32);
  }
  outputs.commit();
}

}  // namespace
}  // namespace lmsmith

int main(int argc, char** argv) try {
  if (argc != 3) lmsmith::refuse("usage: interop_dump MODEL FOLDER < ids");
  lmsmith::dump(argv[1], argv[2], {std::istream_iterator<lmsmith::Token>(std::cin), {}});
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
