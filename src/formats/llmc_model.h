// llm.c's model file: a header of 256 slots, then GPT-2's tensors, each with all its layers together.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "formats/model_file.h"
#include "io/output.h"
#include "tokenizer/llmc_bin.h"

namespace lmsmith {

class RandomAccessFile;

// A file too short to hold one is an InputError.
BinHeader read_llmc_header(const RandomAccessFile& file);

// The order of the parameters, in the model file and in the optimizer's.
struct LlmcLayout {
  struct Place {
    int64_t offset = 0;  // in elements
    int64_t size = 0;    // with the vocabulary's padding
  };

  // A `padded_vocab` of 0 is llm.c's own: the next multiple of 128.
  explicit LlmcLayout(const ModelConfig& config, int64_t padded_vocab = 0);

  // Gives `use` what `source` has for each parameter in order, with zeros for padding.
  void for_each(const WeightSource& source, const std::function<void(std::span<const float>)>& use) const;

  int64_t padded_vocab;
  std::vector<Parameter> order;
  std::map<std::string, Place> places;
  int64_t size = 0;
};

struct LlmcModelHeader {
  ModelConfig config;
  DType dtype = DType::f32;
  int64_t padded_vocab = 0;
};

// Also checks the file's length.
LlmcModelHeader read_llmc_model_header(const fs::path& file);

// The tokenizer is the one that `export_llmc` put beside the file, or else what the vocabulary's size suggests.
Model load_llmc(const fs::path& file);

bool llmc_expresses(const ModelConfig& config);
// `dtype` is f32 or bf16.
void save_llmc(const Model& model, const fs::path& file, DType dtype);
Output llmc_output(const Destination& file);
// Also writes NAME_tokenizer.bin for llm.c, which has no merges, and NAME_tokenizer.json for `load_llmc`.
void export_llmc(const Model& model, const fs::path& file, DType dtype);

}  // namespace lmsmith
