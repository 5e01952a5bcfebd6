// `--lora` and `--quantize`. The interop tests compare them with PEFT.
#include "commands.h"
#include "formats/model_file.h"
#include "formats/safetensors.h"
#include "support/regex.h"
#include "support/tokenizers.h"

namespace lmsmith {
namespace {

class Lora : public OnDevice {
 protected:
  Lora() { folder_.write("held.txt", made_up_text(7000).substr(6000)); }

  static constexpr const char* kTuning = "--lora 4 --lr 0.01 --val held.txt --val-every 10 ";

  double loss_of(const std::string& model, const std::string& precision) const {
    return run_json(
        here_after(fmt::format("eval {} --data held.txt --seq 32 --precision {}", model, precision)))["loss"];
  }
  static std::string here_after(const std::string& command) { return command + " " + here("--threads 1"); }
};

TEST_P(Lora, TrainsEveryKindOfModelResumesExactlyAndMergesToTheSameLoss) {
  const std::pair<std::string, const char*> cases[] = {
      {"gpt2", "--lora-dropout 0.1 --sample-every 10"},
      {"llama", "--lora-targets q_proj v_proj down_proj --gpus 2 --zero 2 --device cpu"},
      {"speedrun", "--quantize nf4 --recompute full --micro-batch 2"},
      {"speedrun2", ""},
      {"rwkv7", "--lora-alpha 2 --lora-targets key value"},
      {"rwkvx", "--quantize nf4 --opt muon"}};
  for (const auto& [family, extra] : cases) {
    const std::string tuned = family + "-tuned";
    train(family, here(model_flags(family) + "--steps 5"));
    const std::string flags = here(fmt::format("{} --init {} {} {}", model_flags(family), family, kTuning, extra));
    train(tuned, flags + " --stop-after 7");
    train(tuned, flags);
    train(tuned + "-unbroken", flags);
    EXPECT_EQ(metric(tuned), metric(tuned + "-unbroken")) << family;
    EXPECT_TRUE(read_file(checkpoint(tuned, 20) / "adapter.safetensors") ==
                read_file(checkpoint(tuned + "-unbroken", 20) / "adapter.safetensors"));
    EXPECT_FALSE(fs::exists(checkpoint(tuned, 20) / "model.safetensors"));

    const double reported = metric(tuned, "val_loss").back();
    EXPECT_LT(reported, loss_of(family, "fp32") - 0.02) << family;
    EXPECT_NEAR(loss_of(tuned, "fp32"), reported, 1e-4) << family;
  }
}

TEST_P(Lora, SurvivesKillsInTheDevicesFastestPrecision) {
  train("base", model_flags("llama") + "--steps 2");
  const DeviceInfo device = open_backend(GetParam())->info();
  const bool fp8 = device.kind == DeviceKind::cuda && std::ranges::count(device.precisions, Precision::fp8) > 0;
  const std::string flags =
      here(fmt::format("{} {} --init base --quantize nf4 --steps 40 --micro-batch 2 --save-every 4 --precision {}",
                       model_flags("llama"), kTuning, fp8 ? "fp8" : "bf16"));
  train("whole", flags);
  const uintmax_t line = fs::file_size(folder_ / "whole/metrics.jsonl") / 40;
  int landed = 0;
  for (const int step : {3, 9, 14, 24}) {
    Process process(folder_, training("killed", flags));
    process.wait_for(folder_ / "killed/metrics.jsonl", line * step);
    process.signal(SIGKILL);
    landed += process.finish().status == -SIGKILL ? 1 : 0;
  }
  EXPECT_GT(landed, 0);
  train("killed", flags);
  EXPECT_EQ(metric("killed"), metric("whole"));
  for (const char* file : {"adapter.safetensors", "optimizer.safetensors", "adapter.json"})
    EXPECT_TRUE(read_file(checkpoint("killed", 40) / file) == read_file(checkpoint("whole", 40) / file)) << file;
}

TEST_P(Lora, RecomputationChangesNoBitAndSavesMemory) {
  train("base", here(model_flags("llama") + "--steps 2"));
  const std::string flags = here(model_flags("llama") + kTuning + "--init base --precision bf16 --quantize nf4 ");
  train("kept", flags + "--recompute none");
  train("remade", flags + "--recompute full");
  EXPECT_EQ(metric("kept"), metric("remade"));
  EXPECT_NEAR(loss_of("kept", "bf16"), metric("kept", "val_loss").back(), 5e-3);

  const auto bytes = [&](const std::string& level) -> double {
    return run_json(
        "train --dry-run --device cuda --memory-limit 80GiB --model llama --layers 8 --width 512 --seq 4096 --batch 16 "
        "--lora 8 --micro-batch 16 --lora-dropout 0.1 --recompute " +
        level)["device_bytes"];
  };
  EXPECT_LT(bytes("full"), 0.4 * bytes("none"));
}

LMSMITH_ON_EACH_DEVICE(Lora);

TEST_F(Commands, AnAdapterRefusesABaseThatHasChangedAndFollowsOneThatHasMoved) {
  train("a", "--steps 2");
  train("b", "--steps 3");
  run("export a --format hf --out base");
  train("tuned", "--init base --lora 2 --stop-after 5");
  train("unbroken", "--init base --lora 2");
  EXPECT_THAT(run("export tuned --format hf --out base --force", 2).err, HasSubstr("base"));

  fs::rename(folder_ / "base", folder_ / "moved");
  EXPECT_THAT(run("generate tuned --prompt a", 2).err, AllOf(HasSubstr("not there"), HasSubstr("--base")));
  run("export b --format hf --out base");
  for (const char* command : {"generate tuned --prompt a", "export tuned --format peft --out x",
                              "export tuned --format gguf --out x", "train --out tuned"}) {
    EXPECT_THAT(run(command, 2).err, AllOf(HasSubstr("has changed"), HasSubstr("--base"))) << command;
  }
  EXPECT_FALSE(fs::exists(folder_ / "x"));

  run("generate tuned --base a --prompt a --max-tokens 1");
  run("train --out tuned --base moved --stop-after 9");
  run("train --out tuned");
  EXPECT_EQ(metric("tuned"), metric("unbroken"));
}

TEST_F(Commands, AnAdapterIsAModelToStartFrom) {
  folder_.write("held.txt", made_up_text(7000).substr(6000));
  train("base", "--steps 2");
  train("first", "--init base --lora 2 --lr 0.01 --val held.txt");
  run("export first --format peft --out adapter");
  for (const std::string flags : {"--lora 3", "--opt adamw"}) {
    train(flags.substr(2, 3), "--init adapter --base base --val held.txt --stop-after 2 " + flags);
    run("train --out " + flags.substr(2, 3));
    EXPECT_NEAR(metric(flags.substr(2, 3), "initial_val_loss").at(0), metric("first", "val_loss").back(), 1e-4);
  }

  Json config = read_json(folder_ / "adapter/adapter_config.json");
  config["base_model_name_or_path"] = "adapter";
  folder_.write("adapter/adapter_config.json", config.dump());
  EXPECT_THAT(run("generate adapter --prompt a", 2).err, HasSubstr("under itself"));
}

// Rounding to nearest would give back the base.
TEST_F(Commands, AnAdapterTooSlightForBf16SurvivesAnExportInIt) {
  train("a", "--steps 2");
  run("export a --format hf --dtype bf16 --out base");
  train("tuned", "--init base --lora 2 --lr 2e-6");
  run("export tuned --format hf --dtype bf16 --out merged");
  const auto matrix = [&](const char* name) {
    const Model model = load_model((folder_ / name).string());
    const Parameter parameter = parameters_of(model.config).find("blk.0.ffn_up.weight");
    std::vector<float> values(parameter.size());
    model.weights(parameter, values.data());
    return values;
  };
  const std::vector<float> base = matrix("base"), exact = matrix("tuned"), rounded = matrix("merged");
  double kept = 0, whole = 0;
  for (size_t i = 0; i < base.size(); ++i) {
    kept += (rounded[i] - base[i]) * (exact[i] - base[i]);
    whole += std::pow(exact[i] - base[i], 2);
  }
  EXPECT_NEAR(kept / whole, 1, 0.35);
}

TEST_F(Commands, TurnMarkersThatTheBaseNeverLearntTrainSoThatRepliesEnd) {
  const std::string chatml =
      "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
      "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
  folder_.write("chatml.jinja", chatml);
  folder_.write("chats.jsonl",
                R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "the"}]})");
  const Tokenizer tokenizer = small_bpe().with_added_tokens({"<|im_start|>", "<|im_end|>"});
  const ModelConfig config = completed({.family = "llama", .layers = 1, .width = 32, .vocab = 320, .context = 64});
  const auto save = [&](const char* name, const Tokenizer& own, bool distinct) {
    fs::create_directory(folder_ / name);
    save_model(folder_ / name, {config, own, [&](const Parameter& p, float* values) {
                                  initial_weights(0)(p, values);
                                  if (p.rows == config.vocab && !distinct)
                                    std::fill(values + 300 * p.cols, values + p.size(), 0.01F);
                                }});
  };
  save("plain", tokenizer, true);
  save("alike", tokenizer.with_chat_template(chatml), false);
  save("chatty", tokenizer.with_chat_template(chatml), true);
  for (const std::string base : {"alike", "chatty"})
    folder_.write(base + "/generation_config.json", R"({"eos_token_id": 301})");
  for (const std::string base : {"plain", "alike", "chatty"}) {
    run(
        fmt::format("train --init {0} --data chats.jsonl --chat-template chatml.jinja --lora 4 --lr 0.02 --steps 60 "
                    "--val-fraction 0 --sample-every 0 --threads 1 --out {0}-tuned",
                    base));
    const SafetensorsReader adapter(checkpoint(base + "-tuned", 60) / "adapter.safetensors");
    EXPECT_EQ(adapter.has("output.weight.rows"), base != "chatty") << base;
    if (base == "chatty") continue;
    EXPECT_EQ(run_json("generate " + base + "-tuned --chat --prompt a --temperature 0 --max-tokens 9")["text"], "the");
  }
}

TEST_F(Commands, AdaptersAndNewRowsTrainAlikeHoweverRanksShareThem) {
  fs::create_directory(folder_ / "base");
  const ModelConfig config = completed({.family = "llama", .layers = 2, .width = 32, .vocab = 300, .context = 32});
  save_model(folder_ / "base", {config, small_bpe(), initial_weights(0)});
  folder_.write("marked.txt", made_up_text(900) + "<new> the <new>" + made_up_text(900));
  const auto tune = [&](const std::string& out, const std::string& flags) {
    run(fmt::format(
        "train --init base --data marked.txt --add-tokens <new> --allow-special --lora 2 "
        "--quantize nf4 --lr 0.02 --batch 4 --steps 12 --threads 1 --device cpu --precision fp32 --out {} {}",
        out, flags));
  };
  tune("alone", "");
  for (const std::string stage : {"1", "3"}) {
    tune(stage, "--gpus 2 --stop-after 5 --zero " + stage);
    tune(stage, "");
    expect_close(stage, "alone", 1e-4);
  }
}

TEST_F(Commands, LoraRefusesWhatMakesNoSense) {
  train("base", "--steps 1");
  const std::pair<const char*, const char*> cases[] = {
      {"--lora 4", "--init"},
      {"--init base --quantize nf4", "--lora"},
      {"--init base --lora-alpha 8", "--lora-alpha"},
      {"--init base --lora 4 --quantize int8", "nf4"},
      {"--init base --lora 4 --lora-targets q_proj", "c_attn c_fc c_proj"},
      {"--init base --lora 4 --ternary", "ternary"},
      {"--init base --lora 4 --freeze blk.*", "no layer"},
      {"--init base --base base", "whole model"}};
  for (const auto& [flags, named] : cases) EXPECT_THAT(train("a", flags, 2).err, HasSubstr(named)) << flags;
  EXPECT_THAT(run("export base --format peft --out a", 2).err, HasSubstr("--lora"));
  EXPECT_FALSE(fs::exists(folder_ / "a"));
  train("a", "--init base --lora 4 --stop-after 1");
  EXPECT_THAT(train("a", "--lora 8", 2).err, HasSubstr("--lora 4, not --lora 8"));
}

TEST_F(Commands, ARunThatCannotFitIsToldWhatAdaptersWouldNeed) {
  const std::string plan = "train --dry-run --device cuda --model llama --layers 2 --width 2048 --memory-limit 700MiB";
  EXPECT_THAT(
      run(plan, 2).err,
      ContainsRegex("--lora 16 needs [0-9.]+ .iB with [0-9.]+ .iB on the host.*--quantize nf4 needs [0-9.]+ .iB"));
}

}  // namespace
}  // namespace lmsmith
