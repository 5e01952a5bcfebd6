// RWKV-LM's .pth files, and exports of ternary models.
#include <fstream>
#include <set>

#include "formats/export.h"
#include "formats/stored_zip.h"
#include "formats/torch_file.h"
#include "models.h"

namespace lmsmith {
namespace {

Model rwkv(const std::string& family, int64_t layers, bool ternary = false) {
  return model_of(completed({.family = family,
                             .layers = layers,
                             .width = 64,
                             .vocab = 256,
                             .context = 1024,
                             .hidden = 96,
                             .ternary = ternary,
                             .decay_rank = 8,
                             .rate_rank = 16,
                             .value_rank = layers > 1 ? 24 : 0,
                             .gate_rank = 40}));
}

TEST(RwkvFile, KeepsTheShapeAndEveryValue) {
  const TempFolder folder;
  ModelConfig narrow = rwkv("rwkv7", 2).config;
  narrow.hidden = narrow.decay_rank = narrow.value_rank = 1;
  for (const Model& model : {rwkv("rwkv7", 1), rwkv("rwkv7", 2), rwkv("rwkvx", 7), model_of(narrow)}) {
    export_model(model, "rwkv", {folder / "model.pth"}, DType::f32);
    const Model loaded = load_model((folder / "model.pth").string());
    EXPECT_TRUE(loaded.config == model.config);
    EXPECT_TRUE(all_values(loaded) == all_values(model));
  }
}

TEST(RwkvFile, RefusesAPublishedRwkvxWhoseChunksAreNotOurs) {
  const TempFolder folder;
  ModelConfig config = rwkv("rwkvx", 3).config;
  config.vocab = 320;
  export_model(model_of(config), "rwkv", {folder / "ours.pth"}, DType::f32);
  EXPECT_TRUE(load_model((folder / "ours.pth").string()).config == config);

  const TorchReader ours(folder / "ours.pth");
  TorchWriter theirs(folder / "theirs.pth", DType::f32);
  for (const auto& [name, entry] : ours.entries())
    theirs.add(name, entry.shape, std::vector<float>(TensorInfo{.shape = entry.shape}.size(), 1));
  theirs.commit();
  EXPECT_THAT([&] { load_model((folder / "theirs.pth").string()); }, Refuses("theirs.pth", "chunks of 64"));
}

TEST(RwkvFile, AnExportHoldsTernaryValuesOnly) {
  const TempFolder folder;
  export_model(rwkv("rwkv7", 1, true), "rwkv", {folder / "model.pth"}, DType::f32);
  std::vector<float> values(int64_t{96} * 64);
  TorchReader(folder / "model.pth").read_floats("blocks.0.ffn.key.weight", values.data());
  const std::set<float> distinct(values.begin(), values.end());
  const float mean_magnitude = 0.8F;  // of a unit normal
  EXPECT_THAT(distinct, testing::ElementsAre(-*distinct.rbegin(), 0, testing::FloatNear(mean_magnitude, 0.03F)));
}

TEST(TorchFile, DamageIsRefusedOrHarmless) {
  const TempFolder folder;
  const fs::path file = folder / "model.pth";
  TorchWriter writer(file, DType::bf16);
  writer.add("matrix", {2, 3}, std::vector<float>(6, 1));
  writer.commit();
  const std::string whole = read_file(file);
  int refused = 0;
  for (size_t at = 0; at < whole.size(); ++at) {
    for (const char byte : {'\0', '\x7f', '\xff', 'R'}) {
      std::ofstream(file, std::ios::binary) << std::string(whole).replace(at, 1, 1, byte);
      try {
        const TorchReader reader(file);
        std::vector<float> values(whole.size());
        for (const auto& [name, entry] : reader.entries()) reader.read_floats(name, values.data());
      } catch (const InputError&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 500);
  write_file(file, whole.substr(0, whole.size() / 2));
  EXPECT_THAT([&] { load_model(file.string()); }, Refuses("model.pth", "cut short"));
}

TEST(TorchFile, ACallIsNoTensor) {
  const TempFolder folder;
  ZipWriter zip(folder / "model.pth");
  zip.add("archive/data.pkl", "}\x8c\1xcbuiltins\nprint\n)Rs.");
  zip.commit();
  EXPECT_THAT([&] { load_model((folder / "model.pth").string()); }, Refuses("x is not a tensor"));
}

}  // namespace
}  // namespace lmsmith
