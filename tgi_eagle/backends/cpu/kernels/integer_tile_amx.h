// The same integer products on Intel's AMX, which multiplies 16 rows by 16 outputs of 64 bytes.
//
// An int16 is a signed high byte and an unsigned low one, so its product is four products of bytes.
// Their sum may wrap on the way, and is exact in the end, since that fits 32 bits.
#pragma once

#include "integer_tile.h"

namespace eagle {

struct AmxBase {
  static constexpr int kRows = 16, kWeightOffset = 0;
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
  // One byte of each code of [16 outputs, 64 inputs], as [16 words, 16 outputs, 4].
  template <class Code>
  static char* pack_tile(const Code* codes, int64_t inputs, int shift, char* out) {
    for (int k = 0; k < kBlock; k += 4) {
      for (int output = 0; output < 16; output++) {
        UNROLL for (int i = 0; i < 4; i++) *out++ = codes[output * inputs + k + i] >> shift;
      }
    }
    return out;
  }

  static ALWAYS_INLINE void fetch(const char*& prefetch, int64_t lines) {
    for (; lines--; prefetch += 64) prefetch_weights(prefetch);
  }
};

template <class Format>
struct AmxTiles;

template <>
struct AmxTiles<Int8Format> : AmxBase {
  typedef Int8Format Format;
  static constexpr int kPasses = 1;

  static void pack(const int8_t* codes, int64_t inputs, int64_t blocks, char* out) {
    for (int64_t k = 0; k < blocks * kBlock; k += kBlock)
      out = pack_tile(codes + 16 * inputs + k, inputs, 0, pack_tile(codes + k, inputs, 0, out));
  }

  static ALWAYS_INLINE void store_inputs(char* block, int64_t row, int64_t input, Ints codes) {
    store_codes<int8_t>(block + row * kBlock + input, codes);
  }

  static ALWAYS_INLINE void accumulate(const IntegerTile& tile, int, Sums* sums) {
    const char *weights = tile.weights, *codes = tile.codes, *prefetch = tile.prefetch;
    _tile_zero(0);
    _tile_zero(1);
    for (int64_t block = tile.blocks; block--; weights += 2 * kTileBytes, codes += kTileBytes) {
      _tile_stream_loadd(4, codes, 64);
      _tile_loadd(6, weights, 64);
      _tile_dpbssd(0, 4, 6);
      _tile_loadd(7, weights + kTileBytes, 64);
      _tile_dpbssd(1, 4, 7);
      fetch(prefetch, tile.prefetch_lines);
    }
    Ints first[kRows], second[kRows];
    _tile_stored(0, first, 64);
    _tile_stored(1, second, 64);
    for (int64_t row = 0; row < tile.rows; row++) {
      const float scale = tile.row_scales[row].scale;
      add_scaled(sums[row].first, first[row], tile.weight_scales, scale);
      add_scaled(sums[row].second, second[row], tile.weight_scales + kLanes, scale);
    }
  }
};

template <>
struct AmxTiles<Int16Format> : AmxBase {
  typedef Int16Format Format;
  static constexpr int kPasses = 2;  // three sums for each of a panel's halves

  static void pack(const int16_t* codes, int64_t inputs, int64_t blocks, char* out) {
    for (const int16_t* half : {codes, codes + 16 * inputs}) {
      for (int64_t k = 0; k < blocks * kBlock; k += kBlock)
        out = pack_tile(half + k, inputs, 0, pack_tile(half + k, inputs, 8, out));
    }
  }

  static ALWAYS_INLINE void store_inputs(char* block, int64_t row, int64_t input, Ints codes) {
    store_codes<int8_t>(block + row * kBlock + input, codes >> 8);
    store_codes<int8_t>(block + kTileBytes + row * kBlock + input, codes);
  }

  static ALWAYS_INLINE void accumulate(const IntegerTile& tile, int pass, Sums* sums) {
    const char *weights = tile.weights, *codes = tile.codes, *prefetch = tile.prefetch;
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
      fetch(prefetch, tile.prefetch_lines);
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
