#include "formats/identify.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "tokenizer/llmc_bin.h"

namespace lmsmith {
namespace {

constexpr const char* kDownloadAgain = "download or copy it again";
constexpr const char* kGiveModel = "check the path";

struct Signature {
  std::string_view start;
  FileKind kind;
  const char* description;
  const char* remedy;
};

constexpr std::array kSignatures{
    Signature{"version https://git-lfs", FileKind::other, "a Git LFS pointer", "run `git lfs pull` in its repository"},
    Signature{"<!", FileKind::other, "an HTML page", "download the file itself, not the page about it"},
    Signature{"<html", FileKind::other, "an HTML page", "download the file itself, not the page about it"},
    Signature{"GGUF", FileKind::gguf, "a GGUF file", "use the model that it was made from"},
    Signature{"PK\3\4", FileKind::other, "a zip archive, such as PyTorch saves", "use weights in safetensors"},
    Signature{"{", FileKind::other, "JSON", "if it belongs to a model, give its folder"},
};

struct LlmcMagic {
  int32_t magic;
  FileKind kind;
  const char* description;
  const char* remedy;
};

constexpr std::array kLlmcMagics{
    LlmcMagic{BinHeader::kModel, FileKind::llmc_model, "an llm.c model", kGiveModel},
    LlmcMagic{BinHeader::kOptimizerState, FileKind::llmc_state, "an llm.c optimizer state",
              "use the model_*.bin beside it"},
    LlmcMagic{BinHeader::kGpt2Shard, FileKind::other, "a token shard", "give shards as data"},
    LlmcMagic{BinHeader::kWideShard, FileKind::other, "a token shard", "give shards as data"},
    LlmcMagic{BinHeader::kMultipleChoice, FileKind::other, "an llm.c multiple-choice file", "give it to --hellaswag"},
    LlmcMagic{BinHeader::kTokenizer, FileKind::other, "an llm.c tokenizer", "give it to --tokenizer"},
    LlmcMagic{20240327, FileKind::other, "an llm.c debug state", kGiveModel},
    LlmcMagic{20240803, FileKind::other, "llm.c's copy of Llama 3", "use the Hugging Face model"},
};

}  // namespace

Identity identify(const fs::path& file) {
  const MappedFile mapped(file);
  const std::string_view bytes = mapped.bytes();
  if (bytes.empty()) return {FileKind::empty, "an empty file", kDownloadAgain};
  if (bytes.size() > 8 && bytes.substr(4, 5) == std::string_view("\0\0\0\0{", 5)) {
    return {FileKind::safetensors, "a safetensors file", "give the folder that holds it and its config.json"};
  }
  const std::string_view text = bytes.substr(std::min(bytes.substr(0, 64).find_first_not_of(" \r\n\t"), bytes.size()));
  // PyTorch's archives keep all in one folder, which is where their first member is.
  if (bytes.starts_with("PK\3\4") && bytes.substr(0, 512).find("/data") != std::string_view::npos) {
    return {FileKind::torch, "a file that PyTorch saved", "use weights in safetensors"};
  }
  for (const Signature& known : kSignatures) {
    if (text.starts_with(known.start)) return {known.kind, known.description, known.remedy};
  }
  const int32_t magic = BinHeader::peek(bytes).magic;
  for (const LlmcMagic& known : kLlmcMagics) {
    if (magic == known.magic) return {known.kind, known.description, known.remedy};
  }
  return {FileKind::other, fmt::format("a file of {} bytes with magic number {} at offset 0", bytes.size(), magic),
          "check the path, or download or copy it again"};
}

void refuse_as_not(const fs::path& file, std::string_view expected) {
  const Identity found = identify(file);
  refuse("{} is {}, not {}; {}", file.string(), found.description, expected, found.remedy);
}

}  // namespace lmsmith
