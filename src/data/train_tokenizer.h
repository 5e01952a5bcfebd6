// Learning a tokenizer from data files.
#pragma once

#include "data/options.h"
#include "tokenizer/trainer.h"

namespace lmsmith {

// From `options.data`: its documents, and the text of its fine-tuning examples.
Tokenizer train_tokenizer(DataOptions options, const BpeTrainer& trainer);

}  // namespace lmsmith
