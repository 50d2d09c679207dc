// Rounds a row of activations to integers, group by group, as weight_types.py rounds weights.
//
// A scale depends on its own group alone, and on no sum of floats, so the integers are the same in
// every batch and on every instruction set.
#pragma once

#include <cmath>
#include <utility>

#include "simd.h"

namespace eagle {

constexpr int64_t kBlock = 64;  // inputs. Rows and groups are padded to whole blocks.

template <class Combine>
ALWAYS_INLINE int32_t reduce_lanes(Ints vector, const Combine& combine) {
  typedef int32_t Four __attribute__((vector_size(16)));
  Four fours[kLanes / 4];
  std::memcpy(fours, &vector, sizeof vector);
  Four all = fours[0];
  for (int four = 1; four < kLanes / 4; four++) all = combine(all, fours[four]);
  return combine(combine(all[0], all[2]), combine(all[1], all[3]));
}

ALWAYS_INLINE int32_t sum_lanes(Ints vector) {
  return reduce_lanes(vector, [](auto a, auto b) { return a + b; });
}

ALWAYS_INLINE Ints magnitude_bits(const float* source) { return load<Ints>(source) & 0x7fffffff; }

// Compared as integers, so that a NaN is the largest of all.
ALWAYS_INLINE float largest_magnitude(const float* group, int64_t size) {
  const auto most = [](auto a, auto b) { return a > b ? a : b; };
  Ints maxima{};
  for (int64_t i = 0; i < size; i += kLanes) maxima = most(maxima, magnitude_bits(group + i));
  const int32_t bits = reduce_lanes(maxima, most);
  return load<float>(&bits);
}

// To the nearest integer, for magnitudes below 2^22.
ALWAYS_INLINE Ints round_to_ints(Floats x) {
  const Floats rounder = splat(12582912.f);
  return (Ints)((Words)(x + rounder) - (Words)rounder);
}

// A group's L2 norm becomes at most 32,700, and a weight's is at most 65,000. By Cauchy-Schwarz no
// sum of their products leaves 32 bits: rounding adds at most 16 to the norm of 1,024 numbers.
struct Int16Format {
  typedef int16_t Code;
  static constexpr bool kIsTransformed = false;

  static ALWAYS_INLINE float factor(const float* group, int64_t size, float largest) {
    // An upper bound on the norm, from magnitudes rounded up to 1,025 at most.
    const float coarse = 1024.f / largest;
    Ints squares{};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Ints above =
          __builtin_convertvector((Floats)magnitude_bits(group + i) * coarse, Ints) + 1;
      squares += above * above;
    }
    return 32700.f / std::sqrt(float(sum_lanes(squares))) * coarse;
  }
};

// A Hadamard transform of each block spreads an outlier over all its inputs, so that it no longer
// takes the precision of the others. The weights have the inverse.
struct Int8Format {
  typedef int8_t Code;
  static constexpr bool kIsTransformed = true;

  static ALWAYS_INLINE float factor(const float*, int64_t, float largest) {
    return 127.f / largest;
  }

  static void transform(float* row, int64_t size) {
    constexpr int kVectors = kBlock / kLanes;
    for (float* block = row; block < row + size; block += kBlock) {
      Floats x[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) {
        x[v] = within_vector(load(block + v * kLanes) * load(kSigns.of + v * kLanes));
      }
      UNROLL for (int step = 1; step < kVectors; step *= 2) {
        UNROLL for (int v = 0; v < kVectors; v++) {
          if (v & step) continue;
          const Floats low = x[v], high = x[v + step];
          x[v] = low + high;
          x[v + step] = low - high;
        }
      }
      UNROLL for (int v = 0; v < kVectors; v++)
        store(block + v * kLanes, x[v]);
    }
  }

 private:
  // Without these, the transform would gather a block's mean in one outlier.
  struct Signs {
    float of[kBlock];
  };
  static constexpr Signs kSigns = [] {
    Signs signs{};
    for (int i = 0; i < kBlock; i++) signs.of[i] = __builtin_parity(i & i >> 3) ? -1 : 1;
    return signs;
  }();

  template <int Step, size_t... Lane>
  static ALWAYS_INLINE Floats butterfly(Floats x, std::index_sequence<Lane...>) {
    const Floats partners = {x[Lane ^ Step]...}, signs = {(Lane & Step ? -1.f : 1.f)...};
    return multiply_add(x, signs, partners);
  }

  template <int Step = 1>
  static ALWAYS_INLINE Floats within_vector(Floats x) {
    if constexpr (Step == kLanes) return x;
    else return within_vector<2 * Step>(butterfly<Step>(x, std::make_index_sequence<kLanes>{}));
  }
};

struct Rounding {
  float factor;  // from a value to its code
  float scale;   // and back
};

// A group that is not finite gets the scale NaN, so that its outputs show it.
template <class Format>
ALWAYS_INLINE Rounding rounding_of(const float* group, int64_t size) {
  const float largest = largest_magnitude(group, size);
  if (!std::isfinite(largest)) return {0, NAN};
  if (largest < 1e-30f) return {0, 0};
  const float factor = Format::factor(group, size, largest);
  return {factor, 1 / factor};
}

// Stores the low bits of each lane.
template <class Code>
ALWAYS_INLINE void store_codes(void* destination, Ints codes) {
  typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  const Shorts shorts = __builtin_convertvector(codes, Shorts);
  const Bytes bytes = __builtin_convertvector(shorts, Bytes);
  if (sizeof(Code) == 2) std::memcpy(destination, &shorts, sizeof shorts);
  else std::memcpy(destination, &bytes, sizeof bytes);
}

}  // namespace eagle
