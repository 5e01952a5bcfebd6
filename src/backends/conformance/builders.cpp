#include "backends/conformance/builders.h"

#include <fmt/format.h>

#include <cmath>
#include <cstddef>

#include "core/portable.h"
#include "ir/step_state.h"
#include "ops/columns.h"
#include "ops/embed.h"
#include "ops/norm.h"
#include "ops/preference.h"
#include "ops/rwkv.h"
#include "ops/sparse_attention.h"
#include "ops/ternary.h"

namespace lmsmith::cases {

constexpr float kEpsilon = 1e-5F;
constexpr std::array kActivationNames{"none", "gelu", "relu2", "swiglu", "tanh", "sigmoid", "exact gelu", "geglu"};

Case for_gpu(Case test) {
  test.for_gpu = true;
  return test;
}

Case in_bf16(Case test) {
  test.only_bf16 = true;
  return test;
}

Case packed(Case test, const std::vector<int64_t>& lengths) {
  std::vector<int64_t> shown = lengths;
  std::erase(shown, 0);
  test.name = fmt::format("packed as {}, {}", fmt::join(shown, "+"), test.name);
  test.lengths = lengths;
  return test;
}

std::vector<int64_t> among_empty(const std::vector<int64_t>& lengths, size_t count) {
  std::vector<int64_t> all(count);
  for (size_t i = 0; i < lengths.size(); ++i) all[i * count / lengths.size()] = lengths[i];
  return all;
}

Case freezing(Case test, const std::vector<std::string>& patterns) {
  test.name = fmt::format("{}, freezing {}", test.name, fmt::join(patterns, " "));
  test.frozen = patterns;
  return test;
}

Case decoding(Case test, int64_t calls) {
  test.name = fmt::format("decoding {}, {} calls", test.name, calls);
  test.calls = calls;
  test.mode = Mode::decode;
  test.fp8 = false;
  return test;
}

Case embedding(int64_t sequences, int64_t length, int64_t vocab, int64_t width, bool positions) {
  const auto record = [=](Trial& t) {
    const Tensor table = t.weight(vocab, width);
    t.output(embed(t, table, positions ? t.weight(2 * length, width) : Tensor{}));
  };
  return {fmt::format("embed {}x{} of {}x{}", sequences, length, vocab, width), sequences, length, record, vocab};
}

Case product(int64_t rows, int64_t inputs, int64_t outputs, bool bias) {
  const auto record = [=](Trial& t) {
    const Tensor x = t.input(inputs);
    const Tensor weight = t.weight(outputs, inputs);
    t.output(linear(t, x, weight, bias ? t.vector(outputs) : Tensor{}));
  };
  return {
      .name = fmt::format("linear {}x{} to {}", rows, inputs, outputs), .length = rows, .record = record, .fp8 = true};
}

Case residual_product(int64_t rows, int64_t inputs, int64_t outputs) {
  const auto record = [=](Trial& t) {
    const Tensor x = t.input(inputs);
    const Tensor residual = linear(t, x, t.weight(outputs, inputs));
    const Tensor weight = t.weight(outputs, inputs);
    t.output(add(t, residual, linear(t, x, weight, t.vector(outputs))));
  };
  return {.name = fmt::format("linear {}x{} to {} with a residual", rows, inputs, outputs),
          .length = rows,
          .record = record,
          .fp8 = true};
}

Case normalisation(bool centred, bool gain, int64_t rows, int64_t width) {
  const auto record = [=](Trial& t) {
    const Tensor x = t.input(width);
    const Tensor g = gain ? t.vector(width, 1) : Tensor{};
    t.output(centred ? layer_norm(t, x, g, t.vector(width), kEpsilon) : rms_norm(t, x, g, kEpsilon));
  };
  return {fmt::format("{} norm {}x{}", centred ? "layer" : "rms", rows, width), 1, rows, record};
}

Case activation(Activation kind, int64_t rows, int64_t width) {
  return {fmt::format("{} {}x{}", kActivationNames.at(static_cast<size_t>(kind)), rows, width), 1, rows,
          [=](Trial& t) { t.output(activate(t, kind, t.input(width, 2))); }};
}

Case regrouping(int64_t rows, std::array<int64_t, 3> widths) {
  const auto record = [=](Trial& t) {
    const auto [a, b, c] = split_columns(t, t.input(widths[0] + widths[1] + widths[2]), widths);
    t.output(concat_columns(t, {c, scale(t, a, 2.5F), b}));
  };
  return {fmt::format("split, scale and concat {}x({})", rows, fmt::join(widths, "+")), 1, rows, record};
}

Case feed_forward(Activation kind, int64_t rows, int64_t width, int64_t hidden) {
  const auto record = [=](Trial& t) {
    const auto bias = [&](int64_t size) { return kind == Activation::gelu ? t.vector(size) : Tensor{}; };
    Tensor x = t.input(width);
    for (int block = 0; block < 2; ++block) {
      const Tensor gain = t.vector(width, 1);
      const Tensor normal = layer_norm(t, x, gain, t.vector(width), kEpsilon);
      const Tensor up = t.weight(hidden, width);
      const Tensor active = activate(t, kind, linear(t, normal, up, bias(hidden)));
      const Tensor down = t.weight(width, active.cols);
      x = add(t, x, linear(t, active, down, bias(width)));
    }
    t.output(x);
  };
  const char* name = kActivationNames.at(static_cast<size_t>(kind));
  return {.name = fmt::format("feed-forward {} {}x{} via {}", name, rows, width, hidden),
          .length = rows,
          .record = record,
          .fp8 = true};
}

Case with_gradient_norm(Case test) {
  test.name += ", with the gradient's norm";
  test.update = [](Recorder& r) {
    record_clip(r, {});
    Trial(r).result("sum of squares", r.pass().result.slice(offsetof(StepResult, square_sum) / sizeof(float), 1));
  };
  test.fp8 = false;
  test.only_bf16 = true;
  return test;
}

Case norm_between_products(bool centred, int64_t rows, int64_t width) {
  constexpr int64_t kNarrow = 16;
  const auto record = [=](Trial& t) {
    const auto bias = [&] { return centred ? t.vector(width, 0.5) : Tensor{}; };
    const Tensor narrow = t.input(kNarrow);
    const Tensor stream = t.input(width);
    const Tensor up = t.weight(width, kNarrow);
    const Tensor x = add(t, stream, linear(t, narrow, up, bias()));
    const Tensor gain = t.vector(width, 1);
    const Tensor normal = centred ? layer_norm(t, x, gain, bias(), kEpsilon) : rms_norm(t, x, gain, kEpsilon);
    const Tensor first = linear(t, normal, t.weight(kNarrow, width));
    t.output(centred ? concat_columns(t, {first, x, narrow}) : first);
  };
  return {.name = fmt::format("{} norm {}x{} between products", centred ? "layer" : "rms", rows, width),
          .length = rows,
          .record = record,
          .fp8 = true,
          .only_bf16 = true};
}

Case decoder_block(int64_t sequences, int64_t length, Heads heads, Activation kind, int64_t width) {
  constexpr int64_t kVocab = 200;
  const auto record = [=](Trial& t) {
    const auto normed_linear = [&](const Tensor& x, int64_t outputs) {
      const Tensor normal = rms_norm(t, x, t.vector(width, 1), kEpsilon);
      const Tensor weight = t.weight(outputs, width);
      return linear(t, normal, weight, t.vector(outputs));
    };
    const Tensor x = embed(t, t.weight(kVocab, width));
    const HeadNorm norm{true, kEpsilon, t.vector(heads.size, 1.5), t.vector(heads.size, 1)};
    const Tensor qkv = rotary(t, normed_linear(x, heads.columns()), heads, rope_frequencies(100, heads.size), norm);
    const Tensor mixed = attention(t, qkv, heads);
    t.result("attention", mixed);
    const Tensor y = add(t, x, linear(t, mixed, t.weight(width, mixed.cols)));
    t.output(activate(t, kind, normed_linear(y, 42)));
  };
  return {fmt::format("block {}x{} of {} heads {}/{}x{} window {} {}", sequences, length, width, heads.queries,
                      heads.keys, heads.size, heads.window, kActivationNames.at(static_cast<size_t>(kind))),
          sequences, length, record, kVocab};
}

Case attention_case(int64_t sequences, int64_t length, Heads heads) {
  return {.name = fmt::format("attention {}x{} heads {}/{}x{}{}", sequences, length, heads.queries, heads.keys,
                              heads.size, heads.window > 0 ? fmt::format(", window {}", heads.window) : ""),
          .sequences = sequences,
          .length = length,
          .record = [=](Trial& t) { t.output(attention(t, t.input(heads.columns()), heads)); },
          .twin = true};
}

Case sharp_attention(int64_t length, Heads heads) {
  Case test = attention_case(1, length, heads);
  test.name = "sharp " + test.name;
  test.record = [=](Trial& t) { t.output(attention(t, t.input(heads.columns(), 2.5), heads)); };
  return test;
}

Case attention_layer(int64_t sequences, int64_t length, Heads heads) {
  constexpr int64_t kWidth = 32;
  const auto record = [=](Trial& t) {
    const Tensor x = t.input(kWidth);
    const Tensor weight = t.weight(heads.columns(), kWidth);
    const Tensor mixed = attention(t, linear(t, x, weight, t.vector(heads.columns())), heads);
    t.output(linear(t, mixed, t.weight(kWidth, mixed.cols)));
  };
  return {.name = "layer of " + attention_case(sequences, length, heads).name,
          .sequences = sequences,
          .length = length,
          .record = record,
          .fp8 = true};
}

Case rope(int64_t sequences, int64_t length, Heads heads, bool normalised, bool gains) {
  const auto record = [=](Trial& t) {
    HeadNorm norm{normalised, kEpsilon};
    if (gains) norm = {true, kEpsilon, t.vector(heads.size, 1), t.vector(heads.size, 1)};
    t.output(rotary(t, t.input(heads.columns()), heads, rope_frequencies(100, heads.size), norm));
  };
  return {fmt::format("rotary {}x{} heads {}/{}x{}", sequences, length, heads.queries, heads.keys, heads.size),
          sequences, length, record};
}

Case projected_rope(int64_t sequences, int64_t length, Heads heads, bool normalised, bool bias) {
  const auto record = [=](Trial& t) {
    const Tensor x = t.input(32);
    const Tensor weight = t.weight(heads.columns(), x.cols);
    const Tensor qkv = linear(t, x, weight, bias ? t.vector(heads.columns()) : Tensor{});
    HeadNorm norm;
    if (normalised) norm = {true, kEpsilon, t.vector(heads.size, 1), t.vector(heads.size, 1)};
    const Tensor turned = rotary(t, qkv, heads, rope_frequencies(100, heads.size), norm);
    t.output(activate(t, Activation::tanh, turned));
  };
  return {.name = fmt::format("projected rotary {}x{} heads {}/{}x{}{}{}", sequences, length, heads.queries, heads.keys,
                              heads.size, normalised ? ", normalised" : "", bias ? ", biased" : ""),
          .sequences = sequences,
          .length = length,
          .record = record,
          .fp8 = true};
}

Case shifting(int64_t sequences, int64_t length, int64_t width, int64_t mixes) {
  const auto record = [=](Trial& t) {
    const Tensor x = t.input(width);
    const Mixed mixed = token_shift(t, x, t.vector(mixes * width, 0.5).reshape(mixes, width));
    Tensor sum = mixed[0];
    for (int64_t m = 1; m < mixes; ++m) sum = add(t, activate(t, Activation::tanh, sum), mixed.at(m));
    t.output(sum);
  };
  return {fmt::format("token shift {}x{}x{} into {}", sequences, length, width, mixes), sequences, length, record};
}

Case normed_shifting(bool centred, int64_t sequences, int64_t length, int64_t width, int64_t mixes) {
  const auto record = [=](Trial& t) {
    const Tensor x = t.input(width);
    const Tensor normal =
        centred ? layer_norm(t, x, t.vector(width, 1), t.vector(width, 0.5), kEpsilon) : rms_norm(t, x, {}, kEpsilon);
    const Mixed mixed = token_shift(t, normal, t.vector(mixes * width, 0.5).reshape(mixes, width));
    Tensor sum = mixed[0];
    for (int64_t m = 1; m < mixes; ++m) sum = add(t, activate(t, Activation::tanh, sum), mixed.at(m));
    t.output(add(t, x, sum));
  };
  return {fmt::format("token shift {}x{}x{} into {} after {} norm", sequences, length, width, mixes,
                      centred ? "a layer" : "an rms"),
          sequences, length, record};
}

Case shifted_products(int64_t sequences, int64_t length, int64_t width) {
  const auto record = [=](Trial& t) {
    const Mixed mixed = token_shift(t, t.input(width), t.vector(kMostMixes * width, 0.5).reshape(kMostMixes, width));
    Tensor sum = add(t, add(t, mixed[0], activate(t, Activation::tanh, mixed[2])), mixed[3]);
    for (const auto& [mix, rank, between] : {std::tuple{1, 8, Activation::tanh},
                                             {4, 40, Activation::none},
                                             {5, 72, Activation::sigmoid},
                                             {3, 16, Activation::none}}) {
      Tensor narrow = t.recorder().temporary(t.rows(), rank);
      t.recorder().emit(Matmul{
          .a = mixed.at(mix), .b = t.weight(rank, width), .out = narrow, .transpose_b = true, .full_precision = true});
      if (between != Activation::none) narrow = activate(t, between, narrow);
      sum = add(t, sum, linear(t, narrow, t.weight(width, rank)));
    }
    t.output(sum);
  };
  return {fmt::format("token shift {}x{}x{} into thin products", sequences, length, width), sequences, length, record};
}

Case recurrence(int64_t sequences, int64_t length, int64_t heads, bool blends, double decay, bool repeats) {
  const auto record = [=](Trial& t) {
    using namespace wkv;
    const int64_t width = heads * kHead;
    Inputs in;
    Vectors vectors;
    for (int i = 0; i < (blends ? kInputs : kBlend); ++i) in.at(i) = t.input(width);
    if (repeats)
      in[kKey] = linear(t, in[kKey], t.parameter(width, width, Role::matrix, Init::normal(1e-3)), t.vector(width, 1));
    const std::array<double, kVectors> centres{decay, repeats ? 6.0 : 0.0, 0, 1, 1, 0, 1, 0};
    for (int i = 0; i < kVectors; ++i) {
      if (blends || i != kBlendBias) vectors.at(i) = t.vector(width, centres.at(i));
    }
    t.output(wkv7(t, in, vectors));
  };
  const std::string name =
      fmt::format("wkv7 {}x{} heads {} decay {}{}", sequences, length, heads, decay, repeats ? ", repeated keys" : "");
  return {.name = name, .sequences = sequences, .length = length, .record = record, .slack = 3, .twin = true};
}

Case sparse_attention_case(int64_t sequences, int64_t length, int64_t heads) {
  const bool chooses = length > sparse::kBudget * sparse::kChunk;
  return {fmt::format("sparse attention {}x{} heads {}{}", sequences, length, heads, chooses ? ", stepwise" : ""),
          sequences, length, [=](Trial& t) { t.output(sparse_attention(t, t.input(3 * heads * sparse::kHead))); }};
}

Case quantising(int64_t rows, int64_t width) {
  return {fmt::format("quantise rows {}x{}, stepwise", rows, width), 1, rows,
          [=](Trial& t) { t.output(quantise_rows(t, t.input(width))); }};
}

Case quantising(Activation kind, int64_t rows, int64_t width) {
  return {
      .name = fmt::format("quantise {} {}x{}, stepwise", kActivationNames.at(static_cast<size_t>(kind)), rows, width),
      .length = rows,
      .record = [=](Trial& t) { t.output(quantise_rows(t, activate(t, kind, t.input(width)))); }};
}

Case quantising_product(int64_t rows, int64_t width, int64_t hidden) {
  const auto record = [=](Trial& t) {
    const Tensor x = t.input(width);
    const Tensor rounded = quantise_rows(t, activate(t, Activation::relu2, linear(t, x, t.weight(hidden, width))));
    t.output(linear(t, rounded, t.weight(width, hidden)));
  };
  return {.name = fmt::format("quantise relu2 {}x{} via {}, stepwise", rows, width, hidden),
          .length = rows,
          .record = record,
          .only_bf16 = true};
}

Case quantising_norm(bool centred, int64_t rows, int64_t width) {
  const auto record = [=](Trial& t) {
    const Tensor x = t.input(width);
    const Tensor gain = centred ? t.vector(width, 1) : Tensor{};
    t.output(
        quantise_rows(t, centred ? layer_norm(t, x, gain, t.vector(width), kEpsilon) : rms_norm(t, x, gain, kEpsilon)));
  };
  return {fmt::format("quantise {} norm {}x{}, stepwise", centred ? "layer" : "rms", rows, width), 1, rows, record};
}

Case quantising_shift(int64_t sequences, int64_t length, int64_t width) {
  const auto record = [=](Trial& t) {
    const Tensor x = t.input(width);
    const Mixed mixed = token_shift(t, x, t.vector(3 * width, 0.5).reshape(3, width));
    const Tensor first = quantise_rows(t, mixed[0]);
    const Tensor last = quantise_rows(t, mixed[2]);
    t.output(add(t, add(t, first, mixed[1]), add(t, activate(t, Activation::tanh, last), mixed[2])));
  };
  return {fmt::format("quantise token shift {}x{}x{}, stepwise", sequences, length, width), sequences, length, record};
}

Case head(int64_t rows, int64_t width, int64_t chunk, LossShape shape, Mode mode) {
  const auto record = [=](Trial& t) {
    const Tensor hidden = t.input(width, 2);
    t.loss({hidden, t.weight(shape.vocab, width, round_up(shape.vocab, 128) - shape.vocab), shape}, chunk);
  };
  const std::string name =
      fmt::format("head {}x{} to {}{}{}", rows, width, shape.vocab, shape.soft_cap > 0 ? ", capped" : "",
                  shape.max_logit_penalty > 0 ? ", penalised" : "");
  return {
      .name = name, .length = rows, .record = record, .vocab = shape.vocab, .mode = mode, .fp8 = mode == Mode::train};
}

Case preferences(const std::vector<int64_t>& lengths) {
  const auto record = [pairs = ceil_div(std::ssize(lengths), 2)](Trial& t) {
    Recorder& r = t.recorder();
    const Tensor losses = r.temporary(t.rows(), 1, DType::f32);
    r.emit(Convert{.in = t.input(1, 2), .out = {losses}});
    const auto gap = [](int64_t pair, int64_t /*col*/) { return static_cast<double>(pair % 3 * 20 - 20); };
    const Preference op = record_preference(r, losses, r.constant("gaps", pairs, 1, gap), 0.25F);
    t.result("weights", op.weights);
    t.result("terms", op.terms);
  };
  return packed({.name = "preferences",
                 .sequences = std::ssize(lengths),
                 .length = std::ranges::max(lengths),
                 .record = record,
                 .mode = Mode::evaluate},
                lengths);
}

Case optimizer(OptimizerKind kind, int64_t rows, int64_t cols, double slack) {
  const auto record = [=](Trial& t) {
    const Tensor first = copy(t, t.weight(rows, cols));
    const Tensor second = activate(t, Activation::tanh, copy(t, t.weight(rows, cols)));
    t.output(add(t, add(t, first, second), t.input(cols)));
  };
  const auto update = [=](Recorder& r) {
    const OptimizerConfig config{.kind = kind, .epsilon = 1e-3, .weight_decay = 0.1};
    record_clip(r, config);
    for (const OptimizerState& state : record_update(r, config)) Trial(r).result(state.name, state.tensor);
  };
  return {.name = fmt::format("{} {}x{}", name_of(kind), rows, cols),
          .length = rows,
          .record = record,
          .update = update,
          .slack = slack};
}

Case exact_sr4(int64_t rows, int64_t cols) {
  const auto record = [=](Trial& t) { t.output(copy(t, t.weight(rows, cols))); };
  const auto update = [=](Recorder& r) {
    const OptimizerConfig config{.kind = OptimizerKind::sr4, .weight_decay = 0.1, .clip = 0};
    record_clip(r, config);
    record_update(r, config);
    const Tensor view = r.temporary(rows, cols);
    r.emit(Ternarise{r.parameters().master.view(0, rows, cols), view});
    Trial(r).result("ternary view", view);
  };
  return {.name = fmt::format("sr4 and ternarise {}x{}", rows, cols), .record = record, .update = update, .slack = 0};
}

Case whole_model(const ModelConfig& shape, int64_t sequences, int64_t length) {
  ModelConfig config = shape;
  config.context = 2 * length;
  config = completed(config);
  const auto record = [=](Trial& t) {
    const Head head = forward(t, config);
    if (t.recorder().decoding()) return t.output(logits(t, head));
    t.loss(head, 64);
  };
  return {.name = fmt::format("model {} {}x{} width {}", config.family, sequences, length, config.width),
          .sequences = sequences,
          .length = length,
          .record = record,
          .vocab = config.vocab,
          .slack = 2,
          .fp8 = true};
}

Case adapted_layer(int64_t rows, int64_t inputs, int64_t outputs, const LoraConfig& lora,
                   const std::vector<Range>& parts) {
  const auto record = [=](Trial& t) {
    const Tensor weight = t.weight(outputs, inputs);
    t.output(linear(t, t.input(inputs), weight));
  };
  const auto adapted = [=](std::vector<Parameter> list) {
    list.front().frozen = true;
    list.front().nf4 = lora.nf4;
    give_pairs(list, 0, lora, parts);
    list.back().init = Init::normal(0.1);
    Parameters parameters(std::move(list));
    parameters.merges_adapters = true;
    return parameters;
  };
  return {
      .name = fmt::format("linear {}x{}x{}, LoRA {}{}", rows, inputs, outputs, lora.rank, lora.nf4 ? " on NF4" : ""),
      .length = rows,
      .record = record,
      .fp8 = true,
      .adapted = adapted};
}

Case with_pairs(Case test, int64_t rank, double dropout) {
  test.name += fmt::format(", LoRA {}{}, unmerged", rank, dropout > 0 ? " with dropout" : "");
  test.only_bf16 = test.for_gpu;
  test.adapted = [lora = LoraConfig{rank, 24, dropout}](std::vector<Parameter> list) {
    for (int id = 0, count = static_cast<int>(list.size()); id < count; ++id) {
      list[id].frozen = list[id].role != Role::embedding;
      if (list[id].role != Role::matrix) continue;
      give_pairs(list, id, lora, {{0, list[id].rows}});
      list.back().init = Init::normal(0.1);
    }
    return Parameters(std::move(list));
  };
  return test;
}

Case adapted_model(ModelConfig config, int64_t length, LoraConfig lora, const std::vector<std::string>& targets,
                   bool merged) {
  Case test = whole_model(config, 3, length);
  config.context = 2 * length;
  config = completed(config);
  lora.modules = target_modules(config, targets);
  test.name += fmt::format(", LoRA {}{}{}{}", lora.rank, lora.nf4 ? " on NF4" : "", merged ? ", merged" : "",
                           lora.rows.empty() ? "" : ", with rows");
  test.adapted = [=](std::vector<Parameter> list) {
    list = with_adapters(config, lora).list();
    for (Parameter& p : list) {
      if (p.low_rank) list[p.low_rank->up].init = Init::normal(0.02);
      if (!p.trained_rows) continue;
      const auto value = [cols = p.cols](int64_t id, int64_t i) {
        return 0.1 * std::sin(id * id + 3 * id * (i % cols));
      };
      p.init = Init::from([=, cols = p.cols](int64_t i) { return value(i / cols + 1, i); });
      list[p.trained_rows->values].init =
          Init::from([=, cols = p.cols, ids = p.trained_rows->ids](int64_t i) { return value(ids[i / cols] + 1, i); });
    }
    Parameters parameters(std::move(list));
    parameters.merges_adapters = merged;
    return parameters;
  };
  return test;
}

}  // namespace lmsmith::cases
