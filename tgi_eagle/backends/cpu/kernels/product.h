// What all matrix products share: a layer's layout, and the epilogue that turns sums into outputs.
//
// Weights are packed in panels of two vectors of outputs. In a gated layer, a panel's first vector
// is the gate of its second.
#pragma once

#include <cmath>

#include "norm.h"
#include "pool.h"
#include "prefetch.h"
#include "simd.h"
#include "types.h"

namespace eagle {

// Mirrored in library.py.
struct PackedLinear {
  // Float32: [panels, inputs, 2, lanes]. Bfloat16: [panels, inputs, lanes, 2].
  // Integers: as `pack_integers` leaves them. Scaled weights: as scaled_panel.h says.
  const void* panels;
  const float* bias;         // [panels, 2, lanes], or null
  const float* scales;       // [panels, groups, 2, lanes], for integers
  const float* lora_panels;  // LoRA's B, float32 with `lora_rank` inputs; or null
  int64_t inputs, outputs, lora_rank;
  int64_t group_size;  // the inputs that share a scale
  Storage storage;
  Activation activation;
  int64_t is_gated;
  // The rest is for scaled weights.
  const int64_t* input_ids;  // [columns], the input that each multiplies; or null
  int64_t columns;
  Storage scale_storage;
  int64_t has_zeros;
  int64_t rounds_rows;  // to int16; otherwise the arithmetic is float32
};

// `out = residual + layer(norm(rows))`.
struct Product {
  const PackedLinear& layer;
  int64_t count;
  const float* rows;       // [count, inputs]
  Norm norm;               // none if its weight is null
  const float* lora_rows;  // [count, lora_rank], or null
  const float* residual;   // [count, outputs], or null
  float* out;              // [count, outputs]; it may be `residual`

  int64_t panel_outputs() const { return layer.is_gated ? kLanes : 2 * kLanes; }
  int64_t panels() const { return ceil_div(layer.outputs, panel_outputs()); }

  // Where the weights end that a task's thread goes on to read. Tasks go by rows, then by panel.
  const char* end_of_share(const Pool& pool, int64_t task, int64_t tasks,
                           int64_t panel_bytes) const {
    const int64_t end = std::min(panels(), task % panels() + pool.end_of_share(task, tasks) - task);
    return static_cast<const char*>(layer.panels) + end * panel_bytes;
  }
};

// One row's sums for one panel.
struct Sums {
  Floats first, second;
};

ALWAYS_INLINE Floats times_sigmoid(Floats x, Floats z) { return x / (exponential(-z) + 1.f); }

inline __attribute__((noinline)) Floats exact_gelu(Floats x) {
  for (int lane = 0; lane < kLanes; lane++) x[lane] *= 0.5f * std::erfc(-0.70710678f * x[lane]);
  return x;
}

ALWAYS_INLINE Floats activate(Floats x, Activation activation) {
  switch (activation) {
    case kSilu: return times_sigmoid(x, x);
    // (1 + tanh(u)) / 2 = sigmoid(2u).
    case kGeluTanh: return times_sigmoid(x, (x + x * x * x * 0.044715f) * 1.5957691216f);
    case kGelu: return exact_gelu(x);
    case kQuickGelu: return times_sigmoid(x, x * 1.702f);
    case kRelu: return larger(Floats{}, x);
    default: return x;
  }
}

// LoRA's second product continues the sums of the first.
inline void add_lora(const Product& product, int64_t panel, int64_t row, int64_t rows, Sums* sums) {
  const int64_t rank = product.layer.lora_rank;
  const float* weights = product.layer.lora_panels + panel * rank * 2 * kLanes;
  for (int64_t k = 0; k < rank; k++, weights += 2 * kLanes) {
    for (int64_t i = 0; i < rows; i++) {
      const float x = product.lora_rows[(row + i) * rank + k];
      if (x == 0) continue;  // another adapter's
      sums[i].first = multiply_add(splat(x), load(weights), sums[i].first);
      sums[i].second = multiply_add(splat(x), load(weights + kLanes), sums[i].second);
    }
  }
}

// Writes a panel's outputs for `rows` rows from `row` on.
inline void finish(const Product& product, int64_t panel, int64_t row, int64_t rows, Sums* sums) {
  if (product.lora_rows) add_lora(product, panel, row, rows, sums);
  const PackedLinear layer = product.layer;  // a copy, which the stores below cannot change
  const float* const residual = product.residual;
  float* const out = product.out;
  const int64_t column = panel * product.panel_outputs(), left = layer.outputs - column;
  const auto emit = [&](int64_t at, Floats value, int64_t count) __attribute__((always_inline)) {
    if (residual) value += load_some(residual + at, count);
    store_some(out + at, value, count);
  };
  for (int64_t i = 0, at = row * layer.outputs + column; i < rows; i++, at += layer.outputs) {
    Floats first = sums[i].first, second = sums[i].second;
    if (layer.bias) {
      first += load(layer.bias + panel * 2 * kLanes);
      second += load(layer.bias + panel * 2 * kLanes + kLanes);
    }
    first = activate(first, layer.activation);
    emit(at, layer.is_gated ? first * second : first, left);
    if (!layer.is_gated) emit(at + kLanes, activate(second, layer.activation), left - kLanes);
  }
}

// Rows lie too far apart for the processor to foresee where `finish` will write.
inline void prefetch_outputs(const Product& product, int64_t panel, int64_t row, int64_t rows) {
  const int64_t outputs = product.layer.outputs, width = product.panel_outputs();
  for (int64_t at = row * outputs + panel * width; rows--; at += outputs) {
    for (int64_t line = 0; line < width; line += 16) {
      __builtin_prefetch(product.out + at + line, 1, 2);
      if (product.residual) __builtin_prefetch(product.residual + at + line, 0, 2);
    }
  }
}

}  // namespace eagle
