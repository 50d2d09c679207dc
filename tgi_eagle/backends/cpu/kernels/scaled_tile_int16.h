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
  // Up to this many tiles of this many rows read the codes as they are packed.
  static constexpr int kPackedRows = kRegisters == 32 ? 8 : 4, kPackedTiles = 2;

  // One block of one row.
  struct Block {
    int16_t codes[kColumnBlock];  // in the order of `Codes::pair`
    int32_t minus_sum;            // of the codes of the run that starts here
    int32_t default_offset;       // that times the default zero
    float scale;                  // of the span that starts here
    int32_t ends_run;             // a flag here leaves the loops fewer counters to keep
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
        out[block * stride].ends_run = !run;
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
        *out++ = (Floats)((Shorts)Codes::pair(words[0], i) - zeros[0]);
        *out++ = (Floats)((Shorts)Codes::pair(words[1], i) - zeros[1]);
      }
    }
  }

  template <class Codes, int Rows>
  static ALWAYS_INLINE void accumulate(const ScaledTile& tile, WeightPrefetcher& prefetcher,
                                       const Block* x, Sums* sums) {
    // A second chain of sums hides the latency of the first, and its int4 codes stay 16 times
    // too large, which saves a shift.
    constexpr int kFewRows = !EAGLE_VNNI ? 1 : kRegisters == 32 ? 3 : 2;
    constexpr bool kHasOthers = !Codes::kIsWidened && Rows <= kFewRows;
    constexpr int kRaised = kHasOthers && Codes::kColumns == 8 ? 4 : 0;
    constexpr int kPairs = Codes::kColumns / 2;
    constexpr int kRoundSteps = Rows <= 4 ? 4 : 4 / kPairs;
    const ScaledPanel panel = tile.panel;
    const Block *const start = x, *const end = x + tile.span.blocks * Rows;
    const char* codes = tile.codes;
    int64_t group = tile.group;
    Sums spanned[Rows];
    clear<Rows>(spanned);
    do {
      if (Rows > 2) keep_in_memory(spanned);
      Ints first[Rows], second[Rows], other_first[Rows], other_second[Rows];
      UNROLL for (int row = 0; row < Rows; row++) {
        first[row] = second[row] = Ints{} + (Codes::kHasZero ? x[row].default_offset : 0);
        other_first[row] = other_second[row] = Ints{};
      }
      if (Codes::kHasZero && __builtin_expect(panel.zeros != nullptr, 0)) {
        UNROLL for (int row = 0; row < Rows; row++) {
          first[row] = panel.zeros_of<Codes>(group, 0) * x[row].minus_sum;
          second[row] = panel.zeros_of<Codes>(group, 1) * x[row].minus_sum;
        }
      }
      do {
        prefetcher.advance(tile.fetched_bytes);
        const char* inputs = reinterpret_cast<const char*>(x->codes);
        ROLLED for (int round = 0; round < kBlockSteps<Codes> / kRoundSteps; round++) {
          UNROLL for (int step = 0; step < kRoundSteps; step++, codes += Codes::kStepBytes) {
            Ints first_words = load<Ints>(codes), second_words = load<Ints>(codes + 4 * kLanes);
            if (Rows <= 4) hold_in_registers(first_words, second_words);
            UNROLL for (int i = 0; i < kPairs; i++, inputs += 4) {
              const bool is_other = kHasOthers && (i == 1 || i == 2);
              const Ints first_weights = Codes::pair(first_words, i, is_other ? kRaised : 0);
              const Ints second_weights = Codes::pair(second_words, i, is_other ? kRaised : 0);
              UNROLL for (int row = 0; row < Rows; row++) {
                const Ints pair = Ints{} + load<int32_t>(inputs + row * sizeof(Block));
                if (is_other) {
                  add_dot(Int16Format{}, other_first[row], first_weights, pair);
                  add_dot(Int16Format{}, other_second[row], second_weights, pair);
                } else {
                  add_dot(Int16Format{}, first[row], first_weights, pair);
                  add_dot(Int16Format{}, second[row], second_weights, pair);
                }
              }
            }
          }
        }
        x += Rows;
      } while (__builtin_expect(!x[-1].ends_run, 0));
      Sums scales = scales_in_units<Codes>(panel, group++);  // if const, GCC spills it
      if (Rows > 2) keep_in_memory(spanned);
      UNROLL for (int row = 0; row < Rows; row++) {
        if (kHasOthers) {
          first[row] += other_first[row] >> kRaised;
          second[row] += other_second[row] >> kRaised;
        }
        spanned[row].first = multiply_add(to_floats(first[row]), scales.first, spanned[row].first);
        spanned[row].second =
            multiply_add(to_floats(second[row]), scales.second, spanned[row].second);
      }
    } while (x < end);
    UNROLL for (int row = 0; row < Rows; row++) {
      const Floats scale = splat(start[row].scale);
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
    const Ints places = {int(Lane + Lane / Apart * Apart)...};
    const Ints first = __builtin_shuffle(low, high, places);
    const Ints second = __builtin_shuffle(low, high, places + Apart);
#endif
    return ((Words)first & 0xffff) | (Words)second << 16;
  }
};

}  // namespace eagle
