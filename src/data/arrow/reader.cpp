#include "reader.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

#include <algorithm>
#include <stdexcept>

namespace lmsmith {
namespace {

constexpr int64_t kRowsAtATime = 64;
constexpr int64_t kBatchesBetweenTrims = 64;  // Arrow's aligned buffers leave ever more holes in glibc's heap
constexpr int64_t kReadBufferBytes = int64_t{1} << 20;

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return result.MoveValueUnsafe();
}

void append_string(std::string_view text, std::string& json) {
  json += '"';
  for (;;) {
    const auto* special = std::ranges::find_if(text, [](uint8_t c) { return c < ' ' || c == '"' || c == '\\'; });
    json.append(text.begin(), special);
    if (special == text.end()) break;
    constexpr std::string_view kDigits = "0123456789abcdef";
    json += {'\\', 'u', '0', '0', kDigits[*special >> 4], kDigits[*special & 15]};
    text = {special + 1, text.end()};
  }
  json += '"';
}

template <class Array>
const Array& as(const arrow::Array& array) {
  return static_cast<const Array&>(array);
}

void append_value(const arrow::Array& array, int64_t row, std::string& json);

// Objects of different shapes share one type in a table, where the keys that one lacks are null.
void append_object(const arrow::StructArray& array, int64_t row, std::string& json) {
  json += '{';
  for (int i = 0; i < array.num_fields(); ++i) {
    if (array.field(i)->IsNull(row)) continue;
    if (json.back() != '{') json += ',';
    append_string(array.type()->field(i)->name(), json);
    json += ':';
    append_value(*array.field(i), row, json);
  }
  json += '}';
}

template <class List>
void append_list(const List& list, int64_t row, std::string& json) {
  json += '[';
  for (int64_t i = 0; i < list.value_length(row); ++i) {
    if (i > 0) json += ',';
    append_value(*list.values(), list.value_offset(row) + i, json);
  }
  json += ']';
}

void append_map(const arrow::MapArray& map, int64_t row, std::string& json) {
  json += '{';
  for (int64_t i = map.value_offset(row); i < map.value_offset(row + 1); ++i) {
    if (json.back() != '{') json += ',';
    append_string(checked(map.keys()->GetScalar(i))->ToString(), json);
    json += ':';
    append_value(*map.items(), i, json);
  }
  json += '}';
}

// Any other type is spelled as Arrow spells it.
void append_scalar(const arrow::Array& array, int64_t row, std::string& json) {
  std::string text = checked(array.GetScalar(row))->ToString();
  if (!arrow::is_numeric(array.type_id()) && array.type_id() != arrow::Type::BOOL) return append_string(text, json);
  if (text == "nan" || text.ends_with("inf")) text = "null";
  json += text;
  if (arrow::is_floating(array.type_id()) && text.find_first_of(".en") == std::string::npos) json += ".0";
}

void append_extension(const arrow::ExtensionArray& array, int64_t row, std::string& json) {
  if (array.extension_type()->extension_name() != "arrow.json") return append_value(*array.storage(), row, json);
  std::string text = checked(array.storage()->GetScalar(row))->ToString();
  std::ranges::replace(text, '\n', ' ');
  json += text;
}

void append_value(const arrow::Array& array, int64_t row, std::string& json) {
  if (array.IsNull(row)) {
    json += "null";
    return;
  }
  switch (array.type_id()) {
    case arrow::Type::STRING: return append_string(as<arrow::StringArray>(array).GetView(row), json);
    case arrow::Type::LARGE_STRING: return append_string(as<arrow::LargeStringArray>(array).GetView(row), json);
    case arrow::Type::BINARY:
    case arrow::Type::LARGE_BINARY:
      json += R"({"bytes":true})";  // such as an image, of which a record needs to know only that it is there
      return;
    case arrow::Type::LIST: return append_list(as<arrow::ListArray>(array), row, json);
    case arrow::Type::LARGE_LIST: return append_list(as<arrow::LargeListArray>(array), row, json);
    case arrow::Type::FIXED_SIZE_LIST: return append_list(as<arrow::FixedSizeListArray>(array), row, json);
    case arrow::Type::STRUCT: return append_object(as<arrow::StructArray>(array), row, json);
    case arrow::Type::MAP: return append_map(as<arrow::MapArray>(array), row, json);
    case arrow::Type::DICTIONARY: {
      const auto& coded = as<arrow::DictionaryArray>(array);
      return append_value(*coded.dictionary(), coded.GetValueIndex(row), json);
    }
    case arrow::Type::EXTENSION: return append_extension(as<arrow::ExtensionArray>(array), row, json);
    default: return append_scalar(array, row, json);
  }
}

class BatchReader : public ColumnarReader {
 public:
  std::vector<std::string> columns() const override { return schema_->field_names(); }

  bool append_rows(std::string& lines) override {
    while (!batch_ || row_ == batch_->num_rows()) {
      batch_.reset();
      if (++batches_done_ % kBatchesBetweenTrims == 0) pool()->ReleaseUnused();
      batch_ = next_batch();
      row_ = 0;
      if (!batch_) return false;
      check(batch_->ValidateFull());  // offsets come from the file
    }
    for (const int64_t end = std::min(row_ + kRowsAtATime, batch_->num_rows()); row_ < end; ++row_) {
      lines += '{';
      for (int i = 0; i < batch_->num_columns(); ++i) {
        if (i > 0) lines += ',';
        append_string(batch_->column_name(i), lines);
        lines += ':';
        append_value(*batch_->column(i), row_, lines);
      }
      lines += "}\n";
    }
    return true;
  }

 protected:
  explicit BatchReader(const char* path) : file_(checked(arrow::io::ReadableFile::Open(path, pool()))) {}

  static arrow::MemoryPool* pool() { return arrow::system_memory_pool(); }

  int64_t share_of_file(int done, int all) const { return file_->GetSize().ValueOr(0) * done / std::max(all, 1); }

  virtual std::shared_ptr<arrow::RecordBatch> next_batch() = 0;  // of the selected columns; null at the end

  std::shared_ptr<arrow::io::ReadableFile> file_;
  std::shared_ptr<arrow::Schema> schema_;

 private:
  std::shared_ptr<arrow::RecordBatch> batch_;
  int64_t row_ = 0;
  int64_t batches_done_ = 0;
};

// A page at a time, so that memory depends on neither the file's size nor a row group's.
class ParquetReader : public BatchReader {
 public:
  explicit ParquetReader(const char* path) : BatchReader(path) {
    parquet::ReaderProperties pages(pool());
    pages.enable_buffered_stream();
    pages.set_buffer_size(kReadBufferBytes);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches(false);
    batches.set_batch_size(kRowsAtATime);
    batches.set_pre_buffer(false);
    batches.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file_, pages));
    reader_ = checked(builder.memory_pool(pool())->properties(batches)->Build());
    check(reader_->GetSchema(&schema_));
  }

  void select(const std::vector<int>& columns) override {
    const parquet::SchemaDescriptor& schema = *reader_->parquet_reader()->metadata()->schema();
    for (int leaf = 0; leaf < schema.num_columns(); ++leaf) {
      if (std::ranges::count(columns, schema.group_node()->FieldIndex(*schema.GetColumnRoot(leaf))) > 0)
        leaves_.push_back(leaf);
    }
  }

  int64_t bytes_read() const override { return share_of_file(groups_read_, reader_->num_row_groups()); }

 private:
  std::shared_ptr<arrow::RecordBatch> next_batch() override {
    for (;; group_ = checked(reader_->GetRecordBatchReader({groups_read_++}, leaves_))) {
      if (auto batch = group_ ? checked(group_->Next()) : nullptr) return batch;
      if (groups_read_ == reader_->num_row_groups()) return nullptr;
    }
  }

  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::unique_ptr<arrow::RecordBatchReader> group_;
  std::vector<int> leaves_;
  int groups_read_ = 0;
};

class IpcReader : public BatchReader {
 public:
  IpcReader(const char* path, bool is_stream) : BatchReader(path) {
    const arrow::ipc::IpcReadOptions options{.memory_pool = pool(), .use_threads = false};
    if (is_stream) {
      stream_ = checked(arrow::ipc::RecordBatchStreamReader::Open(file_, options));
    } else {
      batches_ = checked(arrow::ipc::RecordBatchFileReader::Open(file_, options));
    }
    schema_ = is_stream ? stream_->schema() : batches_->schema();
  }

  void select(const std::vector<int>& columns) override { columns_ = columns; }

  int64_t bytes_read() const override {
    return stream_ ? file_->Tell().ValueOr(0) : share_of_file(batches_read_, batches_->num_record_batches());
  }

 private:
  std::shared_ptr<arrow::RecordBatch> next_batch() override {
    if (batches_ && batches_read_ == batches_->num_record_batches()) return nullptr;
    const auto batch = checked(stream_ ? stream_->Next() : batches_->ReadRecordBatch(batches_read_++));
    return batch ? checked(batch->SelectColumns(columns_)) : nullptr;
  }

  std::shared_ptr<arrow::ipc::RecordBatchStreamReader> stream_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> batches_;
  std::vector<int> columns_;
  int batches_read_ = 0;
};

}  // namespace
}  // namespace lmsmith

lmsmith::ColumnarReader* lmsmith_open_columnar(const char* path, lmsmith::Columnar format) {
  if (format == lmsmith::Columnar::parquet) return new lmsmith::ParquetReader(path);
  return new lmsmith::IpcReader(path, format == lmsmith::Columnar::arrow_stream);
}
