#include "backends/cpu/pack.h"

namespace lmsmith::cpu {
namespace {

// Pairs are moved as bits: arithmetic, even a product with 1, would flush those that look like denormal floats.

int64_t pairs_in(int64_t depth) { return round_up(ceil_div(depth, 2), kLanes); }

// to[item, pair]
void pairs_by_item(Matrix from, int64_t items, int64_t depth, float* to, int64_t stride) {
  for (int64_t i = 0; i < items; ++i, to += stride) {
    if (depth % (2 * kLanes) != 0) store(to + pairs_in(depth) - kLanes, splat(0));
    std::memcpy(to, from[i].bytes(), depth * sizeof(uint16_t));
  }
}

// to[pair, item]
void pairs_by_depth(Matrix from, int64_t items, int64_t depth, float* to, int64_t stride) {
  const hn::RebindToUnsigned<Floats> words;
  for (int64_t p = 0; p < 2 * pairs_in(depth); p += 2, to += stride) {
    const Array even = p < depth ? from[p] : Array();
    const Array odd = p + 1 < depth ? from[p + 1] : Array();
    for_lanes(items, [&](Lanes at) LMSMITH_INLINE {
      const auto low = hn::ShiftRight<16>(hn::BitCast(words, even ? even[at] : splat(0)));
      store(to + at.first, hn::BitCast(Floats(), low) | (odd ? odd[at] : splat(0)));
    });
  }
}

// In the layout that is not the source's own.
void pairs_transposed(const Source& source, float* to, int64_t stride) {
  HWY_ALIGN float strip[kLanes * kSlabDepth];
  const int64_t pairs = pairs_in(source.depth);
  for (int64_t i = 0; i < source.items; i += kLanes) {
    const int64_t items = std::min(kLanes, source.items - i);
    if (source.by_item) {
      pairs_by_item(source.start.from(i, 0), items, source.depth, strip, pairs);
      std::fill(strip + items * pairs, strip + kLanes * pairs, 0.0F);
      widen_transposed({strip, pairs}, to + i, stride, kLanes, pairs);
    } else {
      pairs_by_depth(source.start.from(0, i), items, source.depth, strip, kLanes);
      widen_transposed({strip, kLanes}, to + i * stride, stride, pairs, kLanes);
    }
  }
}

}  // namespace

void pack_band(const Source& a, float* to, Product& product) {
  const bool paired = product.units != Units::fp32;
  Matrix band(to, a.by_item || paired ? kBandStride : band_rows(product.units));
  if (paired && a.by_item) {
    pairs_by_item(a.start, a.items, a.depth, to, band.stride);
  } else if (paired) {
    pairs_transposed(a, to, band.stride);
  } else if (a.by_item && !a.start.start.narrow()) {
    band = a.start;
  } else {
    widen(a.start, to, band.stride, a.stored_rows(), a.stored_cols());
  }
  product.rows = a.items;
  product.a = band.start.floats();
  product.a_row = a.by_item || paired ? band.stride : 1;
  product.a_step = a.by_item || paired ? 1 : band.stride;
}

void pack_slab(const Source& b, float* to, Product& product) {
  const bool paired = product.units != Units::fp32;
  product.cols = b.items;
  product.depth = paired ? pairs_in(b.depth) : b.depth;
  product.b = to;
  product.b_stride = kTileColumns;
  product.b_panel = product.depth * kTileColumns;
  for (int64_t j = 0; j < b.items; j += kTileColumns, to += product.b_panel) {
    const Source panel{b.by_item ? b.start.from(j, 0) : b.start.from(0, j), std::min(kTileColumns, b.items - j),
                       b.depth, b.by_item};
    if (paired && b.by_item) {
      pairs_transposed(panel, to, kTileColumns);
    } else if (paired) {
      pairs_by_depth(panel.start, panel.items, b.depth, to, kTileColumns);
    } else if (b.by_item) {
      widen_transposed(panel.start, to, kTileColumns, panel.items, b.depth);
    } else {
      widen(panel.start, to, kTileColumns, b.depth, panel.items);
    }
  }
}

}  // namespace lmsmith::cpu
