// What a tile of rows is multiplied by: one span of a panel, packed or widened.
#pragma once

#include "scaled_panel.h"

namespace eagle {

struct ScaledTile {
  const Span& span;
  ScaledPanel panel;
  const char* codes;      // the span's first
  int64_t group;          // likewise
  int64_t fetched_bytes;  // for each block that a tile reads
};

// Vector by vector, here and below: GCC copies or clears a whole `Sums` in small pieces, and a load
// that follows then waits for them.
template <class Codes>
ALWAYS_INLINE Sums scales_in_units(const ScaledPanel& panel, int64_t group) {
  if (Codes::kIsWidened) {
    const char* own = panel.scales + group * sizeof(Sums);
    return {load(own), load(own + sizeof(Floats))};
  }
  Sums scales = panel.scales_of(group);
  return {scales.first * Codes::kUnit, scales.second * Codes::kUnit};
}

template <int Rows>
ALWAYS_INLINE void clear(Sums* sums) {
  UNROLL for (int row = 0; row < Rows; row++) sums[row].first = sums[row].second = Floats{};
}

// So that sums that change only once a run do not compete for registers.
ALWAYS_INLINE void keep_in_memory(Sums* sums) { asm volatile("" : : "r"(sums) : "memory"); }

// Or GCC loads them again for each use.
ALWAYS_INLINE void hold_in_registers([[maybe_unused]] Ints& first, [[maybe_unused]] Ints& second) {
#if defined(__AVX512F__)
  asm("" : "+v"(first), "+v"(second));
#endif
}

}  // namespace eagle
