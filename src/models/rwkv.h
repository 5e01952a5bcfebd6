// What RWKV-X takes from RWKV-7, and what others need to know of the two.
#pragma once

#include "models/layers.h"

namespace lmsmith {

// Each block's result passes through `after_block(block, layer, x)`.
Head rwkv_stack(const Layers& net, const std::function<Tensor(const Layers&, int64_t, const Tensor&)>& after_block);

// `height` falls from 1 in the first block towards 0 in the last.
Tensor channel_mix(const Layers& net, const std::string& name, const Tensor& x, double height, const Init& key_init);

// RWKV-LM's ranks in place of zeros, and its heads. A shape that cannot be is an InputError.
void complete_rwkv(ModelConfig& config);

// The layers of an RWKV-X model that a sparse block follows. Its parameters have names that start with the prefix.
std::vector<int64_t> layers_before_sparse_blocks(const ModelConfig& config);
constexpr const char* kSparsePrefix = "sparse_";

}  // namespace lmsmith
