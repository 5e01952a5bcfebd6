// What RWKV-X takes from RWKV-7.
#pragma once

#include "models/family.h"
#include "models/layers.h"

namespace lmsmith {

// Each block's result passes through `after_block(block, layer, x)`.
Head rwkv_stack(const Layers& net, const std::function<Tensor(const Layers&, int64_t, const Tensor&)>& after_block);

// `height` falls from 1 in the first block towards 0 in the last.
Tensor channel_mix(const Layers& net, const std::string& name, const Tensor& x, double height, const Init& key_init);

Family rwkv7_family();

}  // namespace lmsmith
