// The integer product of a tile of rows and one group of a panel, in vector registers.
//
// A 32-bit word holds two int16 inputs or four int8 ones, and one instruction (VNNI) or a few add
// a word's products to each lane's sum.
#pragma once

#include "product.h"
#include "quantize.h"

namespace eagle {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define EAGLE_VNNI 1
#else
#define EAGLE_VNNI 0
#endif

// Given intrinsics instead, GCC copies every sum from register to register in each round.
#if defined(__AVX512VNNI__)
#define VNNI(name, sum, a, b) asm(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define VNNI(name, sum, a, b) asm("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

template <class Code>
ALWAYS_INLINE Ints portable_dot(Ints weights, Ints x) {
  constexpr int kBits = 8 * sizeof(Code);
  Ints sum{};
  UNROLL for (int shift = 0; shift < 32; shift += kBits) {
    const auto code = [&](Ints word) { return (Ints)((Words)word << shift) >> (32 - kBits); };
    sum += code(weights) * code(x);
  }
  return sum;
}

ALWAYS_INLINE void add_to(Ints& sum, Ints term) {
#if defined(__AVX2__)
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term));  // or GCC reorders the sums, and spills them
#else
  sum += term;
#endif
}

ALWAYS_INLINE void add_dot(Int16Format, Ints& sum, Ints weights, Ints x) {
#if EAGLE_VNNI
  VNNI("vpdpwssd", sum, weights, x);
#elif defined(__AVX512F__)
  add_to(sum, (Ints)_mm512_madd_epi16((__m512i)weights, (__m512i)x));
#elif defined(__AVX2__)
  add_to(sum, (Ints)_mm256_madd_epi16((__m256i)weights, (__m256i)x));
#elif defined(__SSE2__)
  add_to(sum, (Ints)_mm_madd_epi16((__m128i)weights, (__m128i)x));
#elif defined(__aarch64__)
  const int16x8_t w = (int16x8_t)weights, a = (int16x8_t)x;
  sum += (Ints)vpaddq_s32(vmull_s16(vget_low_s16(w), vget_low_s16(a)), vmull_high_s16(w, a));
#else
  add_to(sum, portable_dot<int16_t>(weights, x));
#endif
}

// x86 multiplies unsigned bytes by signed ones. Under VNNI, the weights are stored with 128 added.
// Without it, pairs of such products would saturate, so the weights give their signs to `x`.
ALWAYS_INLINE void add_dot(Int8Format, Ints& sum, Ints weights, Ints x) {
#if EAGLE_VNNI
  VNNI("vpdpbusd", sum, weights, x);
#elif defined(__AVX512F__)
  const __m512i w = (__m512i)weights, a = (__m512i)x;
  const __m512i signed_x = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), __m512i{}, a);
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), signed_x);
  add_to(sum, (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  const __m256i w = (__m256i)weights;
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)x, w));
  add_to(sum, (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#elif defined(__aarch64__)
  const int8x16_t w = (int8x16_t)weights, a = (int8x16_t)x;
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(a)), vmull_high_s8(w, a));
  sum = (Ints)vpadalq_s16((int32x4_t)sum, pairs);
#else
  add_to(sum, portable_dot<int8_t>(weights, x));
#endif
}

// Of one row, for one group.
struct RowScale {
  float scale;
  int32_t first_sum;  // cancels what an offset in the weights adds
};

struct IntegerTile {
  const char* weights;
  const float* weight_scales;  // [2, lanes]
  const char* codes;           // [blocks, kRows, kBlock]
  const RowScale* row_scales;  // [kRows]
  int64_t blocks, rows;
  WeightPrefetcher prefetcher;
};

ALWAYS_INLINE void add_scaled(Floats& sum, Ints products, const float* weight_scales, float scale) {
  sum = multiply_add(to_floats(products) * load(weight_scales), splat(scale), sum);
}

template <class TheFormat>
struct VectorTiles {
  typedef TheFormat Format;
  typedef typename Format::Code Code;
  static constexpr bool kIsInt8 = sizeof(Code) == 1;
  static constexpr int kRows = kRegisters == 32 ? 12 : kIsInt8 && !EAGLE_VNNI ? 4 : 6;
  static constexpr int kPasses = 1;  // over a group, each for a part of the panel's outputs
  static constexpr int kWeightOffset = kIsInt8 && EAGLE_VNNI ? 128 : 0;
  static constexpr int64_t kBlockBytes = kBlock * sizeof(Code);  // of one row or one output

  // One group, from [2 * lanes, inputs] to [words, 2 * lanes, a word's codes].
  static void pack(const Code* codes, int64_t inputs, int64_t blocks, char* out) {
    for (int64_t k = 0; k < blocks * kBlock; k += 4 / sizeof(Code)) {
      for (int output = 0; output < 2 * kLanes; output++, out += 4) {
        const uint32_t word =
            load<uint32_t>(codes + output * inputs + k) ^ kWeightOffset * 0x01010101u;
        std::memcpy(out, &word, 4);
      }
    }
  }

  static ALWAYS_INLINE void store_inputs(char* block, int64_t row, int64_t input, Ints codes) {
    store_codes<Code>(block + row * kBlockBytes + input * sizeof(Code), codes);
  }

  static void begin() {}

  static ALWAYS_INLINE void accumulate(IntegerTile& tile, int, Sums* sums) {
    with_constant<kRows>(tile.rows, [&](auto rows) { accumulate_rows<rows>(tile, sums); });
  }

 private:
  template <int Rows>
  static __attribute__((noinline)) void accumulate_rows(IntegerTile& tile, Sums* sums) {
    Ints first[Rows], second[Rows];
    UNROLL for (int row = 0; row < Rows; row++) {
      first[row] = second[row] = Ints{} + (kWeightOffset ? tile.row_scales[row].first_sum : 0);
    }
    constexpr int kWordBytes = 8 * kLanes, kWords = kBlockBytes / 4;
    constexpr int kRoundWords = WeightPrefetcher::kRoundBytes / kWordBytes;
    const char *weights = tile.weights, *codes = tile.codes;
    WeightPrefetcher prefetcher = tile.prefetcher;
    for (int64_t block = tile.blocks; block--; codes += (kRows - 1) * kBlockBytes) {
      ROLLED for (int round = 0; round < kWords / kRoundWords; round++) {
        prefetcher.next_round();
        UNROLL for (int word = 0; word < kRoundWords; word++) {
          prefetcher.fetch_for<kWordBytes>(word * kWordBytes);
          const Ints first_weights = load<Ints>(weights),
                     second_weights = load<Ints>(weights + 4 * kLanes);
          UNROLL for (int row = 0; row < Rows; row++) {
            const Ints x = Ints{} + load<int32_t>(codes + row * kBlockBytes);
            add_dot(Format{}, first[row], first_weights, x);
            add_dot(Format{}, second[row], second_weights, x);
          }
          weights += 8 * kLanes;
          codes += 4;
        }
      }
    }
    tile.prefetcher = prefetcher;
    const float* weight_scales = tile.weight_scales;
    const RowScale* row_scales = tile.row_scales;
    UNROLL for (int row = 0; row < Rows; row++) {
      add_scaled(sums[row].first, first[row], weight_scales, row_scales[row].scale);
      add_scaled(sums[row].second, second[row], weight_scales + kLanes, row_scales[row].scale);
    }
  }
};

}  // namespace eagle
