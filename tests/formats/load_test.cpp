// Opening models, whole and damaged.
#include "formats/export.h"
#include "formats/manifest.h"
#include "formats/safetensors.h"
#include "models.h"

namespace lmsmith {
namespace {

using testing::HasSubstr;
using testing::Optional;

auto loading(const fs::path& path) {
  return [path] { all_values(load_model(path.string())); };
}

fs::path save_checkpoint(const fs::path& run, int64_t step, const Model& model) {
  fs::path folder = checkpoint_path(run, step);
  make_folder(folder);
  save_model(folder, model);
  write_manifest(folder);
  return folder;
}

std::string safetensors_of(std::string_view table, int64_t data_bytes) {
  const uint64_t length = table.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + std::string(table) + std::string(data_bytes, '\0');
}

// Copies the tensors that `rename` gives a name, as that name.
void copy_tensors(const SafetensorsReader& from, const fs::path& to,
                  const std::function<std::string(const std::string&)>& rename) {
  std::vector<TensorInfo> tensors;
  std::string bytes;
  for (const std::string& name : from.names()) {
    const TensorInfo& info = from.info(name);
    if (rename(name).empty()) continue;
    tensors.push_back({rename(name), info.dtype, info.shape});
    bytes.resize(bytes.size() + info.bytes());
    from.read(info, &bytes[bytes.size() - info.bytes()]);
  }
  SafetensorsWriter writer(to, tensors);
  writer.write(bytes.data(), std::ssize(bytes));
  writer.commit();
}

TEST(Safetensors, KeepsTypesShapesAndMetadata) {
  const TempFolder folder;
  const std::vector<TensorInfo> tensors{{"z", DType::bf16, {1, 2}}, {"a", DType::u8, {3}}, {"none", DType::f32, {0}}};
  SafetensorsWriter writer(folder / "t", tensors, {{"step", "7"}});
  writer.write_floats(std::vector<float>{1.5, -2}.data(), 2, DType::bf16);
  EXPECT_THROW(writer.commit(), Error);
  writer.write("abc", 3);
  EXPECT_FALSE(fs::exists(folder / "t"));
  writer.commit();

  const SafetensorsReader reader(folder / "t");
  std::vector<float> values(2);
  std::string bytes(3, ' ');
  reader.read_floats("z", {1, 2}, values.data());
  reader.read(tensors[1], bytes.data());
  EXPECT_EQ(values, (std::vector<float>{1.5, -2}));
  EXPECT_EQ(bytes, "abc");
  EXPECT_EQ(reader.metadata().at("step"), "7");
  EXPECT_THAT([&] { reader.check_floats("z", {2, 1}); }, Refuses("[1, 2]", "[2, 1]"));
  EXPECT_THAT([&] { reader.check_floats("a", {3}); }, Refuses("U8"));
  EXPECT_THAT([&] { reader.read({"z", DType::f32, {1, 2}}, values.data()); }, Refuses("BF16, not F32"));
  EXPECT_THAT([&] { reader.info("b"); }, Refuses("lacks the tensor b"));
}

TEST(Safetensors, TrustsNoSize) {
  const struct {
    const char* table;
    int64_t data_bytes;
    const char* says;
  } cases[] = {
      {R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})", 7, "truncated"},
      {R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})", 9, "damaged"},
      {R"({"a":{"dtype":"F32","shape":[3],"data_offsets":[0,8]}})", 8, "do not fit"},
      {R"({"a":{"dtype":"I64","shape":[1],"data_offsets":[8,0]}})", 8, "do not fit"},
      {R"({"a":{"dtype":"F32","shape":[-2],"data_offsets":[0,8]}})", 8, "whole numbers"},
      {R"({"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0, "no file can hold"},
      {R"({"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},"b":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}})",
       1, "overlap"},
      {R"({"a":{"shape":[2],"data_offsets":[0,8]}})", 8, "lacks \"dtype\""},
      {R"({"a":7})", 0, "not a JSON object"},
      {R"({"a")", 0, "not valid JSON"},
  };
  const TempFolder folder;
  for (const auto& c : cases) {
    const fs::path file = folder.write("bad.safetensors", safetensors_of(c.table, c.data_bytes));
    EXPECT_THAT([&] { const SafetensorsReader reader(file); }, Refuses("bad.safetensors", c.says)) << c.table;
  }
}

TEST(ModelFolder, EveryFamilyComesBackBitForBit) {
  ModelConfig scaled = tiny("llama");
  scaled.qk_norm = scaled.tied = true;
  scaled.rope_base = 1e6;
  scaled.rope_scaling = RopeScaling{32, 1.5, 4.5, 100};
  for (const ModelConfig& config : {tiny("gpt2"), tiny("llama"), tiny("speedrun"), scaled}) {
    const TempFolder folder;
    save_model(folder.path(), model_of(config));
    const Model loaded = load_model(folder.path().string());
    EXPECT_EQ(loaded.config, config);
    EXPECT_EQ(all_values(loaded), all_values(model_of(config)));
    EXPECT_TRUE(loaded.tokenizer.is_bytes());
  }
}

TEST(ModelFolder, PublishedSettingsComeBackFromOursAndFromHuggingFaces) {
  const auto with = [](const char* family, const std::function<void(ModelConfig&)>& change) {
    ModelConfig config = tiny(family);
    change(config);
    return config;
  };
  RopeScaling longrope{.factor = 4, .original_context = 6, .kind = RopeScaling::Kind::longrope};
  longrope.attention_factor = longrope.usual_attention_factor();
  longrope.short_factors = longrope.long_factors = {1.5};
  const ModelConfig configs[] = {
      tiny("olmo2"),
      with("llama", [](ModelConfig& c) { c.rope_scaling = RopeScaling{4, 2, 16, 3, RopeScaling::Kind::yarn, 1.25}; }),
      with("qwen2",
           [](ModelConfig& c) {
             c.windows = {3, 0};
           }),
      with("mistral",
           [](ModelConfig& c) {
             c.windows = {3, 3};
           }),
      with("smollm3",
           [](ModelConfig& c) {
             c.rope_layers = {0, 1};
           }),
      with("phi3", [&](ModelConfig& c) { std::tie(c.rope_size, c.rope_scaling) = std::pair(2, longrope); }),
      with("gptneox",
           [](ModelConfig& c) { std::tie(c.rope_size, c.sequential, c.tanh_gelu) = std::tuple(2, true, true); }),
      with("gemma3", [](ModelConfig& c) { std::tie(c.query_scalar, c.window_rope_base) = std::pair(9, 50.0); })};
  for (const ModelConfig& config : configs) {
    const TempFolder folder;
    save_model(folder.path(), model_of(config));
    export_model(load_model(folder.path().string()), "hf", {folder / "hf"}, DType::f32);
    const Model loaded = load_model((folder / "hf").string());
    EXPECT_EQ(loaded.config, config) << config.family;
    EXPECT_THAT(all_values(loaded), testing::Pointwise(testing::FloatNear(5e-7), all_values(model_of(config))));
  }
}

TEST(ModelFolder, HoldsOnlyFiniteWeights) {
  const TempFolder folder;
  Model model = model_of(tiny("gpt2"));
  model.weights = [](const Parameter& parameter, float* values) { std::fill_n(values, parameter.size(), NAN); };
  EXPECT_THROW(save_model(folder.path(), model), Error);
  EXPECT_TRUE(fs::is_empty(folder.path()));

  save_model(folder.path(), model_of(tiny("gpt2")));
  overwrite(folder / "model.safetensors", static_cast<int64_t>(fs::file_size(folder / "model.safetensors")) - 4,
            INFINITY);
  EXPECT_THAT(loading(folder.path()), Refuses("output_norm.bias holds inf at index 7"));
}

TEST(RunFolder, GivesItsNewestWholeCheckpoint) {
  const TempFolder run;
  const fs::path older = save_checkpoint(run.path(), 9, model_of(tiny("gpt2")));
  const fs::path newer = save_checkpoint(run.path(), 10, model_of(tiny("gpt2")));
  make_folder(run / "checkpoints/step-00000011.partial");
  EXPECT_EQ(load_model(run.path().string()).origin, newer);

  overwrite(newer / "model.safetensors", 5000, 1.0F);
  EXPECT_THAT(damage_in(newer), Optional(HasSubstr("model.safetensors does not match its checksum")));
  EXPECT_THAT(loading(newer), Refuses("step-00000010 is damaged"));
  EXPECT_EQ(load_model(run.path().string()).origin, older);

  fs::remove(older / "tokenizer.json");
  EXPECT_THAT(loading(run.path()), Refuses("tokenizer.json is missing", "no earlier checkpoint"));
  replace_in(newer / kManifestName, "\"version\": 1", "\"version\": 99");
  EXPECT_THAT(loading(run.path()), Refuses("version 99", "newer lmsmith"));
}

TEST(LoadModel, SaysWhatItFoundInstead) {
  const TempFolder folder;
  const std::pair<std::string, const char*> cases[] = {
      {"", "an empty file"},
      {"\n<!DOCTYPE html><html>", "an HTML page"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "a Git LFS pointer"},
      {std::string("\x88\xd8\x34\x01\x01\0\0\0", 8) + std::string(1020, '\0'), "a token shard"},
      {"GGUF\3", "a GGUF file"},
      {"abcd", "magic number 1684234849 at offset 0"},
  };
  export_model(model_of(tiny("gpt2")), "hf", {folder / "hf"}, DType::f32);
  for (const auto& [contents, found] : cases) {
    EXPECT_THAT(loading(folder.write("model.bin", contents)), Refuses("model.bin", found, "not a model"));
    folder.write("hf/model.safetensors", contents);
    EXPECT_THAT(loading(folder / "hf"), Refuses("model.safetensors", found, "not a safetensors file"));
  }
  EXPECT_THAT(loading(folder / "absent"), Refuses("does not exist"));
  EXPECT_THAT(loading(folder.path()), Refuses("neither config.json nor checkpoints"));
  folder.write("config.toml", "");
  EXPECT_THAT(loading(folder.path()), Refuses("no checkpoint yet"));
}

TEST(LoadModel, RefusesEveryTruncation) {
  const TempFolder folder;
  Model model = model_of(completed({.family = "gpt2", .layers = 1, .width = 1, .vocab = 3, .context = 1}));
  model.tokenizer = Tokenizer::ids_only(3);
  export_model(model, "llmc", {folder / "model.bin"}, DType::bf16);
  export_model(model, "hf", {folder / "hf"}, DType::f32);
  const fs::path checkpoint = save_checkpoint(folder.path(), 1, model);

  std::vector<std::pair<fs::path, fs::path>> cases{{folder / "model.bin", folder / "model.bin"},
                                                   {folder / "hf", folder / "hf/model.safetensors"},
                                                   {folder / "hf", folder / "hf/config.json"}};
  for (const fs::directory_entry& file : fs::directory_iterator(checkpoint)) cases.emplace_back(checkpoint, file);
  for (const auto& c : cases) {
    for_every_truncation(c.second, [&] { EXPECT_THAT(loading(c.first), Refuses(c.second.filename().string())); });
    EXPECT_NO_THROW(loading(c.first)());
  }
}

TEST(LlmcModel, TrustsNoSlot) {
  const TempFolder folder;
  for (int64_t slot = 1; slot <= 7; ++slot) {
    for (const int32_t value : {-1, 0, 999, INT32_MAX}) {
      export_model(model_of(tiny("gpt2")), "llmc", {.path = folder / "model.bin", .force = true}, DType::f32);
      overwrite(folder / "model.bin", 4 * slot, value);
      EXPECT_THAT(loading(folder / "model.bin"), Refuses("model.bin")) << "slot " << slot << " = " << value;
    }
  }
}

TEST(HuggingFace, RefusesAnotherModelByName) {
  const struct {
    const char *family, *from, *to, *says;
  } cases[] = {
      {"llama", R"("rope_scaling": null)", R"("rope_scaling": {"rope_type": "proportional"})", "proportional"},
      {"llama", R"("rope_scaling": null)", R"("rope_scaling": {"type": "linear", "factor": 4, "alpha": 2})", "alpha"},
      {"llama", R"("rope_scaling": null)", R"("rope_parameters": {"rope_type": "dynamic"})", "factor"},
      {"llama", R"("rope_scaling": null)", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"phi3", R"("rope_scaling": null)", R"("rope_scaling": {"type": "su", "short_factor": [1]})", "factors"},
      {"phi3", R"("partial_rotary_factor": 1.0)", R"("partial_rotary_factor": 0.75)", "pairs"},
      {"mistral", R"("rope_scaling": null)", R"("layer_types": ["sliding_attention", "full_attention"])",
       "layer_types"},
      {"olmo2", R"("rope_scaling": null)", R"("sliding_window": 2)", "sliding_window"},
      {"smollm3", R"("num_hidden_layers": 2)", R"("num_hidden_layers": 999999999999)", "cannot build"},
      {"gptneox", R"("gelu")", R"("relu")", "relu"},
      {"gemma3", R"("rope_scaling": null)", R"("final_logit_softcapping": 30)", "final_logit_softcapping"},
      {"gemma3", R"("rope_scaling": null)", R"("use_bidirectional_attention": true)", "bidirectional"},
      {"llama", R"("rope_scaling": null)", R"("attention_bias": true)", "attention_bias"},
      {"llama", R"("rope_scaling": null)", R"("quantization_config": {"bits": 4})", "quantization_config"},
      {"llama", R"("rope_scaling": null)", R"("sliding_window": 5)", "sliding_window"},
      {"llama", R"("rope_scaling": null)", R"("layer_types": ["full_attention", "sliding_attention"])", "layer_types"},
      {"llama", R"("rope_scaling": null)", R"("attention_chunk_size": 2)", "attention_chunk_size"},
      {"llama", R"("rope_scaling": null)", R"("is_causal": false)", "is_causal"},
      {"llama", R"("rope_scaling": null)", R"("per_layer_config": {"1": {"rms_norm_eps": 1}})", "per_layer_config"},
      {"llama", R"("rope_scaling": null)", R"("transformers_weights": "other.safetensors")", "transformers_weights"},
      {"llama", R"("rope_scaling": null)", R"("auto_map": {"AutoModelForCausalLM": "own.Model"})", "own.Model"},
      {"gpt2", R"("attn_pdrop": 0.0)", R"("is_causal": false)", "is_causal"},
      {"gpt2", R"("attn_pdrop": 0.0)", R"("sliding_window": 2)", "sliding_window"},
      {"llama", R"("llama")", R"("mamba")", "mamba"},
      {"llama", R"("silu")", R"("gelu")", "hidden_act"},
      {"llama", R"("hidden_size": 8)", R"("hidden_size": "8")", "hidden_size"},
      {"llama", R"("hidden_size": 8)", R"("hidden_size": 16000000)", "too large"},
      {"llama", R"("head_dim": 4)", R"("head_dim": 8000000)", "too large"},
      {"llama", R"("vocab_size": 256)", R"("vocab_size": 16000000)", "[16000000, 8]"},
      {"llama", R"("tie_word_embeddings": false)", R"("tie_word_embeddings": true)", "values differ"},
      {"gpt2", R"("gelu_new")", R"("relu")", "relu"},
      {"gpt2", R"("n_head": 2)", R"("n_head": 3)", "does not divide"},
      {"gpt2", R"("n_layer": 2)", R"("n_layer": 1)", "holds transformer.h.1."},
      {"gpt2", R"("n_layer": 2)", R"("n_layer": 3)", "lacks the tensor h.2."},
  };
  for (const auto& c : cases) {
    const TempFolder folder;
    export_model(model_of(tiny(c.family)), "hf", {folder.path()}, DType::f32);
    replace_in(folder / "config.json", c.from, c.to);
    EXPECT_THAT(loading(folder.path()), Refuses(folder.path().string(), c.says)) << c.to;
  }
}

TEST(HuggingFace, HonoursTheKeysThatOverrideOthers) {
  const auto with_keys = [](const ModelConfig& config, const std::string& keys) {
    const TempFolder folder;
    export_model(model_of(config), "hf", {folder.path()}, DType::f32);
    replace_in(folder / "config.json", "{", "{" + keys + ",");
    return load_model(folder.path().string()).config;
  };
  EXPECT_EQ(with_keys(tiny("gpt2"), R"("num_attention_heads": 4)").heads, 4);
  EXPECT_EQ(with_keys(tiny("llama"), R"("sliding_window": 6, "is_causal": true)"), tiny("llama"));
  ModelConfig scaled = tiny("llama");
  scaled.rope_scaling = RopeScaling{32, 1, 4, 4};
  EXPECT_EQ(with_keys(scaled, R"("original_max_position_embeddings": 3)").rope_scaling, (RopeScaling{32, 1, 4, 3}));
}

TEST(LoadModel, SkipsNeitherAnAdapterNorAnUnknownSetting) {
  const TempFolder folder;
  export_model(model_of(tiny("gpt2")), "hf", {folder / "hf"}, DType::f32);
  folder.write("hf/adapter_config.json", "{}");
  EXPECT_THAT(loading(folder / "hf"), Refuses("adapter_config.json"));
  save_model(folder.path(), model_of(tiny("gpt2")));
  replace_in(folder / "config.json", "{", R"({"experts": 8,)");
  EXPECT_THAT(loading(folder.path()), Refuses("experts", "newer lmsmith"));
}

TEST(HuggingFace, ReadsShardsWithOrWithoutThePrefix) {
  const TempFolder folder;
  const Model model = model_of(tiny("gpt2"));
  export_model(model, "hf", {folder.path()}, DType::f32);
  fs::rename(folder / "model.safetensors", folder / "whole");
  const SafetensorsReader whole(folder / "whole");
  EXPECT_THAT(loading(folder.path()), Refuses("neither model.safetensors nor"));

  const auto in_block = [](const std::string& name) { return name.starts_with("transformer.h."); };
  copy_tensors(whole, folder / "a.safetensors",
               [&](const std::string& name) { return in_block(name) ? name.substr(12) : ""; });
  copy_tensors(whole, folder / "b.safetensors", [&](const std::string& name) { return in_block(name) ? "" : name; });
  const fs::path index =
      folder.write("model.safetensors.index.json", R"({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}})");
  EXPECT_EQ(all_values(load_model(folder.path().string())), all_values(model));

  replace_in(index, "a.safetensors", "../a.safetensors");
  EXPECT_THAT(loading(folder.path()), Refuses("../a.safetensors"));
}

}  // namespace
}  // namespace lmsmith
