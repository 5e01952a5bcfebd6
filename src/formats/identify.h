// Recognising what a file is, so that an error can say what was found in place of a model.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "platform/file.h"

namespace lmsmith {

enum class FileKind : uint8_t { other, empty, safetensors, gguf, llmc_model, llmc_state, torch };

struct Identity {
  FileKind kind = FileKind::other;
  std::string description;  // "a Git LFS pointer"
  std::string remedy;
};

// From its first bytes. A file that cannot be read is an InputError.
Identity identify(const fs::path& file);

// "<file> is an HTML page, not <expected>; download it again ..."
[[noreturn]] void refuse_as_not(const fs::path& file, std::string_view expected);

}  // namespace lmsmith
