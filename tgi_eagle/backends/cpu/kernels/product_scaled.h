// Matrix products with the weights of quantised checkpoints, which stay packed in memory.
//
// A few rows widen the codes in registers. More rows share a copy of each span, widened once. Both
// do the same arithmetic in the same order, so an output does not depend on the tile, thread or
// batch.
#pragma once

#include "pool.h"
#include "scaled_tile_float.h"
#include "scaled_tile_int16.h"

namespace eagle {

// What a row has for each column of the weight: normed, gathered and padded.
inline const float* columns_of(const Product& product, int64_t row) {
  static thread_local std::vector<Floats> memory;
  const PackedLinear& layer = product.layer;
  const float* values = product.rows + row * layer.inputs;
  float* const changed = reserve<float>(memory, 2 * layer.columns);
  float* const gathered = changed + layer.columns;
  if (product.norm.weight) {
    norm_row(values, product.norm, layer.inputs, changed);
    values = changed;
  }
  if (layer.input_ids) {
    for (int64_t i = 0; i < layer.columns; i++) gathered[i] = values[layer.input_ids[i]];
    return gathered;
  }
  if (layer.columns == layer.inputs) return values;
  std::fill(std::copy_n(values, layer.inputs, gathered), gathered + layer.columns, 0.f);
  return gathered;
}

// All types of codes share these.
template <class Tiles, int Rows>
__attribute__((noinline)) void accumulate_widened(const ScaledTile& given, WeightPrefetcher& shared,
                                                  const typename Tiles::Block* x, Sums* sums) {
  const ScaledTile tile = given;
  WeightPrefetcher prefetcher = shared;
  Tiles::template accumulate<typename Tiles::Widened, Rows>(tile, prefetcher, x, sums);
  shared = prefetcher;
}

template <class Tiles, class Codes>
class ScaledProduct {
  typedef typename Tiles::Block Block;
  typedef typename Tiles::Widened Widened;
  static constexpr int kRows = Tiles::kRows;
  static_assert(Tiles::kPackedTiles <= 4, "they must make one band");
  static constexpr int kMostPackedRows = Tiles::kPackedTiles * Tiles::kPackedRows;
  // The rows are shared evenly among tiles, so the smallest widened ones need not be compiled.
  static constexpr int kUnusedSizes = [] {
    int64_t fewest = kRows;
    for (int64_t count = kMostPackedRows + 1; count < kRows * kRows; count++)
      fewest = std::min(fewest, count / ceil_div(count, kRows));
    return fewest - 1;
  }();
  // A band of tiles stays in the level-2 cache while the panels pass by.
  static constexpr int64_t kBandBytes = (kLanes == 16 ? 512 : 256) << 10, kBandTiles = 132 / kRows;

 public:
  static void run(Pool& pool, const Product& product) {
    if (!product.count) return;
    const ScaledProduct self(product);
    // A task is a part of a tile, so that the threads share even a single one.
    const int64_t parts =
        std::clamp<int64_t>(std::min(product.count / 2, pool.threads() / self.tiles_), 1, kRows);
    pool.run(self.tiles_ * parts,
             [&](int64_t task) { self.prepare(task / parts, task % parts, parts); });
    const int64_t fitting = kBandBytes / (self.blocks_ * kRows * sizeof(Block));
    const int64_t bands = ceil_div(self.tiles_, std::clamp<int64_t>(fitting, 4, kBandTiles));
    const int64_t panels = product.panels();
    pool.run(bands * panels, [&](int64_t task) {
      const int64_t band = task / panels;
      const char* end = product.end_of_share(pool, task, bands * panels, self.panels_.bytes);
      if (self.is_packed_) return self.multiply_packed(task, end);
      self.multiply_widened(task % panels, end, self.tiles_ * band / bands,
                            self.tiles_ * (band + 1) / bands);
    });
  }

 private:
  explicit ScaledProduct(const Product& product)
      : product_(product),
        panels_(product.layer, kCodeBlockBytes<Codes>),
        first_span_(product.layer, Tiles::kSpanBlocks),
        blocks_(product.layer.columns / kColumnBlock),
        is_packed_(product.count <= kMostPackedRows),
        tiles_(ceil_div(product.count, is_packed_ ? Tiles::kPackedRows : kRows)),
        packed_fetched_bytes_(fetched_bytes(tiles_)) {
    static thread_local std::vector<Floats> memory;
    rows_ = reserve<Block>(memory, product.count * blocks_);
  }

  int64_t first_row(int64_t tile) const { return product_.count * tile / tiles_; }

  void prepare(int64_t tile, int64_t part, int64_t parts) const {
    const int64_t start = first_row(tile), rows = first_row(tile + 1) - start;
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
      const float* values = columns_of(product_, start + row);
      for (Span span = first_span_; span; ++span) {
        Block* out = rows_ + start * blocks_ + span.start * rows + row;
        Tiles::template prepare<Codes>(values + span.start * kColumnBlock, span, out, rows);
      }
    }
  }

  // Each tile fetches a part of the next weights, so memory is busy during all the arithmetic.
  int64_t fetched_bytes(int64_t tiles) const { return ceil_div(panels_.bytes, blocks_ * tiles); }

  void multiply_packed(int64_t index, const char* end_of_share) const {
    const ScaledPanel panel = panels_[index];
    WeightPrefetcher prefetcher(end_of_share, 1);
    prefetcher.aim(panel.codes,
                   WeightPrefetcher::kWindowBytes + (tiles_ > 1 ? panels_.bytes / 2 : 0));
    for (int64_t i = 0; i < tiles_; i++) {
      const int64_t start = first_row(i), count = first_row(i + 1) - start;
      Sums sums[Tiles::kPackedRows];
      with_constant<Tiles::kPackedRows>(count, [&](auto rows) {
        accumulate_packed<rows>(panel, prefetcher, rows_ + start * blocks_, sums);
      });
      finish(product_, index, start, count, sums);
    }
  }

  template <int Rows>
  __attribute__((noinline)) void accumulate_packed(ScaledPanel panel, WeightPrefetcher& shared,
                                                   const Block* x, Sums* sums) const {
    WeightPrefetcher prefetcher = shared;
    clear<Rows>(sums);
    for (Span span = first_span_; span; ++span) {
      const char* codes = panel.codes + span.start * kCodeBlockBytes<Codes>;
      Tiles::template accumulate<Codes, Rows>(
          {span, panel, codes, span.group, packed_fetched_bytes_}, prefetcher,
          x + span.start * Rows, sums);
    }
    shared = prefetcher;
  }

  void multiply_widened(int64_t index, const char* end_of_share, int64_t first_tile,
                        int64_t end_tile) const {
    const int64_t tiles = end_tile - first_tile;
    int64_t starts[kBandTiles + 1];
    for (int64_t i = 0; i <= tiles; i++) starts[i] = first_row(first_tile + i);
    Sums sums[kBandTiles * kRows];
    std::fill_n(sums, starts[tiles] - starts[0], Sums{});

    const ScaledPanel panel = panels_[index];
    WeightPrefetcher prefetcher(end_of_share, 1);
    prefetcher.aim(panel.codes,
                   WeightPrefetcher::kWindowBytes + Tiles::kSpanBlocks * kCodeBlockBytes<Codes>);
    Floats codes[Tiles::kSpanBlocks * kCodeBlockBytes<Widened> / sizeof(Floats)];
    Sums scales[Tiles::kSpanBlocks];
    const ScaledPanel widened{reinterpret_cast<const char*>(scales), nullptr,
                              reinterpret_cast<const char*>(codes), kFloat32};
    Span span = first_span_;
    const ScaledTile tile{span, widened, widened.codes, 0, fetched_bytes(tiles)};
    for (; span; ++span) {
      widen(panel, span, codes, scales);
      for (int64_t i = 0; i < tiles; i++) {
        const int64_t count = starts[i + 1] - starts[i];
        const Block* x = rows_ + starts[i] * blocks_ + span.start * count;
        Sums* own = sums + (starts[i] - starts[0]);
        if (span.is_last()) prefetch_outputs(product_, index, starts[i], count);
        with_constant<kRows - kUnusedSizes>(count - kUnusedSizes, [&](auto size) {
          accumulate_widened<Tiles, kUnusedSizes + size>(tile, prefetcher, x, own);
        });
        if (span.is_last()) finish(product_, index, starts[i], count, own);
      }
    }
  }

  static void widen(const ScaledPanel& panel, const Span& span, Floats* codes, Sums* scales) {
    for (int64_t block = 0, group = span.group; block < span.blocks;
         block += span.run_at(block), group++) {
      *scales++ = scales_in_units<Codes>(panel, group);
      Tiles::template widen<Codes>(
          panel, group, panel.codes + (span.start + block) * kCodeBlockBytes<Codes>,
          span.run_at(block), codes + block * kCodeBlockBytes<Widened> / sizeof(Floats));
    }
  }

  const Product& product_;
  const ScaledPanels panels_;
  const Span first_span_;
  const int64_t blocks_;
  const bool is_packed_;  // whether the tiles read the codes as they are
  const int64_t tiles_, packed_fetched_bytes_;
  Block* rows_;  // [tiles, blocks, the tile's rows]
};

inline void multiply_scaled(Pool& pool, const Product& product) {
  with_codes(product.layer.storage, [&](auto codes) {
    typedef decltype(codes) Codes;
    if constexpr (!std::is_same_v<Codes, Fp8Codes>) {
      if (product.layer.rounds_rows) return ScaledProduct<Int16Tiles, Codes>::run(pool, product);
    }
    ScaledProduct<FloatTiles, Codes>::run(pool, product);
  });
}

}  // namespace eagle
