// The conformance table. A new op or shape is one row.
#include "backends/conformance/builders.h"

namespace lmsmith {
namespace {

std::vector<Case> make_cases() {
  using namespace cases;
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
      for_gpu(norm_between_products(true, 288, 6400)),   // one set of peers, whose last two tiles are short
      for_gpu(norm_between_products(true, 5408, 1600)),  // peers take such tiles in turn, and add to the same sums
      for_gpu(norm_between_products(false, 16800, 384)),
      for_gpu(norm_between_products(false, 5632, 1088)),  // more than four peers, and one short tile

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
      for_gpu(feed_forward(gelu, 36128, 16, 64)),            // more tiles than twice the multiprocessors
      for_gpu(in_bf16(feed_forward(gelu, 5152, 16, 1216))),  // a consumer has short tiles and whole ones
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
      // These three are large enough for the product's epilogue to take the dots.
      for_gpu(packed(attention_layer(8, 208, {4, 2, 64}), {208, 1, 150, 208, 0, 65, 208, 200})),
      for_gpu(attention_layer(3, 176, {4, 2, 128})),
      for_gpu(attention_layer(3, 99, {3, 1, 256})),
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
      with_pairs(for_gpu(attention_layer(3, 176, {4, 2, 128})), 16),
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
  static const std::vector<Case> table = make_cases();
  return table;
}

}  // namespace lmsmith
