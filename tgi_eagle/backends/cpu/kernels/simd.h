// Vectors as wide as the instruction set that this library is compiled for.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

namespace eagle {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));

template <class Vector = Floats>
ALWAYS_INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

ALWAYS_INLINE void store(float* destination, Floats vector) {
  std::memcpy(destination, &vector, sizeof vector);
}

// Up to `count` floats, the other lanes zero. Tails take the same arithmetic as whole vectors.
ALWAYS_INLINE Floats load_some(const float* source, int64_t count) {
  if (count >= kLanes) return load(source);
  float lanes[kLanes] = {};
  for (int lane = 0; lane < count; lane++) lanes[lane] = source[lane];
  return load(lanes);
}

ALWAYS_INLINE void store_some(float* destination, Floats vector, int64_t count) {
  if (count >= kLanes) return store(destination, vector);
  float lanes[kLanes];
  store(lanes, vector);
  for (int lane = 0; lane < count; lane++) destination[lane] = lanes[lane];
}

// At least `count` items, aligned for vectors. `memory` only grows, so that calls can share it.
template <class Item>
Item* reserve(std::vector<Floats>& memory, int64_t count) {
  memory.resize(std::max<size_t>(memory.size(), count * sizeof(Item) / sizeof(Floats) + 1));
  return reinterpret_cast<Item*>(memory.data());
}

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }

// a * b + c, fused on every path of a build or on none.
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

ALWAYS_INLINE Floats select(Ints mask, Floats chosen, Floats otherwise) {
  return (Floats)((mask & (Ints)chosen) | (~mask & (Ints)otherwise));
}

ALWAYS_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

ALWAYS_INLINE Floats to_floats(Ints vector) { return __builtin_convertvector(vector, Floats); }

ALWAYS_INLINE float sum_lanes(Floats vector) {
  Quad quads[kLanes / 4];
  std::memcpy(quads, &vector, sizeof vector);
  Quad sum = quads[0];
  for (int quad = 1; quad < kLanes / 4; quad++) sum += quads[quad];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// e^x to within two units in the last place, saturating at e^80 and zero below e^-80, which keeps
// slow subnormal numbers out of later sums. NaN stays NaN.
ALWAYS_INLINE Floats exponential(Floats x) {
  x = splat(80.f) < x ? splat(80.f) : x;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const Floats rounder = splat(12582912.f);
  const Floats shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Floats n = shifted - rounder;
  const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  Floats series = splat(1.f / 5040);
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  UNROLL for (float coefficient : kTaylor) series = multiply_add(series, r, splat(coefficient));
  const Floats power = (Floats)(((Words)shifted + 127u) << 23);
  return x < splat(-80.f) ? Floats{} : series * power;
}

// 2^x for x up to 0, to within 2 parts in 10^7 but never below 2^-64. NaN stays NaN. It takes half
// as long as `exponential`, which also gives the exact zeros that a mask needs.
ALWAYS_INLINE Floats power_of_two(Floats x) {
  x = larger(splat(-64.f), x);
  // Adding this rounds to an integer, and leaves a float's exponent in the low bits.
  const Floats rounder = splat(12582912.f + 127), shifted = x + rounder;
  const Floats rest = x - (shifted - rounder);
  Floats series = splat(0.00132647352f);
  constexpr float kMinimax[] = {0.00967151753f, 0.0555073377f, 0.24022242f, 0.693146978f, 1.f};
  UNROLL for (float coefficient : kMinimax) series = multiply_add(series, rest, splat(coefficient));
  return series * (Floats)((Words)shifted << 23);
}

}  // namespace eagle
