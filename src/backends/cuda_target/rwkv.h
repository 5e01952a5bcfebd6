// How the kernels of RWKV and of low-bit training are sized, and the scratch that they need.
#pragma once

#include "backends/cuda_target/target.h"
#include "ops/rwkv.h"
#include "ops/sparse_attention.h"

namespace lmsmith::cuda {

constexpr int64_t kMostTileBytes = 99 * kKiB;  // the shared memory that a block can have on every GPU from Ampere on
inline bool spills_tiles(const Abilities& abilities) { return abilities.capability < 80; }

// The pieces that each sequence is cut into, so that a few long ones still fill the GPU.
int64_t wkv_segments(const Abilities& abilities, const wkv::Layer& layer);

inline Heads heads_of(const sparse::Layer& layer) { return {layer.heads(), layer.heads(), sparse::kHead}; }

// Whether sparse attention goes to the dense wgmma kernels, with a mask.
bool hopper_takes(const Abilities& abilities, const sparse::Layer& layer);

// False and 0 for any other op.
bool rwkv_offers(const Op& fused);
int64_t rwkv_scratch_bytes(const Abilities& abilities, const Op& any);

}  // namespace lmsmith::cuda
