// What torch.save writes for a dictionary of tensors: a zip archive of a pickled table and each tensor's bytes.
#pragma once

#include <span>

#include "formats/safetensors.h"
#include "formats/stored_zip.h"

namespace lmsmith {

class TorchReader {
 public:
  // Checks every tensor's extent against its bytes; any fault is an InputError.
  explicit TorchReader(const fs::path& path);

  struct Entry {
    DType dtype;
    Shape shape, strides;  // without the dimensions of size 1
    const char* start;
  };
  const std::map<std::string, Entry>& entries() const { return entries_; }

  void read_floats(const std::string& name, float* values) const;

 private:
  MappedFile file_;
  std::map<std::string, Entry> entries_;
};

// The file appears on `commit`, or never.
class TorchWriter {
 public:
  TorchWriter(const fs::path& path, DType dtype) : zip_(path), dtype_(dtype) {}

  void add(const std::string& name, const Shape& shape, std::span<const float> values);
  void commit();

 private:
  ZipWriter zip_;
  DType dtype_;
  std::string items_;  // pickled
  int64_t count_ = 0;
};

}  // namespace lmsmith
