// The conformance table. A new op or shape is one row.
#include <fmt/format.h>

#include <cmath>
#include <cstddef>

#include "backends/conformance/trial.h"
#include "core/portable.h"
#include "ir/step_state.h"
#include "models/lora.h"
#include "ops/attention.h"
#include "ops/columns.h"
#include "ops/embed.h"
#include "ops/matmul.h"
#include "ops/norm.h"
#include "ops/preference.h"
#include "ops/rwkv.h"
#include "ops/sparse_attention.h"
#include "ops/ternary.h"
#include "optim/optimizer.h"

namespace lmsmith {
namespace {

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

// `count` sequences: these, spread evenly, and empty ones.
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

Case decoding(Case test, int64_t calls = 2) {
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

// Only a product that fills the GPU goes to our own kernel without an activation.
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

// Two residual blocks, which invite every fusion.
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

// The kernels that make a short pass's weight gradients also sum their squares.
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

// Between products that fill the GPU, whose epilogues take it in both directions.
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

// A block as decoding's fusions see it. Its input differs from call to call.
Case decoder_block(int64_t sequences, int64_t length, Heads heads, Activation kind = Activation::swiglu,
                   int64_t width = 40) {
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

// Scores so far apart that a row's highest leaps from one tile of keys to the next.
Case sharp_attention(int64_t length, Heads heads) {
  Case test = attention_case(1, length, heads);
  test.name = "sharp " + test.name;
  test.record = [=](Trial& t) { t.output(attention(t, t.input(heads.columns(), 2.5), heads)); };
  return test;
}

// Between products, which want its results' column sums and FP8 copies.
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

// Between its neighbours, which invite its gradient to be made in place, with the bias's and as FP8 copies.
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

// As in a block, so that the norm and the residual's gradient are fused with the shift.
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

// RWKV's thin products, of which the last reads a mix that has another reader too.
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

// `decay` and `rate` are the centres of their biases. Keys that repeat, as in a run of one byte, and are removed at the
// full rate make a chunk's triangular system as hard as it gets.
Case recurrence(int64_t sequences, int64_t length, int64_t heads, bool blends, double decay, bool repeats = false) {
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

// These three invite the fusions of a ternary model.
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
  return {.name = fmt::format("quantise relu2 {}x{} via {}", rows, width, hidden),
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

Case head(int64_t rows, int64_t width, int64_t chunk, LossShape shape, Mode mode = Mode::train) {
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

// An input's gradient is the same bits on every back end, which leaves the optimizer as the only difference.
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

// With no clipping, so that the gradients, and then the weights and their ternary view, are the same bits.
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

// A merged layer, with pairs for those parts of its outputs.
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

// Every matrix gets a pair that is not merged. Only those and the inputs train.
Case with_pairs(Case test, int64_t rank, double dropout = 0) {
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

// The pairs start away from zero, so that they count. A table starts with the values of its trained rows.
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

std::vector<Case> make_cases() {
  using enum Activation;
  const ModelConfig odd_gpt2{.family = "gpt2", .layers = 2, .width = 30, .vocab = 259, .heads = 3};
  const ModelConfig small_gpt2{.family = "gpt2", .layers = 2, .width = 64, .vocab = 100};
  const ModelConfig small_llama{
      .family = "llama", .layers = 2, .width = 64, .vocab = 100, .heads = 4, .kv_heads = 2, .qk_norm = true};
  const ModelConfig small_rwkvx{.family = "rwkvx", .layers = 2, .width = 64, .vocab = 100};
  return {
      embedding(1, 1, 1, 1, true),
      embedding(3, 7, 259, 30, true),
      embedding(4, 300, 50, 72, false),
      for_gpu(embedding(16, 512, 70000, 16, true)),
      packed(embedding(3, 7, 40, 24, true), {2, 7, 1}),
      decoding(embedding(1, 5, 40, 24, true)),

      product(1, 1, 1, true),
      product(37, 30, 90, true),
      product(48, 64, 160, false),
      product(1100, 7, 16, true),
      product(9, 545, 528, true),
      for_gpu(product(1040, 128, 272, true)),
      for_gpu(residual_product(3056, 16, 2096)),
      decoding(product(1, 200, 72, true)),
      decoding(product(5, 77, 131, true)),
      decoding(product(13, 72, 50, false)),
      decoding(product(1, 96, 75, false)),  // whole vectors, as the CPU streams them
      decoding(product(10, 160, 131, true)),

      normalisation(true, true, 3, 5),
      normalisation(true, true, 37, 768),
      normalisation(false, true, 70, 30),
      normalisation(false, false, 9, 1600),
      normalisation(true, true, 5, 9001),
      normalisation(false, false, 3, 2056),
      for_gpu(normalisation(true, true, 9000, 136)),
      for_gpu(norm_between_products(true, 12064, 768)),  // a consumer has two tiles, and the last is one warp's
      for_gpu(norm_between_products(true, 288, 6400)),   // one set of peers, whose last tile has one subtile
      for_gpu(norm_between_products(false, 16800, 384)),
      for_gpu(norm_between_products(false, 5632, 1088)),  // more than four peers, and a tile that is not whole

      activation(gelu, 37, 33),
      activation(relu2, 3, 4096),
      activation(swiglu, 19, 34),
      activation(swiglu, 130, 272),
      activation(tanh, 5, 7),
      activation(sigmoid, 8, 64),
      activation(exact_gelu, 37, 33),
      activation(geglu, 19, 34),
      activation(geglu, 30, 272),
      regrouping(7, {5, 3, 9}),
      regrouping(70, {64, 32, 32}),
      {"dropout", 3, 7, [](Trial& t) { t.output(dropout(t, t.input(9))); }},
      {"one tensor added to itself", 1, 5,
       [](Trial& t) {
         const Tensor x = t.input(24);
         t.output(add(t, x, x));
       }},

      feed_forward(gelu, 21, 30, 120),
      feed_forward(gelu, 144, 64, 208),
      feed_forward(relu2, 48, 32, 128),
      feed_forward(gelu, 100, 16, 272),
      feed_forward(swiglu, 80, 48, 96),
      for_gpu(feed_forward(swiglu, 48, 32, 80)),  // each half ends inside a run of 16 columns
      feed_forward(exact_gelu, 32, 16, 48),
      feed_forward(geglu, 32, 16, 96),
      for_gpu(feed_forward(relu2, 48, 1616, 64)),
      for_gpu(feed_forward(gelu, 160, 336, 448)),
      for_gpu(feed_forward(gelu, 36128, 16, 64)),  // more tiles than twice the multiprocessors
      for_gpu(feed_forward(swiglu, 288, 80, 896)),
      for_gpu(feed_forward(relu2, 416, 144, 320)),
      for_gpu(feed_forward(relu2, 400, 144, 400)),
      for_gpu(with_gradient_norm(feed_forward(gelu, 131, 392, 840))),  // small tiles
      for_gpu(with_gradient_norm(feed_forward(relu2, 65, 1544, 392))),
      for_gpu(with_gradient_norm(feed_forward(gelu, 65, 384, 4232))),  // too many for the narrowest
      for_gpu(with_gradient_norm(feed_forward(swiglu, 80, 384, 272))),
      for_gpu(decoding(feed_forward(gelu, 165, 384, 136))),
      for_gpu(decoding(feed_forward(gelu, 5, 48, 256))),
      for_gpu(decoding(feed_forward(swiglu, 37, 48, 256))),
      for_gpu(decoding(feed_forward(swiglu, 165, 48, 256))),

      attention_case(1, 1, {1, 1, 2}),
      attention_case(3, 7, {3, 3, 10}),
      attention_case(2, 33, {4, 2, 16}),
      attention_case(1, 257, {2, 1, 64}),
      attention_case(2, 128, {2, 2, 64}),
      attention_case(1, 70, {1, 1, 136}),
      for_gpu(attention_case(3, 1, {2, 2, 64})),
      for_gpu(attention_case(3, 193, {2, 2, 64})),
      for_gpu(attention_case(130, 63, {6, 6, 72})),  // several jobs a block
      for_gpu(attention_case(1, 641, {2, 1, 128, 200})),
      for_gpu(packed(attention_case(9, 385, {4, 2, 128}), {0, 127, 1, 1, 385, 0, 126, 129, 0})),
      for_gpu(packed(attention_layer(4, 200, {2, 2, 64}), {7, 200, 1, 64})),
      for_gpu(packed(attention_layer(4, 200, {2, 1, 96}), {131, 1, 200, 4})),
      for_gpu(attention_layer(2, 104, {2, 1, 256, 33})),
      for_gpu(sharp_attention(321, {2, 2, 64})),
      for_gpu(sharp_attention(321, {2, 1, 128})),
      for_gpu(packed(attention_case(4, 260, {3, 3, 64, 65}), {260, 1, 64, 191})),
      for_gpu(attention_case(3, 448, {3, 3, 64})),
      for_gpu(attention_case(14, 192, {4, 2, 64})),
      for_gpu(attention_case(2, 320, {6, 2, 64})),
      for_gpu(attention_case(36, 192, {4, 4, 64})),  // more jobs than twice the multiprocessors
      for_gpu(attention_case(2, 256, {4, 2, 128})),
      packed(attention_case(4, 70, {4, 2, 16}), {70, 1, 0, 33}),
      for_gpu(packed(attention_case(70, 200, {2, 1, 64}), among_empty({200, 1, 63, 129, 64}, 70))),
      packed(attention_case(3, 200, {1, 1, 16}), {3, 200, 9}),  // threads share the long one
      attention_case(2, 9, {2, 1, 10, 1}),
      attention_case(2, 150, {2, 1, 8, 5}),
      attention_case(1, 256, {2, 1, 64, 70}),
      for_gpu(attention_case(2, 384, {4, 1, 256, 128})),
      for_gpu(attention_case(2, 1, {2, 1, 128})),
      for_gpu(attention_case(2, 1, {2, 1, 256})),
      for_gpu(attention_case(1, 131, {2, 2, 100})),
      for_gpu(attention_case(1, 70, {1, 1, 264})),
      for_gpu(packed(attention_case(9, 290, {3, 1, 80, 97}), among_empty({49, 290, 1, 127}, 9))),
      for_gpu(packed(attention_case(9, 161, {2, 1, 256}), among_empty({161, 1, 17, 65}, 9))),
      for_gpu(decoding(attention_case(1, 131, {2, 1, 128}))),
      decoding(attention_case(1, 3, {2, 1, 16, 2})),
      decoding(attention_case(1, 150, {2, 1, 10, 37})),
      decoding(attention_case(1, 1, {4, 2, 64})),
      decoding(attention_case(1, 150, {3, 3, 10})),
      decoding(decoder_block(3, 1, {4, 2, 16}), 70),
      decoding(decoder_block(2, 37, {6, 2, 24, 50}, geglu), 3),
      for_gpu(decoding(decoder_block(8, 1, {4, 2, 128}, relu2, 2200), 3)),
      for_gpu(decoding(decoder_block(1, 1, {2, 1, 64}), 600)),  // more keys than one block takes
      for_gpu(decoding(decoder_block(9, 1, {18, 1, 96, 20}, exact_gelu), 35)),
      for_gpu(decoding(decoder_block(1, 100, {2, 1, 256}, gelu), 4)),

      rope(3, 7, {3, 1, 10}, false, false),
      rope(2, 33, {4, 2, 64}, true, true),
      rope(1, 9, {2, 2, 144}, true, false),
      rope(2, 5, {1, 1, 6}, true, true),
      packed(rope(3, 9, {4, 2, 64}, true, true), {4, 9, 1}),
      rope(1, 1, {2, 1, 128}, true, true),
      projected_rope(1, 16, {2, 1, 8}, true, true),
      projected_rope(2, 24, {3, 1, 48}, false, true),
      for_gpu(projected_rope(2, 72, {9, 3, 64}, false, false)),
      for_gpu(projected_rope(3, 48, {6, 3, 128}, true, false)),
      for_gpu(projected_rope(1, 80, {2, 1, 256}, true, true)),
      for_gpu(projected_rope(1, 65, {7, 1, 96}, false, true)),
      // These five are large enough for the product's epilogue to take RoPE.
      for_gpu(projected_rope(2, 200, {4, 1, 128}, true, true)),
      for_gpu(projected_rope(3, 131, {7, 3, 64}, true, false)),  // the last tile with a head has only one
      for_gpu(
          packed(projected_rope(4, 250, {10, 3, 64}, false, true), {250, 1, 66, 83})),  // a tile has keys and values
      for_gpu(projected_rope(3, 1040, {6, 3, 128}, false, false)),  // more tiles than multiprocessors
      with_pairs(for_gpu(projected_rope(2, 208, {4, 2, 128}, true, false)), 16),
      decoding(rope(1, 5, {2, 1, 16}, true, true)),

      preferences({1, 2, 1, 0, 70, 33, 0, 0, 32, 300, 5}),  // the second pair has no target

      shifting(1, 1, 64, 1),
      shifting(3, 7, 64, 6),
      shifting(2, 50, 192, 1),
      for_gpu(shifting(9, 301, 320, 6)),
      packed(shifting(4, 9, 64, 6), {1, 9, 2, 5}),
      normed_shifting(true, 2, 5, 64, 6),
      for_gpu(normed_shifting(true, 9, 301, 320, 6)),
      for_gpu(normed_shifting(false, 3, 50, 768, 1)),
      for_gpu(normed_shifting(true, 2, 9, 2048, 1)),
      for_gpu(normed_shifting(true, 2, 9, 2112, 6)),
      packed(normed_shifting(true, 4, 9, 64, 1), {1, 9, 2, 5}),
      for_gpu(shifted_products(3, 37, 192)),
      for_gpu(in_bf16(shifted_products(5, 1001, 320))),
      for_gpu(in_bf16(shifted_products(2, 9, 512))),
      for_gpu(in_bf16(shifted_products(2, 9, 576))),
      for_gpu(packed(shifted_products(4, 9, 64), {1, 9, 2, 5})),
      decoding(shifting(3, 1, 64, 6)),
      decoding(shifting(1, 37, 128, 1)),

      recurrence(1, 1, 1, false, 0),
      recurrence(2, 19, 2, true, -2),
      recurrence(1, 48, 1, false, 4),
      recurrence(1, 40, 1, true, -6, true),
      for_gpu(recurrence(3, 200, 3, true, -3)),
      for_gpu(recurrence(1, 1100, 1, true, -5)),
      packed(recurrence(3, 19, 1, true, -2), {3, 0, 19}),
      for_gpu(packed(recurrence(40, 800, 2, true, -5), among_empty({17, 800, 1, 273}, 40))),
      decoding(recurrence(3, 1, 2, true, -2)),
      decoding(recurrence(1, 21, 1, false, -2)),

      sparse_attention_case(1, 1, 1),
      sparse_attention_case(2, 70, 2),
      sparse_attention_case(1, 400, 1),
      for_gpu(sparse_attention_case(2, 700, 2)),
      for_gpu(sparse_attention_case(2, 448, 2)),
      for_gpu(sparse_attention_case(1, 2048, 1)),
      packed(sparse_attention_case(4, 330, 1), {7, 330, 0, 65}),
      for_gpu(packed(sparse_attention_case(40, 450, 2), among_empty({1, 450, 64, 321}, 40))),
      for_gpu(sparse_attention_case(1, 2200, 1)),
      decoding(sparse_attention_case(3, 1, 2)),
      decoding(sparse_attention_case(1, 200, 2)),

      quantising(5, 7),
      quantising(37, 512),
      quantising(9, 2048),
      quantising(3, 9001),
      quantising(gelu, 7, 776),
      quantising(relu2, 5, 72),
      quantising(relu2, 3, 2600),
      quantising_product(32, 16, 64),
      for_gpu(quantising_product(288, 72, 448)),
      for_gpu(quantising_product(2592, 8, 2496)),
      quantising_norm(true, 5, 776),
      quantising_norm(false, 9, 40),
      quantising_shift(3, 5, 64),
      quantising_shift(2, 3, 768),
      quantising_shift(1, 2, 2112),

      head(21, 30, 8, {.vocab = 259}),
      head(48, 32, 32, {.vocab = 256, .soft_cap = 3}),
      head(9, 16, 9, {.vocab = 100, .max_logit_penalty = 0.1F}),
      head(5, 8, 2, {.vocab = 70001}),
      head(33, 16, 16, {.vocab = 1000}, Mode::evaluate),
      packed(head(40, 30, 16, {.vocab = 259}), {40}),  // these compute only the rows that have targets
      packed(head(74, 64, 32, {.vocab = 256}), {74}),
      packed(head(9, 7, 4, {.vocab = 50}, Mode::evaluate), {9}),
      for_gpu(head(48, 16, 32, {.vocab = 50257})),
      for_gpu(head(272, 32, 272, {.vocab = 530})),  // its last tile is all padding
      for_gpu(head(304, 80, 160, {.vocab = 700, .soft_cap = 15})),

      optimizer(OptimizerKind::adamw, 37, 33, 1),
      for_gpu(optimizer(OptimizerKind::adamw, 1000, 1024, 1)),
      // The iteration multiplies rounding errors in small singular values by up to 3.4^5.
      optimizer(OptimizerKind::muon, 24, 64, 4),
      optimizer(OptimizerKind::muon, 90, 30, 4),
      exact_sr4(37, 33),
      exact_sr4(70, 67),
      for_gpu(exact_sr4(600, 512)),

      whole_model(odd_gpt2, 3, 1),
      whole_model(odd_gpt2, 3, 33),
      whole_model(small_gpt2, 2, 48),
      whole_model(small_llama, 2, 48),
      whole_model(small_rwkvx, 2, 48),
      whole_model({.family = "gemma3", .layers = 2, .width = 32, .vocab = 100, .heads = 2, .windows = {9, 0}}, 2, 16),
      whole_model({.family = "olmo2", .layers = 1, .width = 32, .vocab = 100, .heads = 2, .kv_heads = 1}, 2, 16),
      whole_model({.family = "gptneox", .layers = 1, .width = 32, .vocab = 100, .heads = 2, .rope_size = 4}, 2, 16),
      whole_model({.family = "speedrun2", .layers = 1, .width = 64, .vocab = 100}, 2, 48),
      for_gpu(whole_model(small_gpt2, 3, 192)),
      packed(whole_model(odd_gpt2, 3, 33), {7, 33, 2}),
      packed(whole_model(small_llama, 5, 48), {15, 48, 1, 0, 32}),
      packed(whole_model(small_rwkvx, 5, 48), {15, 48, 1, 0, 32}),
      freezing(whole_model(small_gpt2, 2, 64), {"token_embd*", "blk.0.*.weight", "*norm*"}),
      freezing(whole_model(small_llama, 2, 48), {"token_embd*", "blk.0.*", "*norm*", "output*"}),
      freezing(whole_model(small_llama, 1, 16), {"token_embd*", "blk.*", "*norm*"}),
      adapted_layer(1, 16, 16, {.rank = 2, .alpha = 1}, {{0, 16}}),
      adapted_layer(37, 560, 32, {.rank = 22, .alpha = 30, .nf4 = true}, {{0, 32}}),
      adapted_layer(144, 576, 16, {.rank = 16, .alpha = 32}, {{0, 16}}),
      adapted_layer(144, 16, 688, {.rank = 8, .alpha = 4, .nf4 = true}, {{16, 544}, {560, 624}, {624, 688}}),
      for_gpu(adapted_layer(400, 128, 1152, {.rank = 64, .alpha = 64, .nf4 = true}, {{0, 576}, {576, 1152}})),
      for_gpu(adapted_layer(272, 1088, 320, {.rank = 16, .alpha = 16}, {{0, 320}})),
      with_pairs(product(48, 64, 160, true), 8),
      with_pairs(product(32, 16, 48, false), 4, 0.25),
      with_pairs(feed_forward(gelu, 5, 6, 10), 3),
      with_pairs(for_gpu(product(304, 400, 16, false)), 8),
      with_pairs(for_gpu(residual_product(304, 16, 400)), 24),
      with_pairs(for_gpu(feed_forward(gelu, 160, 336, 448)), 16),
      with_pairs(for_gpu(feed_forward(swiglu, 288, 80, 512)), 72),
      with_pairs(for_gpu(feed_forward(relu2, 32, 4112, 64)), 16),  // a block holds each row of the frozen norms
      with_pairs(for_gpu(norm_between_products(false, 5632, 1088)), 8),
      adapted_model(odd_gpt2, 1, {.rank = 3, .alpha = 5, .nf4 = true}, {}, true),
      adapted_model(odd_gpt2, 11, {.rank = 40, .alpha = 40, .rows = {{"token_embd.weight", {258, 0, 1}}}}, {}, true),
      adapted_model(small_llama, 1, {.rank = 4, .alpha = 8, .dropout = 0.25}, {"q_proj", "v_proj", "down_proj"}, false),
      adapted_model(small_llama, 16, {.rank = 16, .alpha = 16, .nf4 = true}, {}, false),
      adapted_model(small_llama, 48, {.rank = 16, .alpha = 32}, {"q_proj", "v_proj", "up_proj", "o_proj"}, true),
      adapted_model(small_llama, 16, {.rank = 8, .alpha = 8, .nf4 = true, .rows = {{"output.weight", {0, 2}}}}, {},
                    true),
      adapted_model(small_rwkvx, 16, {.rank = 8, .alpha = 8}, {}, true),
      adapted_model(small_rwkvx, 16, {.rank = 16, .alpha = 8}, {"key", "output"}, false),
      decoding(whole_model(odd_gpt2, 1, 7)),
      decoding(whole_model(small_llama, 1, 1)),
      decoding(whole_model(small_rwkvx, 3, 1), 4),
  };
}

}  // namespace

const std::vector<Case>& conformance_cases() {
  static const std::vector<Case> cases = make_cases();
  return cases;
}

}  // namespace lmsmith
