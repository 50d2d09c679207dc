// Matrix products in int16 and int8: rounds the rows, then multiplies them tile by tile.
//
// A group's sum is exact, and the groups are added in order. So an output does not depend on the
// tile, thread or batch.
#pragma once

#include "integer_tile.h"
#include "pool.h"
#include "product.h"
#include "quantize.h"

#if defined(__AMX_INT8__)
#include "integer_tile_amx.h"
#endif

namespace eagle {

#if defined(__AMX_INT8__)
template <class Format>
using IntegerTiles = AmxTiles<Format>;
#else
template <class Format>
using IntegerTiles = VectorTiles<Format>;
#endif

// How a row's blocks are divided among its groups. The last group may be shorter.
struct Groups {
  Groups(int64_t inputs, int64_t group_size)
      : blocks(ceil_div(inputs, kBlock)),
        each(group_size / kBlock),
        count(ceil_div(blocks, each)) {}
  int64_t blocks_of(int64_t group) const { return std::min(each, blocks - group * each); }
  const int64_t blocks, each, count;
};

template <class Tiles>
class IntegerProduct {
  typedef typename Tiles::Format Format;
  typedef typename Format::Code Code;
  static constexpr int kRows = Tiles::kRows;
  // For one block of inputs.
  static constexpr int64_t kTileBytes = kRows * kBlock * sizeof(Code);
  static constexpr int64_t kPanelBytes = 2 * kLanes * kBlock * sizeof(Code);
  // A band of tiles stays in the level-2 cache while the panels pass by.
  static constexpr int64_t kBandBytes = (kLanes == 16 ? 512 : 256) << 10, kBandTiles = 128 / kRows;

 public:
  // From [panels, 2, lanes, padded inputs] to as many bytes, in the order of their use.
  static void pack(Pool& pool, const void* all, int64_t panels, const Groups& groups, char* out) {
    const Code* codes = static_cast<const Code*>(all);
    const int64_t inputs = groups.blocks * kBlock;
    pool.run(panels, [&](int64_t panel) {
      for (int64_t group = 0; group < groups.count; group++) {
        const int64_t block = group * groups.each;
        Tiles::pack(codes + panel * 2 * kLanes * inputs + block * kBlock, inputs,
                    groups.blocks_of(group), out + (panel * groups.blocks + block) * kPanelBytes);
      }
    });
  }

  static void run(Pool& pool, const Product& product) {
    if (!product.count) return;
    const IntegerProduct self(product);
    // A task is a part of a tile, so that the threads share even a single one.
    const int64_t parts =
        std::clamp<int64_t>(std::min(product.count / 2, pool.threads() / self.tiles_), 1, kRows);
    pool.run(self.tiles_ * parts,
             [&](int64_t task) { self.quantize(task / parts, task % parts, parts); });
    const int64_t fitting = kBandBytes / (self.groups_.blocks * kTileBytes);
    const int64_t bands = ceil_div(self.tiles_, std::clamp<int64_t>(fitting, 4, kBandTiles));
    const int64_t panels = product.panels();
    pool.run(bands * panels, [&](int64_t task) {
      const int64_t band = task / panels;
      const char* end =
          product.end_of_share(pool, task, bands * panels, self.groups_.blocks * kPanelBytes);
      self.multiply(task % panels, end, self.tiles_ * band / bands,
                    self.tiles_ * (band + 1) / bands);
    });
  }

 private:
  explicit IntegerProduct(const Product& product)
      : product_(product),
        groups_(product.layer.inputs, product.layer.group_size),
        tiles_(ceil_div(product.count, kRows)) {
    static thread_local std::vector<Floats> codes, row_scales;
    codes_ = reserve<char>(codes, tiles_ * groups_.blocks * kTileBytes);
    row_scales_ = reserve<RowScale>(row_scales, tiles_ * groups_.count * kRows);
  }

  int64_t first_row(int64_t tile) const { return product_.count * tile / tiles_; }

  char* codes_of(int64_t tile, int64_t group) const {
    return codes_ + (tile * groups_.blocks + group * groups_.each) * kTileBytes;
  }

  RowScale* row_scales_of(int64_t tile, int64_t group) const {
    return row_scales_ + (tile * groups_.count + group) * kRows;
  }

  void quantize(int64_t tile, int64_t part, int64_t parts) const {
    static thread_local std::vector<Floats> memory;
    const int64_t inputs = product_.layer.inputs, padded = groups_.blocks * kBlock;
    const int64_t start = first_row(tile), rows = first_row(tile + 1) - start;
    float* const changed = reserve<float>(memory, padded);
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
      const float* values = product_.rows + (start + row) * inputs;
      if (product_.norm.weight || padded > inputs || Format::kIsTransformed) {
        if (product_.norm.weight) norm_row(values, product_.norm, inputs, changed);
        else std::copy_n(values, inputs, changed);
        std::fill(changed + inputs, changed + padded, 0.f);
        if constexpr (Format::kIsTransformed) Format::transform(changed, padded);
        values = changed;
      }
      for (int64_t group = 0; group < groups_.count; group++) {
        row_scales_of(tile, group)[row] =
            quantize_group(values + group * groups_.each * kBlock, groups_.blocks_of(group), row,
                           codes_of(tile, group));
      }
    }
  }

  static RowScale quantize_group(const float* values, int64_t blocks, int64_t row, char* out) {
    const Rounding rounding = rounding_of<Format>(values, blocks * kBlock);
    Ints total{};
    for (; blocks--; values += kBlock, out += kTileBytes) {
      UNROLL for (int input = 0; input < kBlock; input += kLanes) {
        Ints codes{};
        if (rounding.factor) codes = round_to_ints(load(values + input) * rounding.factor);
        Tiles::store_inputs(out, row, input, codes);
        total += codes;
      }
    }
    return {rounding.scale, -Tiles::kWeightOffset * sum_lanes(total)};
  }

  void multiply(int64_t panel, const char* end_of_share, int64_t first_tile,
                int64_t end_tile) const {
    const PackedLinear& layer = product_.layer;
    const int64_t tiles = end_tile - first_tile;
    int64_t starts[kBandTiles + 1];
    for (int64_t i = 0; i <= tiles; i++) starts[i] = first_row(first_tile + i);
    Sums sums[kBandTiles * kRows];
    std::fill_n(sums, starts[tiles] - starts[0], Sums{});

    IntegerTile tile;
    tile.weights = static_cast<const char*>(layer.panels) + panel * groups_.blocks * kPanelBytes;
    tile.weight_scales = layer.scales + panel * groups_.count * 2 * kLanes;
    // Each tile fetches a part of the next weights, so memory is busy during all the arithmetic.
    tile.prefetcher = WeightPrefetcher(end_of_share, tiles);
    Tiles::begin();
    for (int64_t group = 0; group < groups_.count; group++, tile.weight_scales += 2 * kLanes) {
      tile.blocks = groups_.blocks_of(group);
      const int64_t bytes = tile.blocks * kPanelBytes / Tiles::kPasses;
      for (int line = 0; line < 2 * kLanes; line += 16)
        prefetch(tile.weight_scales + 8 * kLanes + line);
      for (int pass = 0; pass < Tiles::kPasses; pass++, tile.weights += bytes) {
        const bool is_last = group == groups_.count - 1 && pass == Tiles::kPasses - 1;
        tile.prefetcher.aim(tile.weights, WeightPrefetcher::kWindowBytes + (tiles > 1 ? bytes : 0));
        for (int64_t i = 0; i < tiles; i++) {
          tile.codes = codes_of(first_tile + i, group);
          tile.row_scales = row_scales_of(first_tile + i, group);
          tile.rows = starts[i + 1] - starts[i];
          Sums* own = sums + (starts[i] - starts[0]);
          if (is_last) prefetch_outputs(product_, panel, starts[i], tile.rows);
          Tiles::accumulate(tile, pass, own);
          if (is_last) finish(product_, panel, starts[i], tile.rows, own);
        }
      }
    }
  }

  const Product& product_;
  const Groups groups_;
  const int64_t tiles_;
  char* codes_;           // [tiles, blocks, kTileBytes]
  RowScale* row_scales_;  // [tiles, groups, kRows]
};

template <class Format>
void multiply_integers(Pool& pool, const Product& product) {
#if defined(__AMX_INT8__)
  typedef typename AmxTiles<Format>::ForFewRows ForFewRows;
  if (product.count <= ForFewRows::kRows) return IntegerProduct<ForFewRows>::run(pool, product);
#endif
  IntegerProduct<IntegerTiles<Format>>::run(pool, product);
}

}  // namespace eagle
