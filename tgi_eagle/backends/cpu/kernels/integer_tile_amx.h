// The same integer products on Intel's AMX, which multiplies 16 rows by 16 outputs of 64 bytes.
//
// An int16 is a signed high byte and an unsigned low one, so its product is four products of bytes.
// Their sum may wrap on the way, and is exact in the end, since that fits 32 bits.
// For a few rows the vector units are faster, so each type has tiles for them on the same weights.
#pragma once

#include "integer_tile.h"

namespace eagle {

struct AmxBase {
  static constexpr int kRows = 16;
  static constexpr int64_t kTileBytes = 16 * 64;

  // For each task, since PyTorch's libraries configure the same registers.
  static void begin() {
    struct alignas(64) Config {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Config kConfig;
    asm volatile("ldtilecfg %0" : : "m"(kConfig) : "memory");
  }

 protected:
  // Whole rounds, since the loads of tiles leave no room for idle fetches.
  static ALWAYS_INLINE void fetch_block(WeightPrefetcher& prefetcher) {
    prefetcher.fetch_rounds_for(2 * kTileBytes);
  }
};

template <class Format>
struct AmxTiles;

template <>
struct AmxTiles<Int8Format> : AmxBase {
  typedef Int8Format Format;
  typedef VectorTiles<Format> ForFewRows;
  static constexpr int kPasses = 1, kWeightOffset = ForFewRows::kWeightOffset;
  static constexpr auto pack = ForFewRows::pack;

  static ALWAYS_INLINE void store_inputs(char* block, int64_t row, int64_t input, Ints codes) {
    store_codes<int8_t>(block + row * kBlock + input, codes);
  }

  static ALWAYS_INLINE void accumulate(IntegerTile& tile, int, Sums* sums) {
    const char *weights = tile.weights, *codes = tile.codes;
    _tile_zero(0);
    _tile_zero(1);
    for (int64_t block = tile.blocks; block--; weights += 2 * kTileBytes, codes += kTileBytes) {
      _tile_stream_loadd(4, codes, 64);
      _tile_loadd(6, weights, 128);
      _tile_dpbsud(0, 4, 6);
      _tile_loadd(7, weights + 64, 128);
      _tile_dpbsud(1, 4, 7);
      fetch_block(tile.prefetcher);
    }
    Ints first[kRows], second[kRows];
    _tile_stored(0, first, 64);
    _tile_stored(1, second, 64);
    for (int64_t row = 0; row < tile.rows; row++) {
      const auto [scale, first_sum] = tile.row_scales[row];
      add_scaled(sums[row].first, first[row] + first_sum, tile.weight_scales, scale);
      add_scaled(sums[row].second, second[row] + first_sum, tile.weight_scales + kLanes, scale);
    }
  }
};

// Joins the two bytes of each weight again. A lane pair then holds one output's four inputs.
struct SplitInt16Tiles : VectorTiles<Int16Format> {
  static constexpr int kPasses = 2;

  static ALWAYS_INLINE void accumulate(IntegerTile& tile, int pass, Sums* sums) {
    with_constant<kRows>(tile.rows, [&](auto rows) { accumulate_rows<rows>(tile, pass, sums); });
  }

 private:
  template <int Rows>
  static __attribute__((noinline)) void accumulate_rows(IntegerTile& tile, int pass, Sums* sums) {
    constexpr int64_t kTileBytes = AmxBase::kTileBytes;
    Ints first[Rows] = {}, second[Rows] = {};
    constexpr int kRoundWords = WeightPrefetcher::kRoundBytes / 128;
    WeightPrefetcher prefetcher = tile.prefetcher;
    const char *weights = tile.weights, *codes = tile.codes;
    for (int64_t block = tile.blocks; block--;
         weights += kTileBytes, codes += (kRows - 1) * kBlockBytes) {
      ROLLED for (int round = 0; round < 16 / kRoundWords; round++) {
        prefetcher.next_round();
        UNROLL for (int word = 0; word < kRoundWords; word++, weights += 64, codes += 8) {
          prefetcher.fetch_for<128>(word * 128);
          const auto high = load<__m512i>(weights), low = load<__m512i>(weights + kTileBytes);
          const Ints first_weights = (Ints)_mm512_unpacklo_epi8(low, high);
          const Ints second_weights = (Ints)_mm512_unpackhi_epi8(low, high);
          UNROLL for (int row = 0; row < Rows; row++) {
            const Ints x = (Ints)_mm512_set1_epi64(load<int64_t>(codes + row * kBlockBytes));
            add_dot(Format{}, first[row], first_weights, x);
            add_dot(Format{}, second[row], second_weights, x);
          }
        }
      }
    }
    tile.prefetcher = prefetcher;
    UNROLL for (int row = 0; row < Rows; row++) {
      const Floats a = (Floats)first[row], b = (Floats)second[row];
      const Ints products =
          (Ints)_mm512_shuffle_ps(a, b, 0x88) + (Ints)_mm512_shuffle_ps(a, b, 0xdd);
      add_scaled(pass ? sums[row].second : sums[row].first, products,
                 tile.weight_scales + pass * kLanes, tile.row_scales[row].scale);
    }
  }
};

template <>
struct AmxTiles<Int16Format> : AmxBase {
  typedef Int16Format Format;
  typedef SplitInt16Tiles ForFewRows;
  static constexpr int kPasses = 2;  // three sums for each of a panel's halves
  static constexpr int kWeightOffset = 0;

  // One group, to [halves, blocks, high or low byte, 16 words, 16 outputs, 4 inputs].
  static void pack(const int16_t* codes, int64_t inputs, int64_t blocks, char* out) {
    for (const int16_t* half : {codes, codes + 16 * inputs}) {
      for (int64_t k = 0; k < blocks * kBlock; k += 4) {
        for (int output = 0; output < 16; output++, out += 4) {
          UNROLL for (int i = 0; i < 4; i++) {
            out[i] = half[output * inputs + k + i] >> 8;
            out[kTileBytes + i] = half[output * inputs + k + i];
          }
        }
        if ((k + 4) % kBlock == 0) out += kTileBytes;
      }
    }
  }

  static ALWAYS_INLINE void store_inputs(char* block, int64_t row, int64_t input, Ints codes) {
    store_codes<int8_t>(block + row * kBlock + input, codes >> 8);
    store_codes<int8_t>(block + kTileBytes + row * kBlock + input, codes);
  }

  static ALWAYS_INLINE void accumulate(IntegerTile& tile, int pass, Sums* sums) {
    const char *weights = tile.weights, *codes = tile.codes;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    for (int64_t block = tile.blocks; block--; weights += 2 * kTileBytes, codes += 2 * kTileBytes) {
      _tile_stream_loadd(4, codes, 64);
      _tile_loadd(6, weights, 64);
      _tile_dpbssd(0, 4, 6);
      _tile_loadd(7, weights + kTileBytes, 64);
      _tile_dpbsud(1, 4, 7);
      _tile_stream_loadd(5, codes + kTileBytes, 64);
      _tile_dpbusd(1, 5, 6);
      _tile_dpbuud(2, 5, 7);
      fetch_block(tile.prefetcher);
    }
    Words high[kRows], middle[kRows], low[kRows];
    _tile_stored(0, high, 64);
    _tile_stored(1, middle, 64);
    _tile_stored(2, low, 64);
    for (int64_t row = 0; row < tile.rows; row++) {
      const Ints products = (Ints)((high[row] << 16) + (middle[row] << 8) + low[row]);
      add_scaled(pass ? sums[row].second : sums[row].first, products,
                 tile.weight_scales + pass * kLanes, tile.row_scales[row].scale);
    }
  }
};

}  // namespace eagle
