// A vision tower's attention: in both directions, within windows of consecutive rows.
//
// As in FlashAttention, a block of queries passes over the keys a stretch at a time, with a running
// softmax. Each lane holds one query, so a head may have any width and no sum crosses lanes.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "pool.h"
#include "rotary.h"
#include "rows.h"
#include "simd.h"
#include "types.h"

namespace eagle {

// From `qkv` [count, 3, heads, head_dim] to rows `start` and on of `out` [3, heads, rows,
// head_dim]. `cos` and `sin` [count, head_dim / 2] may be null.
inline void store_heads(Pool& pool, const float* qkv, const float* cos, const float* sin,
                        int64_t count, int64_t start, int64_t rows, int64_t heads, int64_t head_dim,
                        float* out) {
  for_each_row(pool, count, [&](int64_t row) {
    for (int64_t head = 0; head < 3 * heads; head++) {
      float* own = out + (head * rows + start + row) * head_dim;
      std::copy_n(qkv + (row * 3 * heads + head) * head_dim, head_dim, own);
      if (cos && head < 2 * heads)
        rotate(own, cos + row * head_dim / 2, sin + row * head_dim / 2, head_dim);
    }
  });
}

class EncoderBlock {
 public:
  static constexpr int kVectors = kRegisters == 16 ? 2 : 4, kQueries = kVectors * kLanes;

  // `queries` is [count, head_dim].
  EncoderBlock(const float* queries, int64_t count, int64_t head_dim, float scale)
      : count_(count), dim_(head_dim) {
    static thread_local std::vector<Floats> memory;
    queries_ = reserve<Lanes>(memory, 2 * dim_ + kStretch);
    sums_ = queries_ + dim_;
    weights_ = sums_ + dim_;
    std::fill_n(queries_, 2 * dim_, Lanes{});
    scale *= 1.44269504f;  // so that the softmax is in powers of two
    for (int64_t query = 0; query < count; query++) {
      for (int64_t channel = 0; channel < dim_; channel++)
        queries_[channel][query] = queries[query * dim_ + channel] * scale;
    }
    for (Floats& maximum : maxima_.of) maximum = splat(-INFINITY);
  }

  // Both are [count, head_dim].
  void attend(const float* keys, const float* values, int64_t count) {
    for (int64_t first = 0; first < count; first += kStretch) {
      const int64_t stretch = std::min(kStretch, count - first);
      multiply<false>(keys + first * dim_, dim_, 1, stretch, queries_, dim_, weights_);
      softmax(stretch);
      multiply<true>(values + first * dim_, 1, dim_, dim_, weights_, stretch, sums_);
    }
  }

  void write(float* out, int64_t stride) {
    for (int64_t channel = 0; channel < dim_; channel++) {
      UNROLL for (int v = 0; v < kVectors; v++)
        sums_[channel].of[v] *= 1.f / totals_.of[v];
    }
    for (int64_t query = 0; query < count_; query++) {
      for (int64_t channel = 0; channel < dim_; channel++)
        out[query * stride + channel] = sums_[channel][query];
    }
  }

 private:
  static constexpr int kTileRows = 6;
  static constexpr int64_t kStretch = 48;  // keys, whose weights stay in the level-1 cache

  // A number for each query.
  struct Lanes {
    Floats of[kVectors];
    float& operator[](int64_t query) { return reinterpret_cast<float*>(of)[query]; }
  };

  // `out[i] = sum over k of matrix[i * i_stride + k * k_stride] * lanes[k]`, for i below `count`.
  // If it `Continues`, the sums start from `out`, rescaled to the new maxima.
  template <bool Continues>
  ALWAYS_INLINE void multiply(const float* matrix, int64_t i_stride, int64_t k_stride,
                              int64_t count, const Lanes* lanes, int64_t depth, Lanes* out) const {
    for (int64_t i = 0; i < count; i += kTileRows) {
      with_constant<kTileRows>(std::min<int64_t>(kTileRows, count - i), [&](auto rows) {
        multiply_tile<Continues, rows>(matrix + i * i_stride, i_stride, k_stride, lanes, depth,
                                       out + i);
      });
    }
  }

  template <bool Continues, int Rows>
  ALWAYS_INLINE void multiply_tile(const float* matrix, int64_t i_stride, int64_t k_stride,
                                   const Lanes* lanes, int64_t depth, Lanes* out) const {
    Floats sums[Rows][kVectors];
    UNROLL for (int i = 0; i < Rows; i++) {
      UNROLL for (int v = 0; v < kVectors; v++)
        sums[i][v] = Continues ? out[i].of[v] * rescales_.of[v] : Floats{};
    }
    for (int64_t k = 0; k < depth; k++, matrix += k_stride) {
      UNROLL for (int i = 0; i < Rows; i++) {
        const Floats x = splat(matrix[i * i_stride]);
        UNROLL for (int v = 0; v < kVectors; v++)
          sums[i][v] = multiply_add(x, lanes[k].of[v], sums[i][v]);
      }
    }
    UNROLL for (int i = 0; i < Rows; i++) {
      UNROLL for (int v = 0; v < kVectors; v++)
        out[i].of[v] = sums[i][v];
    }
  }

  // Turns the scores into weights, relative to the largest score so far.
  void softmax(int64_t stretch) {
    Lanes* const weights = weights_;
    Lanes maxima = maxima_, totals{};
    for (int64_t key = 0; key < stretch; key++) {
      UNROLL for (int v = 0; v < kVectors; v++)
        maxima.of[v] = larger(weights[key].of[v], maxima.of[v]);
    }
    for (int64_t key = 0; key < stretch; key++) {
      UNROLL for (int v = 0; v < kVectors; v++) {
        weights[key].of[v] = power_of_two(weights[key].of[v] - maxima.of[v]);
        totals.of[v] += weights[key].of[v];
      }
    }
    UNROLL for (int v = 0; v < kVectors; v++) {
      rescales_.of[v] = power_of_two(maxima_.of[v] - maxima.of[v]);
      totals_.of[v] = multiply_add(totals_.of[v], rescales_.of[v], totals.of[v]);
    }
    maxima_ = maxima;
  }

  const int64_t count_, dim_;
  Lanes *queries_, *sums_;  // [head_dim]
  Lanes* weights_;          // [kStretch]
  Lanes maxima_, rescales_, totals_{};
};

// `qkv` is what `store_heads` wrote. `bounds` has the first row of each window, and then `rows`.
// `out` is [stop - start, heads * head_dim], for the queries of those rows.
inline void encoder_attention(Pool& pool, const float* qkv, const int64_t* bounds, int64_t start,
                              int64_t stop, int64_t rows, int64_t heads, int64_t head_dim,
                              float scale, float* out) {
  struct Queries {
    int64_t first, count;
    const int64_t* window;
  };
  std::vector<Queries> blocks;
  for (int64_t first = start; first < stop; first += blocks.back().count) {
    while (bounds[1] <= first) bounds++;
    const int64_t end = std::min({first + EncoderBlock::kQueries, bounds[1], stop});
    blocks.push_back({first, end - first, bounds});
  }
  const int64_t part = heads * rows * head_dim, width = heads * head_dim;
  pool.run(heads * blocks.size(), [&](int64_t task) {
    const auto [first, count, window] = blocks[task % blocks.size()];
    const int64_t head = task / blocks.size();
    const float* queries = qkv + head * rows * head_dim;
    const float* keys = queries + part + window[0] * head_dim;
    EncoderBlock block(queries + first * head_dim, count, head_dim, scale);
    block.attend(keys, keys + part, window[1] - window[0]);
    block.write(out + (first - start) * width + head * head_dim, width);
  });
}

}  // namespace eagle
