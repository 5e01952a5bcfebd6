#include "formats/stored_zip.h"

#include <zlib.h>

#include "formats/byte_reader.h"

namespace lmsmith {
namespace {

constexpr std::string_view kMember = "PK\3\4";
constexpr std::string_view kEntry = "PK\1\2";
constexpr std::string_view kEnd = "PK\5\6";
constexpr std::string_view kWideEnd = "PK\6\6";
constexpr std::string_view kWideEndLocator = "PK\6\7";
constexpr size_t kLocatorBytes = 20;
constexpr uint64_t kSeeWideField = 0xffffffff;
constexpr uint64_t kWideFieldsTag = 1;
constexpr uint64_t kZipVersion = 45;  // the first with 64-bit sizes
constexpr uint64_t kFirstDate = 33;   // 1 January 1980

struct Field {
  uint64_t value;
  size_t bytes;
};

std::string record(std::string_view signature, std::initializer_list<Field> fields) {
  std::string bytes(signature);
  for (const Field& field : fields) bytes.append(reinterpret_cast<const char*>(&field.value), field.bytes);
  return bytes;
}

void expect(ByteReader& reader, std::string_view signature) {
  if (reader.take(signature.size()) != signature) reader.damaged("a zip record is not where it should be");
}

// Those of the values that say so are in the entry's extra fields, in this order.
void widen(ByteReader extras, std::initializer_list<uint64_t*> values) {
  while (!extras.rest().empty()) {
    const uint64_t tag = extras.number(2);
    ByteReader fields = extras.from(2);
    extras.take(extras.number(2));
    for (uint64_t* value : values) {
      if (tag == kWideFieldsTag && *value == kSeeWideField) *value = fields.number(8);
    }
  }
}

}  // namespace

std::map<std::string, std::string_view> zip_members(std::string_view archive, std::string_view file) {
  const ByteReader whole(archive, file);
  const size_t end = archive.rfind(kEnd);
  if (end == std::string_view::npos) whole.damaged("its zip directory is missing");
  uint64_t count = whole.from(end + 10).number(2);
  uint64_t first = whole.from(end + 16).number(4);
  if (end >= kLocatorBytes && archive.substr(end - kLocatorBytes).starts_with(kWideEndLocator)) {
    ByteReader wide = whole.from(whole.from(end - kLocatorBytes + 8).number(8));
    expect(wide, kWideEnd);
    count = wide.from(28).number(8);
    first = wide.from(44).number(8);
  }

  std::map<std::string, std::string_view> members;
  for (ByteReader entry = whole.from(first); count > 0; --count) {
    expect(entry, kEntry);
    const ByteReader fixed(entry.take(42), file);
    uint64_t stored = fixed.from(16).number(4);
    uint64_t size = fixed.from(20).number(4);
    uint64_t offset = fixed.from(38).number(4);
    const std::string_view name = entry.take(fixed.from(24).number(2));
    widen({entry.take(fixed.from(26).number(2)), file}, {&size, &stored, &offset});
    entry.take(fixed.from(28).number(2));
    if (fixed.from(6).number(2) != 0) {
      refuse("{} is a compressed zip archive, which PyTorch does not write; unpack it, and give the model inside",
             file);
    }
    ByteReader member = whole.from(offset);
    expect(member, kMember);
    members[std::string(name)] = member.from(26 + member.from(22).number(2) + member.from(24).number(2)).take(size);
  }
  return members;
}

// Every size and offset is written in 64 bits.
void ZipWriter::add(std::string_view name, std::string_view bytes) {
  const uint64_t checksum = crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  const auto offset = static_cast<uint64_t>(file_.size());
  const auto common = [&](uint64_t extra_bytes) {
    return record("", {{kZipVersion, 2},
                       {0, 6},
                       {kFirstDate, 2},
                       {checksum, 4},
                       {kSeeWideField, 4},
                       {kSeeWideField, 4},
                       {name.size(), 2},
                       {extra_bytes, 2}});
  };
  file_.write(std::string(kMember) + common(20) + std::string(name) +
              record("", {{kWideFieldsTag, 2}, {16, 2}, {bytes.size(), 8}, {bytes.size(), 8}}));
  file_.write(bytes);
  directory_ += record(kEntry, {{kZipVersion, 2}}) + common(28) + record("", {{0, 6}, {0, 4}, {kSeeWideField, 4}}) +
                std::string(name) +
                record("", {{kWideFieldsTag, 2}, {24, 2}, {bytes.size(), 8}, {bytes.size(), 8}, {offset, 8}});
  ++members_;
}

void ZipWriter::commit() {
  const auto first = static_cast<uint64_t>(file_.size());
  file_.write(directory_);
  file_.write(record(kWideEnd, {{44, 8},
                                {kZipVersion, 2},
                                {kZipVersion, 2},
                                {0, 8},
                                {members_, 8},
                                {members_, 8},
                                {directory_.size(), 8},
                                {first, 8}}));
  file_.write(record(kWideEndLocator, {{0, 4}, {first + directory_.size(), 8}, {1, 4}}));
  file_.write(record(kEnd, {{0, 4}, {kSeeWideField, 4}, {kSeeWideField, 4}, {kSeeWideField, 4}, {0, 2}}));
  file_.commit();
}

}  // namespace lmsmith
