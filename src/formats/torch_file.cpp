#include "formats/torch_file.h"

#include <algorithm>
#include <array>

#include "formats/pickle.h"

namespace lmsmith {
namespace {

using Kind = Pickled::Kind;
using Members = std::map<std::string, std::string_view>;

constexpr std::string_view kTable = "data.pkl";
constexpr std::array<std::string_view, 3> kStorageNames{"FloatStorage", "BFloat16Storage", "HalfStorage"};  // by DType

class TableReader {
 public:
  TableReader(const Members& members, std::string folder, std::string file)
      : members_(members), folder_(std::move(folder)), file_(std::move(file)) {}

  // _rebuild_tensor_v2(("storage", type, key, device, size), offset, shape, strides, ...)
  TorchReader::Entry tensor(std::string_view name, const Pickled& made) {
    name_ = name;
    const bool wrapped = item(made, 0, Kind::name).text == "_rebuild_parameter";
    const Pickled& call = wrapped ? item(item(made, 1, Kind::group), 0, Kind::call) : made;
    if (item(call, 0, Kind::name).text != "_rebuild_tensor_v2") reject("is not a tensor");
    const Pickled& arguments = item(call, 1, Kind::group);
    const Pickled& storage = item(item(arguments, 0, Kind::reference), 0, Kind::group);
    const auto* type = std::ranges::find(kStorageNames, item(storage, 1, Kind::name).text);
    if (type == kStorageNames.end()) reject("is not of fp32, bf16 or fp16");
    const auto bytes = members_.find(fmt::format("{}data/{}", folder_, item(storage, 2, Kind::text).text));
    if (bytes == members_.end()) reject("has no bytes in the archive");

    TorchReader::Entry entry{static_cast<DType>(type - kStorageNames.begin())};
    const int64_t stored = std::ssize(bytes->second) / size_of(entry.dtype);
    const int64_t first = item(arguments, 1, Kind::number).number;
    if (first < 0 || first >= stored) reject("starts outside its bytes");
    entry.start = bytes->second.data() + first * size_of(entry.dtype);
    const Pickled& shape = item(arguments, 2, Kind::group);
    int64_t room = stored - first - 1;
    int64_t size = 1;
    for (size_t i = 0; i < shape.items.size(); ++i) {
      const int64_t extent = item(shape, i, Kind::number).number;
      const int64_t stride = item(item(arguments, 3, Kind::group), i, Kind::number).number;
      if (extent == 1) continue;
      if (extent < 1 || extent > stored / size || stride < 0 || stride > room / (extent - 1))
        reject("is larger than its bytes");
      room -= stride * (extent - 1);
      size *= extent;
      entry.shape.push_back(extent);
      entry.strides.push_back(stride);
    }
    return entry;
  }

 private:
  const Pickled& item(const Pickled& of, size_t index, Kind kind) const {
    if (index >= of.items.size() || of.items[index]->kind != kind) reject("is not a tensor");
    return *of.items[index];
  }
  [[noreturn]] void reject(std::string_view how) const {
    refuse("{}: {} {}; use a file that holds a model's weights alone, as torch.save(model.state_dict()) writes", file_,
           name_, how);
  }

  const Members& members_;
  std::string folder_, file_;
  std::string_view name_;
};

std::string pickled(std::string_view text) {
  const auto size = static_cast<uint32_t>(text.size());
  return "X" + std::string(reinterpret_cast<const char*>(&size), sizeof size).append(text);
}
std::string pickled(int64_t number) {
  return "\x8a\x08" + std::string(reinterpret_cast<const char*>(&number), sizeof number);
}
std::string pickled(const Shape& numbers) {
  std::string tuple = "(";
  for (const int64_t number : numbers) tuple += pickled(number);
  return tuple + "t";
}

}  // namespace

TorchReader::TorchReader(const fs::path& path) : file_(path) {
  const std::string file = path.string();
  const Members members = zip_members(file_.bytes(), file);
  const auto table = std::ranges::find_if(members, [](const auto& member) { return member.first.ends_with(kTable); });
  if (table == members.end())
    refuse("{} is a zip archive with no {}, so PyTorch did not save it; check the path", file, kTable);
  std::deque<Pickled> values;
  const Pickled& dictionary = unpickle({table->second, file}, values);
  TableReader reader(members, table->first.substr(0, table->first.size() - kTable.size()), file);
  // An OrderedDict is a call, whose first two items are not its own.
  for (size_t i = dictionary.kind == Kind::call ? 2 : 0; i + 1 < dictionary.items.size(); i += 2) {
    const std::string_view name = dictionary.items[i]->text;
    entries_[std::string(name)] = reader.tensor(name, *dictionary.items[i + 1]);
  }
}

void TorchReader::read_floats(const std::string& name, float* values) const {
  const Entry& entry = entries_.at(name);
  const int64_t cols = entry.shape.empty() ? 1 : entry.shape.back();
  const int64_t step = entry.shape.empty() ? 1 : entry.strides.back();
  const int64_t rows = TensorInfo{name, entry.dtype, entry.shape}.size() / cols;
  for (int64_t row = 0; row < rows; ++row, values += cols) {
    int64_t first = 0;
    for (int64_t axis = std::ssize(entry.shape) - 2, rest = row; axis >= 0; rest /= entry.shape[axis--]) {
      first += rest % entry.shape[axis] * entry.strides[axis];
    }
    for (int64_t col = 0; col < cols; ++col) values[col] = load_element(entry.start, entry.dtype, first + col * step);
  }
}

void TorchWriter::add(const std::string& name, const Shape& shape, std::span<const float> values) {
  const std::string key = std::to_string(count_++);
  std::string bytes(values.size() * size_of(dtype_), 0);
  convert(values.data(), DType::f32, bytes.data(), dtype_, std::ssize(values));
  zip_.add("archive/data/" + key, bytes);

  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * shape[axis];
  const std::string storage =
      fmt::format("({}ctorch\n{}\n{}{}{}tQ", pickled("storage"), kStorageNames.at(static_cast<size_t>(dtype_)),
                  pickled(key), pickled("cpu"), pickled(std::ssize(values)));
  items_ += pickled(name) + "ctorch._utils\n_rebuild_tensor_v2\n(" + storage + pickled(int64_t{0}) + pickled(shape) +
            pickled(strides);
  items_ += "\x89" + std::string("ccollections\nOrderedDict\n)RtR");  // it needs no gradient, and has no hooks
}

void TorchWriter::commit() {
  zip_.add(fmt::format("archive/{}", kTable), "\x80\x02}(" + items_ + "u.");
  zip_.add("archive/byteorder", "little");
  zip_.add("archive/version", "3\n");
  zip_.commit();
}

}  // namespace lmsmith
