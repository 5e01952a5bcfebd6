// What the rows of the conformance table are made of: small programs, and ways to vary one.
#pragma once

#include <array>

#include "backends/conformance/trial.h"
#include "models/lora.h"
#include "ops/attention.h"
#include "ops/matmul.h"
#include "optim/optimizer.h"

namespace lmsmith::cases {

Case for_gpu(Case test);
Case in_bf16(Case test);
Case packed(Case test, const std::vector<int64_t>& lengths);

// `count` sequences: these, spread evenly, and empty ones.
std::vector<int64_t> among_empty(const std::vector<int64_t>& lengths, size_t count);

Case freezing(Case test, const std::vector<std::string>& patterns);
Case decoding(Case test, int64_t calls = 2);
Case embedding(int64_t sequences, int64_t length, int64_t vocab, int64_t width, bool positions);
Case product(int64_t rows, int64_t inputs, int64_t outputs, bool bias);

// Only a product that fills the GPU goes to our own kernel without an activation.
Case residual_product(int64_t rows, int64_t inputs, int64_t outputs);

Case normalisation(bool centred, bool gain, int64_t rows, int64_t width);
Case activation(Activation kind, int64_t rows, int64_t width);
Case regrouping(int64_t rows, std::array<int64_t, 3> widths);

// Two residual blocks, which invite every fusion.
Case feed_forward(Activation kind, int64_t rows, int64_t width, int64_t hidden);

// The kernels that make a short pass's weight gradients also sum their squares.
Case with_gradient_norm(Case test);

// Between products that fill the GPU, whose epilogues take it in both directions.
Case norm_between_products(bool centred, int64_t rows, int64_t width);

// A block as decoding's fusions see it. Its input differs from call to call.
Case decoder_block(int64_t sequences, int64_t length, Heads heads, Activation kind = Activation::swiglu,
                   int64_t width = 40);

Case attention_case(int64_t sequences, int64_t length, Heads heads);

// Scores so far apart that a row's highest leaps from one tile of keys to the next.
Case sharp_attention(int64_t length, Heads heads);

// Between products, which want its results' column sums and FP8 copies.
Case attention_layer(int64_t sequences, int64_t length, Heads heads);

Case rope(int64_t sequences, int64_t length, Heads heads, bool normalised, bool gains);

// Between its neighbours, which invite its gradient to be made in place, with the bias's and as FP8 copies.
Case projected_rope(int64_t sequences, int64_t length, Heads heads, bool normalised, bool bias);

Case shifting(int64_t sequences, int64_t length, int64_t width, int64_t mixes);

// As in a block, so that the norm and the residual's gradient are fused with the shift.
Case normed_shifting(bool centred, int64_t sequences, int64_t length, int64_t width, int64_t mixes);

// RWKV's thin products, of which the last reads a mix that has another reader too.
Case shifted_products(int64_t sequences, int64_t length, int64_t width);

// `decay` and `rate` are the centres of their biases. Keys that repeat, as in a run of one byte, and are removed at the
// full rate make a chunk's triangular system as hard as it gets.
Case recurrence(int64_t sequences, int64_t length, int64_t heads, bool blends, double decay, bool repeats = false);

Case sparse_attention_case(int64_t sequences, int64_t length, int64_t heads);
Case quantising(int64_t rows, int64_t width);

// These four invite the fusions of a ternary model.
Case quantising(Activation kind, int64_t rows, int64_t width);
Case quantising_product(int64_t rows, int64_t width, int64_t hidden);
Case quantising_norm(bool centred, int64_t rows, int64_t width);
Case quantising_shift(int64_t sequences, int64_t length, int64_t width);

Case head(int64_t rows, int64_t width, int64_t chunk, LossShape shape, Mode mode = Mode::train);
Case preferences(const std::vector<int64_t>& lengths);

// An input's gradient is the same bits on every back end, which leaves the optimizer as the only difference.
Case optimizer(OptimizerKind kind, int64_t rows, int64_t cols, double slack);

// With no clipping, so that the gradients, and then the weights and their ternary view, are the same bits.
Case exact_sr4(int64_t rows, int64_t cols);

Case whole_model(const ModelConfig& shape, int64_t sequences, int64_t length);

// A merged layer, with pairs for those parts of its outputs.
Case adapted_layer(int64_t rows, int64_t inputs, int64_t outputs, const LoraConfig& lora,
                   const std::vector<Range>& parts);

// Every matrix gets a pair that is not merged. Only those and the inputs train.
Case with_pairs(Case test, int64_t rank, double dropout = 0);

// The pairs start away from zero, so that they count. A table starts with the values of its trained rows.
Case adapted_model(ModelConfig config, int64_t length, LoraConfig lora, const std::vector<std::string>& targets,
                   bool merged);

}  // namespace lmsmith::cases
