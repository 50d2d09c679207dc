// The product of a tile of float32 rows and one span of a panel of codes.
//
// The first halves of a run's blocks are one chain of multiply-adds, and the second halves another.
// Each is scaled and added to the output. A small tile works on both at once, to hide their
// latency.
#pragma once

#include "scaled_tile.h"

namespace eagle {

struct FloatTiles {
  typedef WidenedFloats Widened;
  static constexpr int64_t kSpanBlocks = 4;
  static constexpr int kRows = kRegisters == 32 ? 8 : 6;
  static constexpr int kPackedRows = 4, kPackedTiles = 1;

  // One block of one row.
  struct Block {
    float values[kColumnBlock];
  };

  // One span of a row, whose blocks lie `stride` apart.
  template <class Codes>
  static void prepare(const float* values, const Span& span, Block* out, int64_t stride) {
    for (int64_t block = 0; block < span.blocks; block++)
      out[block * stride] = load<Block>(values + block * kColumnBlock);
  }

  template <class Codes>
  static ALWAYS_INLINE void widen(const ScaledPanel& panel, int64_t group, const char* codes,
                                  int64_t blocks, Floats* out) {
    const Sums zeros = panel.float_zeros_of<Codes>(group);
    for (int64_t step = blocks * kBlockSteps<Codes>; step--; codes += Codes::kStepBytes) {
      UNROLL for (int i = 0; i < Codes::kColumns; i++) {
        const Sums weights = Codes::column(codes, i, zeros);
        *out++ = weights.first;
        *out++ = weights.second;
      }
    }
  }

  template <class Codes, int Rows>
  static ALWAYS_INLINE void accumulate(const ScaledTile& tile, WeightPrefetcher& prefetcher,
                                       const Block* x, Sums* sums) {
    constexpr int kChains = Rows <= 2 ? 2 : 1, kSums = kChains * Rows;
    constexpr int kHalf = kColumnBlock / 2, kHalfBytes = kCodeBlockBytes<Codes> / 2;
    const ScaledPanel panel = tile.panel;
    const Span& span = tile.span;
    const int64_t fetched_bytes = ceil_div(tile.fetched_bytes * kChains, 2);
    for (int64_t start = 0, group = tile.group; start < span.blocks; group++) {
      const int64_t end = start + span.run_at(start);
      const Sums zeros = panel.float_zeros_of<Codes>(group);
      ROLLED for (int half = 0; half < 2; half += kChains) {
        Floats first[kSums], second[kSums];
        UNROLL for (int sum = 0; sum < kSums; sum++) first[sum] = second[sum] = Floats{};
        int64_t block = start;
        do {
          prefetcher.advance(fetched_bytes);
          const char* codes = tile.codes + (2 * block + half) * kHalfBytes;
          const float* inputs = reinterpret_cast<const float*>(x + block * Rows) + half * kHalf;
          ROLLED for (int step = 0; step < kHalf / Codes::kColumns; step++) {
            UNROLL for (int i = 0; i < Codes::kColumns; i++, inputs++) {
              UNROLL for (int chain = 0; chain < kChains; chain++) {
                const Sums weights = Codes::column(codes + chain * kHalfBytes, i, zeros);
                UNROLL for (int row = 0; row < Rows; row++) {
                  const Floats input = splat(inputs[row * kColumnBlock + chain * kHalf]);
                  const int sum = chain * Rows + row;
                  first[sum] = multiply_add(input, weights.first, first[sum]);
                  second[sum] = multiply_add(input, weights.second, second[sum]);
                }
              }
            }
            codes += Codes::kStepBytes;
          }
        } while (++block < end);
        Sums scales = scales_in_units<Codes>(panel, group);
        keep_in_memory(sums);
        UNROLL for (int sum = 0; sum < kSums; sum++) {
          Sums& own = sums[sum % Rows];
          own.first = multiply_add(first[sum], scales.first, own.first);
          own.second = multiply_add(second[sum], scales.second, own.second);
        }
        keep_in_memory(sums);
      }
      start = end;
    }
  }
};

}  // namespace eagle
