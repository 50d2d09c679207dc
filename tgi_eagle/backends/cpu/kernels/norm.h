// RMS norm.
#pragma once

#include <cmath>

#include "rows.h"
#include "simd.h"

namespace eagle {

// `out` may be `row` or `residual`, and `residual` may be null.
inline void rms_norm_row(const float* row, const float* weight, float eps, int64_t width,
                         const float* residual, float* out) {
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats x = load_some(row + i, width - i);
    squares = multiply_add(x, x, squares);
  }
  const float scale = 1.f / std::sqrt(sum_lanes(squares) / width + eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats y = load_some(row + i, width - i) * scale * load_some(weight + i, width - i);
    if (residual) y += load_some(residual + i, width - i);
    store_some(out + i, y, width - i);
  }
}

inline void rms_norm(Pool& pool, const float* rows, int64_t count, int64_t width,
                     const float* weight, float eps, const float* residual, float* out) {
  for_each_row(pool, count, [&](int64_t row) {
    const int64_t at = row * width;
    rms_norm_row(rows + at, weight, eps, width, residual ? residual + at : nullptr, out + at);
  });
}

}  // namespace eagle
