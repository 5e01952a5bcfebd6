// Zip archives whose members are not compressed, as PyTorch's are.
#pragma once

#include <map>

#include "platform/file.h"

namespace lmsmith {

// Each member's bytes, within `archive`. A fault, or a compressed member, is an InputError that names `file`.
std::map<std::string, std::string_view> zip_members(std::string_view archive, std::string_view file);

// The file appears on `commit`, or never.
class ZipWriter {
 public:
  explicit ZipWriter(const fs::path& path) : file_(path) {}

  void add(std::string_view name, std::string_view bytes);
  void commit();

 private:
  AtomicFile file_;
  std::string directory_;
  uint64_t members_ = 0;
};

}  // namespace lmsmith
