// Matrix products for a few rows at about the price of one.
//
// Weights are packed in panels of two vectors of outputs. Each output is one chain of multiply-adds
// over its inputs in order, so its value does not depend on the tile, thread or batch.
#pragma once

#include <algorithm>
#include <vector>

#include "norm.h"
#include "pool.h"
#include "simd.h"
#include "types.h"

namespace eagle {

enum Gate : int64_t { kUngated = 0, kSilu = 1, kGeluTanh = 2 };

// Mirrored in library.py. In a gated layer, a panel's first vector is the gate of its second.
struct PackedLinear {
  const void* panels;       // float32 [panels, inputs, 2, lanes], else [panels, inputs, lanes, 2]
  const float* bias;        // [panels, 2, lanes], or null
  const float* scales;      // the same, for int8
  const void* lora_panels;  // LoRA's B, dense, with `lora_rank` inputs; or null
  int64_t inputs, outputs, lora_rank;
  Storage storage, lora_storage;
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

// As `Int8Weight` in weight_types.py states it.
struct Int8Weights {
  static constexpr int64_t kBytes = 2 * kLanes;
  // Reading the high byte with the low one as its fraction saves an instruction.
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
  const float* rows;       // [rows, inputs]
  const float* lora_rows;  // [rows, lora_rank], or null
  const float* residual;   // [rows, outputs], or null
  float* out;              // [rows, outputs]
  const char* prefetch;    // weights that are needed next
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
  if (layer.bias) {
    first += load(layer.bias + column);
    second += load(layer.bias + column + kLanes);
  }
  if (layer.gate != kUngated)
    return emit(tile, row, tile.panel * kLanes, activate(first, layer.gate) * second);
  emit(tile, row, column, first);
  emit(tile, row, column + kLanes, second);
}

// Adds the products of input k to the sums.
template <class Weights, int Rows>
ALWAYS_INLINE void accumulate(const char* weights, const float* rows, int64_t inputs, int64_t k,
                              Floats (&first)[Rows], Floats (&second)[Rows]) {
  Floats first_weights, second_weights;
  Weights::widen(weights + k * Weights::kBytes, first_weights, second_weights);
  UNROLL for (int row = 0; row < Rows; row++) {
    const Floats x = splat(rows[row * inputs + k]);
    first[row] = multiply_add(x, first_weights, first[row]);
    second[row] = multiply_add(x, second_weights, second[row]);
  }
}

// LoRA's second product continues the sums of the first.
template <class Weights, int Rows>
ALWAYS_INLINE void accumulate_lora(const Tile& tile, Floats (&first)[Rows],
                                   Floats (&second)[Rows]) {
  const int64_t rank = tile.layer.lora_rank;
  const char* weights =
      static_cast<const char*>(tile.layer.lora_panels) + tile.panel * rank * Weights::kBytes;
  for (int64_t k = 0; k < rank; k++)
    accumulate<Weights>(weights, tile.lora_rows, rank, k, first, second);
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
    accumulate<Weights>(weights, rows, inputs, k, first, second);
  }
  if (tile.layer.scales) {
    const float* scales = tile.layer.scales + tile.panel * 2 * kLanes;
    UNROLL for (int row = 0; row < Rows; row++) {
      first[row] *= load(scales);
      second[row] *= load(scales + kLanes);
    }
  }
  if (tile.lora_rows) {
    if (tile.layer.lora_storage == kBfloat16) accumulate_lora<Bfloat16Weights>(tile, first, second);
    else accumulate_lora<Float32Weights>(tile, first, second);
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
              const float* lora_rows, const float* residual, float* out) {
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
                      lora_rows ? lora_rows + row * layer.lora_rank : nullptr,
                      residual ? residual + row * layer.outputs : nullptr,
                      out + row * layer.outputs,
                      upcoming + panel_bytes * i / tiles,
                      (Weights::kBytes + tiles - 1) / tiles};
      multiply_rows<Weights>(tile, end - row);
    }
  });
}

// `residual + layer(norm(rows))`. `norm`, `lora_rows` and `residual` may be null, and `out` may be
// `residual`.
inline void linear(Pool& pool, const PackedLinear* layer, const float* rows, int64_t count,
                   const float* norm, float eps, const float* lora_rows, const float* residual,
                   float* out) {
  if (norm) {
    static thread_local std::vector<Floats> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), (count * layer->inputs + kLanes - 1) / kLanes));
    float* normed = reinterpret_cast<float*>(scratch.data());
    rms_norm(pool, rows, count, layer->inputs, norm, eps, nullptr, normed);
    rows = normed;
  }
  // In the order of `Storage`.
  static constexpr decltype(&multiply<Float32Weights>) kMultiply[] = {
      multiply<Float32Weights>, multiply<Bfloat16Weights>, multiply<Int8Weights>};
  kMultiply[layer->storage](pool, *layer, rows, count, lora_rows, residual, out);
}

}  // namespace eagle
