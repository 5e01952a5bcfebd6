// Copying a product's operands into the order in which tiles read them. An operand is `items` rows of A or columns of
// B, each `depth` long. For bf16 units a packed float is a pair of bf16, and the depth is filled up with zeros.
#pragma once

#include "backends/cpu/tile.h"

namespace lmsmith::cpu {

// The most that is packed at once. A slab of B stays in the L2 cache, which is smaller where there is no AVX-512.
constexpr int64_t kSlabDepth = 256;  // in packed floats
constexpr int64_t kSlabColumns = kLanes == 16 ? 256 : 128;
constexpr int64_t kBandStride = kSlabDepth + kCacheLine / sizeof(float);  // so that rows fall in different cache sets
constexpr int64_t band_rows(Units units) { return units == Units::fp32 ? 48 : 96; }

struct Source {
  Matrix start;
  int64_t items, depth;
  bool by_item;  // a stored row is one item, and not one step of the depth

  int64_t stored_rows() const { return by_item ? items : depth; }
  int64_t stored_cols() const { return by_item ? depth : items; }
};

// Each fills in what `product` says of its operand, for `product.units`. A band of floats may be left where it is.
void pack_band(const Source& a, float* to, Product& product);
void pack_slab(const Source& b, float* to, Product& product);

}  // namespace lmsmith::cpu
