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

// Calls put(pair, first item, Vec) for a stretch of pairs, reading each stored row from end to end.
template <class Put>
HWY_INLINE void for_pairs_by_depth(const Source& source, int64_t first, int64_t count, const Put& put) {
  const hn::RebindToUnsigned<Floats> words;
  const int64_t items = source.items;
  for (int64_t pair = first; pair < first + count; ++pair) {
    const Array even = 2 * pair < source.depth ? source.start[2 * pair] : Array();
    const Array odd = 2 * pair + 1 < source.depth ? source.start[2 * pair + 1] : Array();
    for_lanes(items, [&](Lanes at) LMSMITH_INLINE {
      const auto low = hn::ShiftRight<16>(hn::BitCast(words, even ? even[at] : splat(0)));
      put(pair, at.first, hn::BitCast(Floats(), low) | (odd ? odd[at] : splat(0)));
    });
  }
}

void pack_band_pairs(const Source& a, float* to) {
  if (a.by_item) return pairs_by_item(a.start, a.items, a.depth, to, kBandStride);
  constexpr int64_t kItems = band_rows(Units::amx);
  HWY_ALIGN float panel[kLanes * kItems];
  for (int64_t first = 0; first < pairs_in(a.depth); first += kLanes) {
    for_pairs_by_depth(a, first, kLanes, [&](int64_t pair, int64_t item, Vec v) LMSMITH_INLINE {
      store(panel + (pair - first) * kItems + item, v);
    });
    widen_transposed({panel, kItems}, to + first, kBandStride, kLanes, round_up(a.items, kLanes));
  }
}

void pack_slab_pairs(const Source& b, float* to) {
  const int64_t pairs = pairs_in(b.depth);
  const auto place = [=](int64_t pair, uint64_t item) LMSMITH_INLINE {
    return to + (item / kTileColumns * pairs + pair) * kTileColumns + item % kTileColumns;
  };
  if (!b.by_item) {
    return for_pairs_by_depth(b, 0, pairs,
                              [&](int64_t pair, int64_t item, Vec v) LMSMITH_INLINE { store(place(pair, item), v); });
  }
  HWY_ALIGN float panel[kLanes * kSlabDepth];
  for (int64_t first = 0; first < b.items; first += kLanes) {
    const int64_t items = std::min(kLanes, b.items - first);
    pairs_by_item(b.start.from(first, 0), items, b.depth, panel, pairs);
    std::fill(panel + items * pairs, panel + kLanes * pairs, 0.0F);
    widen_transposed({panel, pairs}, place(0, first), kTileColumns, kLanes, pairs);
  }
}

}  // namespace

void pack_band(const Source& a, float* to, Product& product) {
  const bool paired = product.units != Units::fp32;
  Matrix band(to, a.by_item || paired ? kBandStride : band_rows(product.units));
  if (paired) {
    pack_band_pairs(a, to);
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
  if (paired) return pack_slab_pairs(b, to);
  for (int64_t j = 0; j < b.items; j += kTileColumns, to += product.b_panel) {
    const int64_t items = std::min(kTileColumns, b.items - j);
    if (b.by_item) {
      widen_transposed(b.start.from(j, 0), to, kTileColumns, items, b.depth);
    } else {
      widen(b.start.from(0, j), to, kTileColumns, b.depth, items);
    }
  }
}

}  // namespace lmsmith::cpu
