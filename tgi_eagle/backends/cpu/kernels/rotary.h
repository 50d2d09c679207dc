// RoPE, for pairs of channels half a head apart.
#pragma once

#include <cstdint>

namespace eagle {

inline void rotate(float* head, const float* cos, const float* sin, int64_t head_dim) {
  float *low = head, *high = head + head_dim / 2;
  for (int64_t i = 0; i < head_dim / 2; i++) {
    const float a = low[i], b = high[i];
    low[i] = a * cos[i] - b * sin[i];
    high[i] = b * cos[i] + a * sin[i];
  }
}

}  // namespace eagle
