// Trains a small model on a text file, scores it, and lets it write.
#include <lmsmith/lmsmith.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: train_and_generate TEXT_FILE RUN_FOLDER\n";
    return 2;
  }
  const std::string text = argv[1], run = argv[2];

  const auto show_loss = [](const lmsmith::StepMetrics& metrics) {
    if (metrics.step % 50 == 0) std::cout << "step " << metrics.step << ": loss " << metrics.loss << '\n';
    return true;  // false would save and stop
  };
  lmsmith::set_quiet(true);
  lmsmith::train({.data = {text}, .layers = 2, .width = 64, .seq = 64, .batch = 8, .steps = 200, .out = run},
                 {.on_step = show_loss});

  lmsmith::LanguageModel model(run);
  std::cout << "perplexity " << model.evaluate({text}).perplexity << '\n';
  std::cout << "the prompt has " << model.tokenize("The ").size() << " tokens\n";
  std::cout << "The " << model.generate("The ", {.max_tokens = 100, .seed = 1}) << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
