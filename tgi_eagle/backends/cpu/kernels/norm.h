// RMS norm and LayerNorm.
#pragma once

#include <cmath>

#include "rows.h"
#include "simd.h"

namespace eagle {

struct Norm {
  const float* weight;
  const float* bias;  // LayerNorm's; null for an RMS norm
  float eps;
};

inline void subtract_mean(const float* row, int64_t width, float* out) {
  Floats sums{};
  for (int64_t i = 0; i < width; i += kLanes) sums += load_some(row + i, width - i);
  const float mean = sum_lanes(sums) / width;
  for (int64_t i = 0; i < width; i++) out[i] = row[i] - mean;
}

// `out` may be `row`.
inline void norm_row(const float* row, const Norm& norm, int64_t width, float* out) {
  if (norm.bias) {
    subtract_mean(row, width, out);
    row = out;
  }
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats x = load_some(row + i, width - i);
    squares = multiply_add(x, x, squares);
  }
  const float scale = 1.f / std::sqrt(sum_lanes(squares) / width + norm.eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats y = load_some(row + i, width - i) * scale * load_some(norm.weight + i, width - i);
    if (norm.bias) y += load_some(norm.bias + i, width - i);
    store_some(out + i, y, width - i);
  }
}

// `residual + norm(rows)`. `residual` may be null, and `out` may be either.
inline void norm(Pool& pool, const float* rows, int64_t count, int64_t width, const float* weight,
                 const float* bias, float eps, const float* residual, float* out) {
  for_each_row(pool, count, [&](int64_t row) {
    const int64_t at = row * width;
    if (!residual) return norm_row(rows + at, {weight, bias, eps}, width, out + at);
    static thread_local std::vector<Floats> memory;
    float* normed = reserve<float>(memory, width);
    norm_row(rows + at, {weight, bias, eps}, width, normed);
    for (int64_t i = 0; i < width; i++) out[at + i] = normed[i] + residual[at + i];
  });
}

}  // namespace eagle
