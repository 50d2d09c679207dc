// The product of a tile of rows, rounded to int16, and one span of a panel of integer codes.
//
// A span of a row has one scale, which takes its largest magnitude to 32,767. A code less its zero
// is at most 255 in magnitude, and 256 * 32,767 * 255 < 2^31, so the sum of a run is exact.
#pragma once

#include "integer_tile.h"
#include "scaled_tile.h"

namespace eagle {

struct Int16Tiles {
  typedef WidenedShorts Widened;
  static constexpr int64_t kSpanBlocks = 8;
  static constexpr int kRows = kRegisters == 32 ? 12 : 6;
  static constexpr int kPackedRows = kRegisters == 32 ? 8 : 4;

  // One block of one row.
  struct Block {
    int16_t codes[kColumnBlock];  // in the order of `Codes::pair`
    int32_t minus_sum;            // of the codes of the run that starts here
    int32_t default_offset;       // that times the default zero
    float scale;                  // of the span that starts here
  };

  // One span of a row, whose blocks lie `stride` apart.
  template <class Codes>
  static void prepare(const float* values, const Span& span, Block* out, int64_t stride) {
    const Rounding rounding = rounding_of<ByLargest>(values, span.blocks * kColumnBlock);
    out->scale = rounding.scale;
    for (int64_t block = 0; block < span.blocks;) {
      Block& first = out[block * stride];
      Ints total{};
      for (int64_t run = span.run_at(block); run--; block++, values += kColumnBlock) {
        UNROLL for (int i = 0; i < kColumnBlock; i += 2 * kLanes) {
          Ints low{}, high{};
          if (rounding.factor) {
            low = round_to_ints(load(values + i) * rounding.factor);
            high = round_to_ints(load(values + i + kLanes) * rounding.factor);
          }
          const Words pairs =
              paired<Codes::kColumns / 2>(low, high, std::make_index_sequence<kLanes>{});
          std::memcpy(out[block * stride].codes + i, &pairs, sizeof pairs);
          total += low + high;
        }
      }
      first.minus_sum = -sum_lanes(total);
      first.default_offset = first.minus_sum * Codes::kDefaultZero;
    }
  }

  template <class Codes>
  static ALWAYS_INLINE void widen(const ScaledPanel& panel, int64_t group, const char* codes,
                                  int64_t blocks, Floats* out) {
    const Ints first = panel.zeros_of<Codes>(group, 0), second = panel.zeros_of<Codes>(group, 1);
    const Shorts zeros[] = {(Shorts)(first | first << 16), (Shorts)(second | second << 16)};
    for (int64_t step = blocks * kBlockSteps<Codes>; step--; codes += Codes::kStepBytes) {
      const Ints words[] = {load<Ints>(codes), load<Ints>(codes + 4 * kLanes)};
      UNROLL for (int i = 0; i < Codes::kColumns / 2; i++) {
        UNROLL for (int v = 0; v < 2; v++)* out++ =
            (Floats)((Shorts)Codes::pair(words[v], i) - zeros[v]);
      }
    }
  }

  template <class Codes, int Rows>
  static __attribute__((noinline)) void accumulate(ScaledTile& tile, const Block* x, Sums* sums) {
    // A second chain of sums hides the latency of the first, and its int4 codes stay 16 times
    // too large, which saves a shift.
    constexpr int kChains = Codes::kHasZero && Rows <= (EAGLE_VNNI ? 2 : 1) ? 2 : 1;
    constexpr int kRaised = kChains == 2 && Codes::kColumns == 8 ? 4 : 0;
    constexpr int kPairs = Codes::kColumns / 2;
    constexpr int kRoundSteps = Rows <= 2 ? kBlockSteps<Codes> : 4 / kPairs;
    const ScaledPanel panel = tile.panel;
    const Span& span = tile.span;
    const Block* const first = x;
    const char* codes = tile.codes;
    WeightPrefetcher prefetcher = tile.prefetcher;
    Sums spanned[Rows];
    UNROLL for (int row = 0; row < Rows; row++) spanned[row] = Sums{};
    for (int64_t block = 0, group = tile.group; block < span.blocks; group++) {
      Ints runs[kChains][Rows][2] = {};
      if (Codes::kHasZero && panel.zeros) {
        UNROLL for (int v = 0; v < 2; v++) {
          const Ints zeros = panel.zeros_of<Codes>(group, v);
          UNROLL for (int row = 0; row < Rows; row++) runs[0][row][v] = zeros * x[row].minus_sum;
        }
      } else if (Codes::kHasZero) {
        UNROLL for (int row = 0; row < Rows; row++) runs[0][row][0] = runs[0][row][1] =
            Ints{} + x[row].default_offset;
      }
      const int64_t end = block + span.run_at(block);
      do {
        prefetcher.advance(tile.fetched_bytes);
        const int16_t* inputs = x->codes;
        ROLLED for (int round = 0; round < kBlockSteps<Codes> / kRoundSteps; round++) {
          UNROLL for (int step = 0; step < kRoundSteps; step++, codes += Codes::kStepBytes) {
            const Ints words[] = {load<Ints>(codes), load<Ints>(codes + 4 * kLanes)};
            UNROLL for (int i = 0; i < kPairs; i++, inputs += 2) {
              const int chain = kChains == 2 && (i == 1 || i == 2), raised = chain * kRaised;
              const Ints weights[] = {Codes::pair(words[0], i, raised),
                                      Codes::pair(words[1], i, raised)};
              UNROLL for (int row = 0; row < Rows; row++) {
                const Ints both = Ints{} + load<int32_t>((const char*)inputs + row * sizeof(Block));
                add_dot(Int16Format{}, runs[chain][row][0], weights[0], both);
                add_dot(Int16Format{}, runs[chain][row][1], weights[1], both);
              }
            }
          }
        }
        x += Rows;
      } while (++block < end);
      const Sums scales = panel.scales_of(group);
      Sums* own = Rows > 2 ? kept_in_memory(spanned) : spanned;
      UNROLL for (int row = 0; row < Rows; row++) {
        const auto total = [&](int v) __attribute__((always_inline)) {
          if (kChains == 1) return to_floats(runs[0][row][v]);
          return to_floats(runs[0][row][v] + (runs[kChains - 1][row][v] >> kRaised));
        };
        own[row].first = multiply_add(total(0), scales.first, own[row].first);
        own[row].second = multiply_add(total(1), scales.second, own[row].second);
      }
    }
    tile.prefetcher = prefetcher;
    UNROLL for (int row = 0; row < Rows; row++) {
      const Floats scale = splat(first[row].scale);
      sums[row].first = multiply_add(spanned[row].first, scale, sums[row].first);
      sums[row].second = multiply_add(spanned[row].second, scale, sums[row].second);
    }
  }

 private:
  struct ByLargest {
    static float factor(const float*, int64_t, float largest) { return 32767.f / largest; }
  };

  // Two vectors of inputs as one of int16 pairs, whose members were `Apart` from each other.
  template <int Apart, size_t... Lane>
  static ALWAYS_INLINE Words paired(Ints low, Ints high, std::index_sequence<Lane...>) {
#if defined(__clang__)
    const Ints first = __builtin_shufflevector(low, high, (Lane + Lane / Apart * Apart)...);
    const Ints second =
        __builtin_shufflevector(low, high, (Lane + Lane / Apart * Apart + Apart)...);
#else
    const Ints places = {Lane + Lane / Apart * Apart...};
    const Ints first = __builtin_shuffle(low, high, places);
    const Ints second = __builtin_shuffle(low, high, places + Apart);
#endif
    return ((Words)first & 0xffff) | (Words)second << 16;
  }
};

}  // namespace eagle
