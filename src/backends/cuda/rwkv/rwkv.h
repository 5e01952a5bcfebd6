// The kernels of RWKV and of low-bit training, each in the file of its name.
#pragma once

#include "backends/cuda/context.h"

namespace lmsmith::cuda {

void add_folded_mixes_kernels(Kernels& kernels);
void add_low_bit_kernels(Kernels& kernels);
void add_sparse_attention_kernels(Kernels& kernels);
void add_token_shift_kernels(Kernels& kernels);
void add_wkv_backward_kernels(Kernels& kernels);
void add_wkv_forward_kernels(Kernels& kernels);

namespace hopper {
void add_low_rank_kernels(Kernels& kernels);
void add_matmul_quantise_kernels(Kernels& kernels);
}  // namespace hopper

}  // namespace lmsmith::cuda
