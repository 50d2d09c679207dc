// The codes of scaled weights, and how the kernels widen them. Every widening is exact.
//
// A *step* is the codes of a panel for `kColumns` columns, and takes `kStepBytes`. `column` gives
// one of them in float32, less its zero and divided by `kUnit`. `pair` gives two columns in int16.
#pragma once

#include "product.h"

namespace eagle {

typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfShorts __attribute__((vector_size(2 * kLanes)));

ALWAYS_INLINE Floats from_float16(HalfShorts halves) {
#if defined(__AVX2__)
  Floats floats;  // every processor with AVX2 has this instruction
  asm("vcvtph2ps %1, %0" : "=v"(floats) : "vm"(halves));
  return floats;
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  const Ints bits = __builtin_convertvector(halves, Ints), magnitude = bits & 0x7fff;
  const Ints normal = ((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
  const Floats value = select(magnitude < 0x400, to_floats(magnitude) * 0x1p-24f, (Floats)normal);
  return (Floats)((Words)value | (Words)(bits ^ magnitude) << 16);
#endif
}

// GCC widens generic vectors half by half.
ALWAYS_INLINE Ints load_unsigned_bytes(const char* source) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(source));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)source));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(source), Ints);
#endif
}

ALWAYS_INLINE Shorts load_signed_bytes(const char* source) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(source));
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(source));
#else
  typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Bytes>(source), Shorts);
#endif
}

// A step is [2, lanes] words, each with an output's codes from the low bits up.
template <int Bits>
struct UnsignedCodes {
  static constexpr int kColumns = 32 / Bits, kStepBytes = 8 * kLanes;
  static constexpr int kMask = (1 << Bits) - 1, kDefaultZero = 1 << (Bits - 1);
  static constexpr bool kHasZero = true, kIsWidened = false;
  static constexpr float kUnit = 1;

  static ALWAYS_INLINE Sums column(const char* step, int i, const Sums& zeros) {
    const Words first = load<Words>(step), second = load<Words>(step + 4 * kLanes);
    return {to_floats((Ints)(first >> Bits * i & kMask)) - zeros.first,
            to_floats((Ints)(second >> Bits * i & kMask)) - zeros.second};
  }

  // Columns i and i + kColumns / 2, times 2^raised. A raised code may need no shift.
  static ALWAYS_INLINE Ints pair(Ints words, int i, int raised = 0) {
    const uint16_t shift = Bits * i - raised, mask = kMask << raised;
    if (shift == 16 - Bits) return (Ints)((Shorts)words >> shift);
    return (Ints)((Shorts)words >> shift & mask);
  }
};

typedef UnsignedCodes<4> Int4Codes;
typedef UnsignedCodes<8> Int8Codes;  // with 128 added, as their zeros are

// A step is [columns, 2, lanes] bytes. With a zero after its sign, an e4m3 is the float16 of a
// 256th of its value, even if it is subnormal. The packer moves a NaN from a code to its scale.
struct Fp8Codes {
  static constexpr int kColumns = 4, kStepBytes = 8 * kLanes, kDefaultZero = 0;
  static constexpr bool kHasZero = false, kIsWidened = false;
  static constexpr float kUnit = 256;

  static ALWAYS_INLINE Sums column(const char* step, int i, const Sums&) {
    const Shorts both = load_signed_bytes(step + 2 * kLanes * i) << 7 & 0xbfff;
    return {from_float16(half_of<0>(both, std::make_index_sequence<kLanes>{})),
            from_float16(half_of<kLanes>(both, std::make_index_sequence<kLanes>{}))};
  }

 private:
  template <int Start, size_t... Lane>
  static ALWAYS_INLINE HalfShorts half_of(Shorts both, std::index_sequence<Lane...>) {
#if defined(__AVX512F__)
    return (HalfShorts)_mm512_extracti32x8_epi32((__m512i)both, Start / kLanes);
#elif defined(__AVX2__)
    return (HalfShorts)_mm256_extracti128_si256((__m256i)both, Start / kLanes);
#else
    return HalfShorts{both[Start + Lane]...};
#endif
  }
};

// Codes that were widened once for many rows, less their zeros.

struct WidenedShorts {
  static constexpr int kColumns = 2, kStepBytes = 8 * kLanes, kDefaultZero = 0;
  static constexpr bool kHasZero = false, kIsWidened = true;
  static constexpr float kUnit = 1;

  static ALWAYS_INLINE Ints pair(Ints words, int, int) { return words; }
};

struct WidenedFloats {
  static constexpr int kColumns = 2, kStepBytes = 16 * kLanes, kDefaultZero = 0;
  static constexpr bool kHasZero = false, kIsWidened = true;
  static constexpr float kUnit = 1;

  static ALWAYS_INLINE Sums column(const char* step, int i, const Sums&) {
    return {load(step + 8 * kLanes * i), load(step + 8 * kLanes * i + 4 * kLanes)};
  }
};

template <class Function>
ALWAYS_INLINE void with_codes(Storage storage, const Function& function) {
  if (storage == kInt4) function(Int4Codes{});
  else if (storage == kScaledInt8) function(Int8Codes{});
  else function(Fp8Codes{});
}

}  // namespace eagle
