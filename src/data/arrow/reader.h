// The interface of the module that reads Parquet and Arrow files. Its failures are std::exceptions.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lmsmith {

enum class Columnar : uint8_t { parquet, arrow_file, arrow_stream };

class ColumnarReader {
 public:
  virtual ~ColumnarReader() = default;

  virtual std::vector<std::string> columns() const = 0;
  // Before any row is read. The other columns of a Parquet file are never decoded.
  virtual void select(const std::vector<int>& columns) = 0;
  // Appends a few rows as JSON Lines; false at the end.
  virtual bool append_rows(std::string& lines) = 0;
  virtual int64_t bytes_read() const = 0;  // roughly, for a progress bar
};

}  // namespace lmsmith

extern "C" lmsmith::ColumnarReader* lmsmith_open_columnar(const char* path, lmsmith::Columnar format);
