// Paged attention under the visibility rule of core/step.py.
//
// A row's keys are listed in logical order before any arithmetic, so the sums are the same whatever
// page, chunk or tree slot holds them.
#pragma once

#include <algorithm>
#include <vector>

#include "norm.h"
#include "pool.h"
#include "simd.h"

namespace eagle {

// Both structures are mirrored in library.py.
struct StepPlan {
  const int64_t *logical_positions, *slots, *owners, *prefix_ends, *branch_slots, *page_table;
  const int64_t* query_rows;  // null: every row
  float* cache;               // [layers, 2, kv_heads, cache_slots, head_dim]
  int64_t rows, queries, branch_width, table_width, page_size, prefix_start, cache_slots;
};

struct AttentionLayer {
  const float *query_norm, *key_norm;  // [head_dim], or null
  int64_t heads, kv_heads, head_dim;
  int64_t window;  // 0: none
  float scale, query_eps, key_eps;
};

class Attention {
 public:
  Attention(const StepPlan& plan, const AttentionLayer& layer, int64_t layer_index, float* qkv)
      : plan_(plan),
        layer_(layer),
        qkv_(qkv),
        dim_(layer.head_dim),
        head_stride_(plan.cache_slots * dim_),
        keys_(plan.cache + layer_index * 2 * layer.kv_heads * head_stride_),
        values_(keys_ + layer.kv_heads * head_stride_) {}

  void run(Pool& pool, const float* cos, const float* sin, float* out) const {
    constexpr int64_t kStoreRows = 16;
    pool.run((plan_.rows + kStoreRows - 1) / kStoreRows, [&](int64_t task) {
      const int64_t end = std::min(plan_.rows, (task + 1) * kStoreRows);
      for (int64_t row = task * kStoreRows; row < end; row++)
        rotate_and_store(row, cos + row * dim_ / 2, sin + row * dim_ / 2);
    });
    pool.run(layer_.kv_heads * plan_.queries, [&](int64_t task) {
      const int64_t kv_head = task / plan_.queries, query = task % plan_.queries;
      const int64_t row = plan_.query_rows ? plan_.query_rows[query] : query;
      attend(row, kv_head, out + query * layer_.heads * dim_);
    });
  }

 private:
  // Query heads that share one pass over their keys and values.
  static constexpr int kMostHeads = kRegisters == 16 ? 3 : 4;
  static constexpr int kValueVectors = 4;

  float* head_of(int64_t row, int64_t head) const {
    return qkv_ + (row * (layer_.heads + 2 * layer_.kv_heads) + head) * dim_;
  }

  void rotate_and_store(int64_t row, const float* cos, const float* sin) const {
    for (int64_t head = 0; head < layer_.heads + layer_.kv_heads; head++) {
      float *low = head_of(row, head), *high = low + dim_ / 2;
      const bool is_query = head < layer_.heads;
      if (const float* weight = is_query ? layer_.query_norm : layer_.key_norm)
        rms_norm(low, weight, is_query ? layer_.query_eps : layer_.key_eps, dim_, nullptr, low);
      for (int64_t i = 0; i < dim_ / 2; i++) {
        const float a = low[i], b = high[i];
        low[i] = a * cos[i] - b * sin[i];
        high[i] = b * cos[i] + a * sin[i];
      }
    }
    for (int64_t head = 0; head < layer_.kv_heads; head++) {
      const int64_t at = head * head_stride_ + plan_.slots[row] * dim_;
      std::copy_n(head_of(row, layer_.heads + head), dim_, keys_ + at);
      std::copy_n(head_of(row, layer_.heads + layer_.kv_heads + head), dim_, values_ + at);
    }
  }

  // Where each key that `row` sees starts within a head of the cache.
  void list_visible(int64_t row, std::vector<int64_t>& offsets) const {
    const int64_t own = plan_.logical_positions[row], prefix_end = plan_.prefix_ends[row];
    const int64_t* pages = plan_.page_table + plan_.owners[row] * plan_.table_width;
    const int64_t* branch = plan_.branch_slots + row * plan_.branch_width;
    int64_t position = plan_.prefix_start;
    if (layer_.window) position = std::max(position, own + 1 - layer_.window);
    offsets.resize(std::max(prefix_end, own + 1) - position);
    int64_t* next = offsets.data();
    while (position < prefix_end) {
      const int64_t page = position / plan_.page_size;
      const int64_t end = std::min(prefix_end, (page + 1) * plan_.page_size);
      const int64_t shift = (pages[page] - page) * plan_.page_size;
      for (; position < end; position++) *next++ = (position + shift) * dim_;
    }
    for (; position <= own; position++) *next++ = branch[position - prefix_end] * dim_;
  }

  void attend(int64_t row, int64_t kv_head, float* out) const {
    static thread_local std::vector<int64_t> offsets;
    static thread_local std::vector<float> weights;
    list_visible(row, offsets);
    const int64_t count = offsets.size(), padded = (count + kLanes - 1) / kLanes * kLanes;
    weights.resize(kMostHeads * padded);
    const int64_t group = layer_.heads / layer_.kv_heads, end = (kv_head + 1) * group;
    for (int64_t head = kv_head * group; head < end; head += kMostHeads) {
      const Pass pass{head_of(row, head),
                      keys_ + kv_head * head_stride_,
                      values_ + kv_head * head_stride_,
                      offsets.data(),
                      count,
                      padded,
                      weights.data(),
                      out + head * dim_};
      attend_heads(pass, std::min<int64_t>(kMostHeads, end - head));
    }
  }

  struct Pass {
    const float *queries, *keys, *values;
    const int64_t* offsets;
    int64_t count, padded;
    float* weights;  // [heads, padded]
    float* out;      // [heads, head_dim]
  };

  template <int Heads = kMostHeads>
  void attend_heads(const Pass& pass, int64_t heads) const {
    if constexpr (Heads > 1)
      if (heads < Heads) return attend_heads<Heads - 1>(pass, heads);
    score<Heads>(pass);
    float totals[Heads];
    for (int head = 0; head < Heads; head++)
      totals[head] = exponentiate(pass.weights + head * pass.padded, pass.count, pass.padded);
    int64_t channel = 0;
    for (; channel + kValueVectors * kLanes <= dim_; channel += kValueVectors * kLanes)
      mix<Heads, kValueVectors>(pass, totals, channel, kLanes);
    for (; channel < dim_; channel += kLanes) mix<Heads, 1>(pass, totals, channel, dim_ - channel);
  }

  template <int Heads>
  void score(const Pass& pass) const {
    constexpr int kKeysAhead = 8;
    const int64_t dim = dim_, whole = dim / kLanes * kLanes;
    for (int64_t i = 0; i < pass.count; i++) {
      const float* key = pass.keys + pass.offsets[i];
      const float* later_key = pass.keys + pass.offsets[std::min(i + kKeysAhead, pass.count - 1)];
      const float* value = pass.values + pass.offsets[i];
      for (int64_t channel = 0; channel < dim; channel += 16) {
        __builtin_prefetch(later_key + channel);
        __builtin_prefetch(value + channel, 0, 2);
      }
      Floats sums[Heads] = {};
      const auto accumulate = [&](int64_t channel, int64_t width) __attribute__((always_inline)) {
        const Floats part = load_some(key + channel, width);
        UNROLL for (int head = 0; head < Heads; head++) sums[head] =
            multiply_add(load_some(pass.queries + head * dim + channel, width), part, sums[head]);
      };
      for (int64_t channel = 0; channel < whole; channel += kLanes) accumulate(channel, kLanes);
      if (whole < dim) accumulate(whole, dim - whole);
      UNROLL for (int head = 0; head < Heads; head++) pass.weights[head * pass.padded + i] =
          sum_lanes(sums[head]) * layer_.scale;
    }
  }

  // Turns scores into unnormalised softmax weights, and returns their sum.
  static float exponentiate(float* scores, int64_t count, int64_t padded) {
    std::fill(scores + count, scores + padded, -INFINITY);
    Floats highest = load(scores);
    for (int64_t i = kLanes; i < padded; i += kLanes)
      highest = select(load(scores + i) > highest, load(scores + i), highest);
    float peak = highest[0];
    for (int lane = 1; lane < kLanes; lane++) peak = highest[lane] > peak ? highest[lane] : peak;
    Floats total{};
    for (int64_t i = 0; i < padded; i += kLanes) {
      const Floats weight = exponential(load(scores + i) - peak);
      store(scores + i, weight);
      total += weight;
    }
    return sum_lanes(total);
  }

  template <int Heads, int Vectors>
  ALWAYS_INLINE void mix(const Pass& pass, const float* totals, int64_t channel,
                         int64_t width) const {
    Floats sums[Heads][Vectors] = {};
    for (int64_t i = 0; i < pass.count; i++) {
      const float* value = pass.values + pass.offsets[i] + channel;
      UNROLL for (int head = 0; head < Heads; head++) {
        const Floats weight = splat(pass.weights[head * pass.padded + i]);
        UNROLL for (int v = 0; v < Vectors; v++) sums[head][v] =
            multiply_add(weight, load_some(value + v * kLanes, width), sums[head][v]);
      }
    }
    UNROLL for (int head = 0; head < Heads; head++) {
      UNROLL for (int v = 0; v < Vectors; v++)
          store_some(pass.out + head * dim_ + channel + v * kLanes, sums[head][v] / totals[head], width);
    }
  }

  const StepPlan& plan_;
  const AttentionLayer& layer_;
  float* const qkv_;
  const int64_t dim_, head_stride_;
  float *const keys_, *const values_;
};

}  // namespace eagle
