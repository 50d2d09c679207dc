// Matrix products for a few rows at about the price of one.
//
// Weights are packed in panels of two vectors of outputs. Each output is one chain of multiply-adds
// over its inputs in order, so its value does not depend on the tile, thread or batch.
#pragma once

#include <algorithm>

#include "pool.h"
#include "simd.h"

namespace eagle {

enum Gate : int64_t { kUngated = 0, kSilu = 1, kGeluTanh = 2 };

enum Storage : int64_t { kFloat32 = 0, kBfloat16 = 1, kInt8 = 2 };

// Mirrored in library.py. In a gated layer, a panel's first vector is the gate of its second.
struct PackedLinear {
  const void* panels;   // float32 [panels, inputs, 2, lanes], or else [panels, inputs, lanes, 2]
  const float* bias;    // [panels, 2, lanes], or null
  const float* scales;  // the same, for int8
  int64_t inputs, outputs;
  Storage storage;
  Gate gate;
};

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

// For drafts, whose rounding cannot change an answer.
struct Int8Weights {
  static constexpr int64_t kBytes = 2 * kLanes;
  // The high byte is read with the low one as its fraction, and was chosen with that in mind.
  static ALWAYS_INLINE void widen(const char* source, Floats& first, Floats& second) {
    const Ints pairs = widen_shorts(source);
    first = __builtin_convertvector((Ints)((Words)pairs << 24), Floats);
    second = __builtin_convertvector(pairs, Floats);
  }
};

// Two sums a row, beside two weights, an input and the mask.
constexpr int kTileRows = kRegisters == 16 ? 5 : 8;
// Rows that stay in the level-2 cache while the panels pass by.
constexpr int64_t kBlockRows = 12 * kTileRows;
constexpr int64_t kPrefetchBytes = 6144;

struct Tile {
  const PackedLinear& layer;
  int64_t panel;
  const float* rows;      // [rows, inputs]
  const float* residual;  // [rows, outputs], or null
  float* out;             // [rows, outputs]
  const char* prefetch;   // weights that are needed next
  int64_t prefetch_stride;
};

ALWAYS_INLINE Floats activate(Floats x, Gate gate) {
  // Both are x * sigmoid(z), since (1 + tanh(u)) / 2 = sigmoid(2u).
  const Floats z = gate == kSilu ? x : (x + x * x * x * 0.044715f) * 1.5957691216f;
  return x / (exponential(-z) + 1.f);
}

ALWAYS_INLINE void emit(const Tile& tile, int64_t row, int64_t column, Floats value) {
  const int64_t count = tile.layer.outputs - column, at = row * tile.layer.outputs + column;
  if (count <= 0) return;
  if (tile.residual) value += load_some(tile.residual + at, count);
  store_some(tile.out + at, value, count);
}

inline void finish_row(const Tile& tile, int64_t row, Floats first, Floats second) {
  const PackedLinear& layer = tile.layer;
  const int64_t column = tile.panel * 2 * kLanes;
  if (layer.scales) {
    first *= load(layer.scales + column);
    second *= load(layer.scales + column + kLanes);
  }
  if (layer.bias) {
    first += load(layer.bias + column);
    second += load(layer.bias + column + kLanes);
  }
  if (layer.gate != kUngated)
    return emit(tile, row, tile.panel * kLanes, activate(first, layer.gate) * second);
  emit(tile, row, column, first);
  emit(tile, row, column + kLanes, second);
}

template <class Weights, int Rows>
__attribute__((noinline)) void multiply_tile(const Tile& tile) {
  const int64_t inputs = tile.layer.inputs, prefetch_stride = tile.prefetch_stride;
  const char* weights =
      static_cast<const char*>(tile.layer.panels) + tile.panel * inputs * Weights::kBytes;
  const char* prefetch = tile.prefetch;
  const float* rows = tile.rows;
  Floats first[Rows] = {}, second[Rows] = {};
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < inputs; k++) {
    __builtin_prefetch(prefetch, 0, 2);  // into level 2, which can have more lines under way
    prefetch += prefetch_stride;
    Floats first_weights, second_weights;
    Weights::widen(weights + k * Weights::kBytes, first_weights, second_weights);
    UNROLL for (int row = 0; row < Rows; row++) {
      const Floats x = splat(rows[row * inputs + k]);
      first[row] = multiply_add(x, first_weights, first[row]);
      second[row] = multiply_add(x, second_weights, second[row]);
    }
  }
  UNROLL for (int row = 0; row < Rows; row++) finish_row(tile, row, first[row], second[row]);
}

template <class Weights, int Rows = kTileRows>
ALWAYS_INLINE void multiply_rows(const Tile& tile, int64_t rows) {
  if (rows == Rows) return multiply_tile<Weights, Rows>(tile);
  if constexpr (Rows > 1) multiply_rows<Weights, Rows - 1>(tile, rows);
}

template <class Weights>
void multiply(Pool& pool, const PackedLinear& layer, const float* rows, int64_t row_count,
              const float* residual, float* out) {
  const int64_t panel_outputs = layer.gate == kUngated ? 2 * kLanes : kLanes;
  const int64_t panels = (layer.outputs + panel_outputs - 1) / panel_outputs;
  const int64_t panel_bytes = layer.inputs * Weights::kBytes;
  const int64_t blocks = (row_count + kBlockRows - 1) / kBlockRows;
  pool.run(blocks * panels, [&](int64_t task) {
    const int64_t block = task / panels, panel = task % panels;
    const int64_t start = row_count * block / blocks;
    const int64_t count = row_count * (block + 1) / blocks - start;
    const int64_t tiles = (count + kTileRows - 1) / kTileRows;
    // Each tile fetches a part of the next panel, so memory is busy during all of the arithmetic.
    const char* upcoming = static_cast<const char*>(layer.panels) + panel * panel_bytes +
                           (tiles == 1 ? kPrefetchBytes : panel_bytes);
    for (int64_t i = 0; i < tiles; i++) {
      const int64_t row = start + count * i / tiles, end = start + count * (i + 1) / tiles;
      const Tile tile{layer,
                      panel,
                      rows + row * layer.inputs,
                      residual ? residual + row * layer.outputs : nullptr,
                      out + row * layer.outputs,
                      upcoming + panel_bytes * i / tiles,
                      (Weights::kBytes + tiles - 1) / tiles};
      multiply_rows<Weights>(tile, end - row);
    }
  });
}

}  // namespace eagle
