// Matrix products in float32, for a few rows at about the price of one.
//
// Each output is one chain of multiply-adds over its inputs in order, so its value does not depend
// on the tile, thread or batch.
#pragma once

#include "pool.h"
#include "product.h"

namespace eagle {

struct Float32Weights {
  static constexpr int64_t kBytes = 8 * kLanes;  // of one panel, for one input
  static ALWAYS_INLINE void widen(const char* source, Floats& first, Floats& second) {
    first = load(source);
    second = load(source + 4 * kLanes);
  }
};

struct Bfloat16Weights {
  static constexpr int64_t kBytes = 4 * kLanes;
  // A bfloat16 is the high half of a float32, and each word holds two.
  static ALWAYS_INLINE void widen(const char* source, Floats& first, Floats& second) {
    const Words pairs = load<Words>(source);
    first = (Floats)(pairs << 16);
    second = (Floats)(pairs & 0xffff0000u);
  }
};

// Two sums a row, beside two weights, an input and the mask.
constexpr int kFloatTileRows = kRegisters == 16 ? 5 : 8;
// Rows that stay in the level-2 cache while the panels pass by.
constexpr int64_t kFloatBlockRows = 12 * kFloatTileRows;

struct FloatTile {
  const char* weights;  // a panel
  const float* rows;    // [rows, inputs]
  int64_t inputs;
};

template <class Weights, int Rows>
__attribute__((noinline)) void multiply_float_tile(FloatTile tile, WeightPrefetcher& shared,
                                                   Sums* sums) {
  Floats first[Rows] = {}, second[Rows] = {};
  const auto add = [&](int64_t k) __attribute__((always_inline)) {
    Floats first_weights, second_weights;
    Weights::widen(tile.weights + k * Weights::kBytes, first_weights, second_weights);
    UNROLL for (int row = 0; row < Rows; row++) {
      const Floats x = splat(tile.rows[row * tile.inputs + k]);
      first[row] = multiply_add(x, first_weights, first[row]);
      second[row] = multiply_add(x, second_weights, second[row]);
    }
  };
  constexpr int kRoundInputs = WeightPrefetcher::kRoundBytes / Weights::kBytes;
  WeightPrefetcher prefetcher = shared;
  int64_t k = 0;
  for (; k + kRoundInputs <= tile.inputs; k += kRoundInputs) {
    prefetcher.next_round();
    UNROLL for (int i = 0; i < kRoundInputs; i++) {
      prefetcher.fetch_for<Weights::kBytes>(i * Weights::kBytes);
      add(k + i);
    }
  }
  for (; k < tile.inputs; k++) add(k);
  shared = prefetcher;
  UNROLL for (int row = 0; row < Rows; row++)
    sums[row] = {first[row], second[row]};
}

template <class Weights>
void multiply_floats(Pool& pool, const Product& product) {
  const int64_t inputs = product.layer.inputs, panels = product.panels();
  const float* rows = product.rows;
  if (const Norm& own = product.norm; own.weight) {
    static thread_local std::vector<Floats> memory;
    float* normed = reserve<float>(memory, product.count * inputs);
    norm(pool, rows, product.count, inputs, own.weight, own.bias, own.eps, nullptr, normed);
    rows = normed;
  }
  const int64_t panel_bytes = inputs * Weights::kBytes;
  const int64_t blocks = ceil_div(product.count, kFloatBlockRows);
  pool.run(blocks * panels, [&](int64_t task) {
    const int64_t block = task / panels, panel = task % panels;
    const int64_t start = product.count * block / blocks;
    const int64_t count = product.count * (block + 1) / blocks - start;
    const int64_t tiles = ceil_div(count, kFloatTileRows);
    const char* weights = static_cast<const char*>(product.layer.panels) + panel * panel_bytes;
    // Each tile fetches a part of the next panel, so memory is busy during all of the arithmetic.
    WeightPrefetcher prefetcher(product.end_of_share(pool, task, blocks * panels, panel_bytes),
                                tiles);
    prefetcher.aim(weights, WeightPrefetcher::kWindowBytes + (tiles > 1 ? panel_bytes : 0));
    for (int64_t i = 0; i < tiles; i++) {
      const int64_t row = start + count * i / tiles, end = start + count * (i + 1) / tiles;
      const FloatTile tile{weights, rows + row * inputs, inputs};
      Sums sums[kFloatTileRows];
      with_constant<kFloatTileRows>(end - row, [&](auto size) {
        multiply_float_tile<Weights, size>(tile, prefetcher, sums);
      });
      finish(product, panel, row, end - row, sums);
    }
  });
}

}  // namespace eagle
