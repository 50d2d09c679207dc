// Top-k log-probabilities of a row of logits, and the Gumbel noise that makes its argmax a sample.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace eagle {

// Lanes beyond `count` can never win.
ALWAYS_INLINE Floats load_logits(const float* source, int64_t count) {
  if (count >= kLanes) return load(source);
  float lanes[kLanes];
  std::fill(std::copy_n(source, count, lanes), lanes + kLanes, -INFINITY);
  return load(lanes);
}

ALWAYS_INLINE float largest_lane(Floats vector) {
  float largest = vector[0];
  for (int lane = 1; lane < kLanes; lane++) largest = std::max(largest, vector[lane]);
  return largest;
}

inline float largest(const float* logits, int64_t count) {
  Floats maxima = splat(-INFINITY);
  for (int64_t i = 0; i < count; i += kLanes)
    maxima = larger(load_logits(logits + i, count - i), maxima);
  return largest_lane(maxima);
}

// Writes up to `k` tokens, the earlier of two equals first. Returns how many have a chance,
// which is none if the logits are not finite.
inline int64_t top_k_logprobs(const float* logits, int64_t count, float temperature, int64_t k,
                              int64_t* indices, float* logprobs) {
  constexpr int64_t kStretch = 16 * kLanes;  // most hold none of the top k, and are skipped
  const float max_logit = largest(logits, count);
  float threshold = -INFINITY;
  int64_t found = 0;
  double total = 0;
  for (int64_t start = 0; start < count; start += kStretch) {
    const int64_t end = std::min(count, start + kStretch);
    Floats sums{}, maxima = splat(-INFINITY);
    for (int64_t i = start; i < end; i += kLanes) {
      const Floats some = load_logits(logits + i, end - i);
      sums += power_of_two((some - max_logit) / (temperature * 0.69314718f));
      maxima = larger(some, maxima);
    }
    total += sum_lanes(sums);
    if (largest_lane(maxima) <= threshold) continue;
    for (int64_t i = start; i < end; i++) {
      if (!(logits[i] > threshold)) continue;
      found = std::min(found + 1, k);
      int64_t place = found - 1;
      for (; place && logits[indices[place - 1]] < logits[i]; place--)
        indices[place] = indices[place - 1];
      indices[place] = i;
      if (found == k) threshold = logits[indices[found - 1]];
    }
  }
  if (std::isnan(total)) return 0;
  for (int64_t place = 0; place < found; place++) {
    logprobs[place] = (logits[indices[place]] - max_logit) / temperature - std::log(total);
    if (logprobs[place] == -INFINITY) return place;
  }
  return found;
}

// ln((1 + s) / (1 - s)), for |s| below 0.18.
ALWAYS_INLINE Floats log_of_ratio(Floats s) {
  Floats series = splat(2.f / 9);
  constexpr float kTaylor[] = {2.f / 7, 2.f / 5, 2.f / 3, 2.f};
  UNROLL for (float coefficient : kTaylor)
    series = multiply_add(series, s * s, splat(coefficient));
  return series * s;
}

// For positive normal numbers.
ALWAYS_INLINE Floats logarithm(Floats x) {
  const Ints exponent = ((Ints)x - (Ints)splat(0.70710678f)) >> 23;
  const Floats near_one = (Floats)((Words)x - ((Words)exponent << 23));
  return multiply_add(to_floats(exponent), splat(0.69314718f),
                      log_of_ratio((near_one - 1.f) / (near_one + 1.f)));
}

// As core/noise.py states it.
inline float uniform_noise(uint64_t key, uint64_t token) {
  uint64_t bits = (token + 1) * 0x9E3779B97F4A7C15 + key;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return std::min(float(int64_t((bits ^ bits >> 31) >> 1 | 1)) * 0x1p-63f, 1 - 0x1p-24f);
}

// `token_ids` may be null, for the whole vocabulary.
inline void add_gumbel_noise(const float* logits, int64_t count, float temperature, uint64_t key,
                             const int64_t* token_ids, float* out) {
  const float max_logit = largest(logits, count);
  for (int64_t i = 0; i < count; i++) out[i] = uniform_noise(key, token_ids ? token_ids[i] : i);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats u = load_some(out + i, count - i);
    // -ln(1 - u), without rounding a small u away.
    const Floats exponential_noise =
        select(u < splat(0.25f), log_of_ratio(u / (2.f - u)), -logarithm(1.f - u));
    const Floats scores = (load_some(logits + i, count - i) - max_logit) / temperature;
    store_some(out + i, scores - logarithm(exponential_noise), count - i);
  }
}

}  // namespace eagle
