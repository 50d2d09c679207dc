// What a tile of rows is multiplied by: one span of a panel, packed or widened.
#pragma once

#include "scaled_panel.h"

namespace eagle {

struct ScaledTile {
  const Span& span;
  ScaledPanel panel;
  const char* codes;  // the span's first
  int64_t group;      // likewise
  WeightPrefetcher prefetcher;
  int64_t fetched_bytes;  // for each block that a tile reads
};

template <class Codes>
ALWAYS_INLINE Sums scales_in_units(const ScaledPanel& panel, int64_t group) {
  const Sums scales = panel.scales_of(group);
  if (Codes::kUnit == 1) return scales;
  return {scales.first * Codes::kUnit, scales.second * Codes::kUnit};
}

// Hides where a pointer leads, so that what it points to does not compete for registers.
template <class Item>
ALWAYS_INLINE Item* kept_in_memory(Item* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

}  // namespace eagle
