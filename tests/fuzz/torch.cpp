// PyTorch's .pth files: a zip archive, the pickle in it, and the RWKV model that its tensors make.
#include "formats/pickle.h"
#include "formats/rwkv_file.h"
#include "formats/torch_file.h"
#include "fuzz.h"

void lmsmith::fuzz(std::string_view input) {
  if (!input.starts_with("PK")) {  // alone, a pickle may change its length without breaking the archive
    std::deque<Pickled> values;
    unpickle({input, "input"}, values);
    return;
  }
  const fs::path path = as_file("model.pth", input);
  const TorchReader reader(path);
  for (const auto& [name, entry] : reader.entries()) {
    std::vector<float> values(TensorInfo{name, entry.dtype, entry.shape}.size());
    reader.read_floats(name, values.data());
  }
  const Model model = load_rwkv(path);
  const Parameters parameters = parameters_of(model.config);
  for (const Parameter& parameter : parameters.list())
    model.weights(parameter, std::vector<float>(parameter.size()).data());
}
