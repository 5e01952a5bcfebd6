// Zip archives whose members are not compressed, as PyTorch's are.
#pragma once

#include <map>
#include <memory>

#include "platform/file.h"

struct archive;

namespace lmsmith {

// Each member's bytes, within `zip`. A fault, or a compressed member, is an InputError that names `file`.
std::map<std::string, std::string_view> zip_members(std::string_view zip, std::string_view file);

// The file appears on `commit`, or never.
class ZipWriter {
 public:
  explicit ZipWriter(const fs::path& path);

  void add(std::string_view name, std::string_view bytes);
  void commit();

 private:
  void check(int64_t status) const;

  AtomicFile file_;
  std::exception_ptr error_;  // from writing the file
  std::unique_ptr<archive, int (*)(archive*)> zip_;
};

}  // namespace lmsmith
