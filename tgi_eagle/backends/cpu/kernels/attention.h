// Paged attention under the visibility rule of core/step.py.
//
// Each lane of a vector holds one query head of one row. A block of them from one sequence shares a
// pass over the KV cache, so a small tree costs little more than its root. A lane adds its visible
// keys in logical order and masked ones as exact zeros, so paging and batching change no bit.
#pragma once

#include <algorithm>
#include <vector>

#include "norm.h"
#include "pool.h"
#include "rotary.h"
#include "simd.h"
#include "types.h"

namespace eagle {

// Both structures are mirrored in library.py.
struct StepPlan {
  const int64_t *logical_positions, *slots, *owners, *prefix_ends, *branch_slots, *page_table;
  const int64_t* query_rows;  // null: every row
  float* cache;               // [layers, 2, kv_heads, cache_slots, head_dim]
  int64_t rows, queries, sequences, branch_width, table_width, page_size, prefix_start;
  int64_t layers, kv_heads, cache_slots, head_dim;
};

struct AttentionLayer {
  const float *query_norm, *key_norm;  // [head_dim], or null
  int64_t index, heads, kv_heads, head_dim;
  int64_t window;  // 0: none
  float scale, query_eps, key_eps;
};

class Attention {
 public:
  Attention(const StepPlan& plan, const AttentionLayer& layer, float* qkv)
      : plan_(plan),
        layer_(layer),
        qkv_(qkv),
        dim_(layer.head_dim),
        group_(layer.heads / layer.kv_heads),
        head_stride_(plan.cache_slots * dim_),
        keys_(plan.cache + layer.index * 2 * layer.kv_heads * head_stride_),
        values_(keys_ + layer.kv_heads * head_stride_) {}

  void run(Pool& pool, const float* cos, const float* sin, float* out) const {
    constexpr int64_t kStoreRows = 16;
    pool.run((plan_.rows + kStoreRows - 1) / kStoreRows, [&](int64_t task) {
      const int64_t end = std::min(plan_.rows, (task + 1) * kStoreRows);
      for (int64_t row = task * kStoreRows; row < end; row++)
        rotate_and_store(row, cos + row * dim_ / 2, sin + row * dim_ / 2);
    });
    const std::vector<QueryBlock> blocks = query_blocks();
    pool.run(layer_.kv_heads * blocks.size(), [&](int64_t task) {
      attend(blocks[task % blocks.size()], task / blocks.size(), out);
    });
  }

 private:
  static constexpr int kKeysAtOnce = 8;
  // Query heads and channels whose sums stay in registers while the values pass by.
  static constexpr int kPvHeads = kRegisters == 16 ? 3 : 6, kValueVectors = 4;

  // Query heads that share a KV head. Number i is head i % group of query row i / group.
  struct QueryBlock {
    int64_t first, count;
  };

  // The keys that a block sees: first `prefix` of the committed ones, then tree nodes.
  struct VisibleKeys {
    std::vector<int64_t> offsets;  // of each key within a head of the cache
    std::vector<Ints> masks;       // for each key, a mask of lanes
    int64_t prefix;
  };

  int64_t row_of(int64_t query) const { return plan_.query_rows ? plan_.query_rows[query] : query; }

  std::vector<QueryBlock> query_blocks() const {
    std::vector<QueryBlock> blocks;
    for (int64_t first = 0, end; first < plan_.queries; first = end) {
      const int64_t owner = plan_.owners[row_of(first)];
      for (end = first + 1; end < plan_.queries && plan_.owners[row_of(end)] == owner;) end++;
      const int64_t heads = (end - first) * group_, parts = (heads + kLanes - 1) / kLanes;
      for (int64_t part = 0; part < parts; part++) {
        const int64_t start = heads * part / parts;
        blocks.push_back({first * group_ + start, heads * (part + 1) / parts - start});
      }
    }
    return blocks;
  }

  float* head_of(int64_t row, int64_t head) const {
    return qkv_ + (row * (layer_.heads + 2 * layer_.kv_heads) + head) * dim_;
  }

  void rotate_and_store(int64_t row, const float* cos, const float* sin) const {
    for (int64_t head = 0; head < layer_.heads + layer_.kv_heads; head++) {
      float* own = head_of(row, head);
      const bool is_query = head < layer_.heads;
      if (const float* weight = is_query ? layer_.query_norm : layer_.key_norm)
        norm_row(own, {weight, nullptr, is_query ? layer_.query_eps : layer_.key_eps}, dim_, own);
      rotate(own, cos, sin, dim_);
    }
    for (int64_t head = 0; head < layer_.kv_heads; head++) {
      const int64_t at = head * head_stride_ + plan_.slots[row] * dim_;
      std::copy_n(head_of(row, layer_.heads + head), dim_, keys_ + at);
      std::copy_n(head_of(row, layer_.heads + layer_.kv_heads + head), dim_, values_ + at);
    }
  }

  void list_visible(const QueryBlock& block, VisibleKeys& visible) const {
    Ints earliest{}, ends{};
    int64_t low = INT64_MAX, high = 0, deepest = 0;
    for (int lane = 0; lane < block.count; lane++) {
      const int64_t row = row_of((block.first + lane) / group_), own = plan_.logical_positions[row];
      earliest[lane] = std::max(plan_.prefix_start, layer_.window ? own + 1 - layer_.window : 0);
      ends[lane] = plan_.prefix_ends[row];
      low = std::min<int64_t>(low, earliest[lane]);
      high = std::max<int64_t>(high, ends[lane]);
      deepest = std::max(deepest, own + 1 - ends[lane]);
    }

    visible.prefix = std::max<int64_t>(high - low, 0);
    visible.offsets.resize(visible.prefix);
    visible.masks.resize(visible.prefix);
    const int64_t owner = plan_.owners[row_of(block.first / group_)];
    const int64_t* pages = plan_.page_table + owner * plan_.table_width;
    for (int64_t position = low; position < high;) {
      const int64_t page = position / plan_.page_size;
      const int64_t shift = (pages[page] - page) * plan_.page_size;
      const int64_t end = std::min(high, (page + 1) * plan_.page_size);
      for (; position < end; position++) {
        visible.offsets[position - low] = (position + shift) * dim_;
        visible.masks[position - low] =
            (earliest <= int32_t(position)) & (ends > int32_t(position));
      }
    }

    for (int64_t level = 0; level < deepest; level++) {
      const size_t level_start = visible.offsets.size();
      for (int lane = 0; lane < block.count; lane++) {
        const int64_t row = row_of((block.first + lane) / group_), position = ends[lane] + level;
        if (position > plan_.logical_positions[row] || position < earliest[lane]) continue;
        const int64_t offset = plan_.branch_slots[row * plan_.branch_width + level] * dim_;
        size_t key = level_start;
        while (key < visible.offsets.size() && visible.offsets[key] != offset) key++;
        if (key == visible.offsets.size()) {
          visible.offsets.push_back(offset);
          visible.masks.push_back(Ints{});
        }
        visible.masks[key][lane] = -1;
      }
    }
  }

  struct Task {
    const VisibleKeys& visible;
    const float *keys, *values;
    Floats* weights;  // one for each key
    Floats totals;
    float* out[kLanes];
  };

  void attend(const QueryBlock& block, int64_t kv_head, float* out) const {
    static thread_local VisibleKeys visible;
    static thread_local std::vector<Floats> queries, weights;
    list_visible(block, visible);
    queries.assign(dim_, Floats{});
    weights.resize(visible.offsets.size() + kKeysAtOnce);
    const int64_t start = kv_head * head_stride_;
    Task task{visible, keys_ + start, values_ + start, weights.data(), {}, {}};
    for (int lane = 0; lane < block.count; lane++) {
      const int64_t number = block.first + lane, head = kv_head * group_ + number % group_;
      const float* query = head_of(row_of(number / group_), head);
      float* column = reinterpret_cast<float*>(queries.data()) + lane;
      for (int64_t channel = 0; channel < dim_; channel++)
        column[channel * kLanes] = query[channel];
      task.out[lane] = out + (number / group_ * layer_.heads + head) * dim_;
    }
    qk_softmax(task, queries.data());
    const int64_t parts = (block.count + kPvHeads - 1) / kPvHeads;
    for (int64_t part = 0; part < parts; part++) {
      const int64_t lane = block.count * part / parts;
      pv(task, lane, block.count * (part + 1) / parts - lane);
    }
  }

  // QK and softmax: fills in the unnormalised weights, and their sums.
  void qk_softmax(Task& task, const Floats* queries) const {
    const int64_t count = task.visible.offsets.size(), dim = dim_;
    const int64_t* offsets = task.visible.offsets.data();
    const Ints* masks = task.visible.masks.data();
    Floats max_score = splat(-INFINITY);
    for (int64_t first = 0; first < count; first += kKeysAtOnce) {
      const float* keys[kKeysAtOnce];
      UNROLL for (int i = 0; i < kKeysAtOnce; i++) {
        keys[i] = task.keys + offsets[std::min(first + i, count - 1)];
      }
      // Slots are mostly consecutive, so each channel fetches a part of what comes next.
      const float* later_keys = task.keys + offsets[std::min(first + 2 * kKeysAtOnce, count - 1)];
      const float* values = task.values + offsets[first];
      Floats sums[kKeysAtOnce] = {};
      for (int64_t channel = 0; channel < dim; channel++) {
        __builtin_prefetch(later_keys + channel * kKeysAtOnce);
        __builtin_prefetch(values + channel * kKeysAtOnce, 0, 2);
        UNROLL for (int i = 0; i < kKeysAtOnce; i++) sums[i] =
            multiply_add(splat(keys[i][channel]), queries[channel], sums[i]);
      }
      UNROLL for (int i = 0; i < kKeysAtOnce; i++) {
        const Ints mask = first + i < count ? masks[first + i] : Ints{};
        const Floats score = select(mask, sums[i] * layer_.scale, splat(-INFINITY));
        task.weights[first + i] = score;
        max_score = select(score > max_score, score, max_score);
      }
    }
    Floats totals{};
    for (int64_t i = 0; i < count; i++) {
      task.weights[i] = exponential(task.weights[i] - max_score);
      totals += task.weights[i];
    }
    task.totals = totals;
  }

  // PV: the weighted sum of the values, for `count` lanes from `lane` on.
  template <int Count = kPvHeads>
  void pv(const Task& task, int64_t lane, int64_t count) const {
    if constexpr (Count > 1)
      if (count < Count) return pv<Count - 1>(task, lane, count);
    int64_t channel = 0;
    for (; channel + kValueVectors * kLanes <= dim_; channel += kValueVectors * kLanes)
      pv_tile<Count, kValueVectors>(task, lane, channel, kLanes);
    for (; channel < dim_; channel += kLanes)
      pv_tile<Count, 1>(task, lane, channel, dim_ - channel);
  }

  template <int Count, int Vectors>
  ALWAYS_INLINE void pv_tile(const Task& task, int64_t lane, int64_t channel, int64_t width) const {
    const VisibleKeys& visible = task.visible;
    const float* weights = reinterpret_cast<const float*>(task.weights) + lane;
    Floats sums[Count][Vectors] = {};
    const auto add = [&](int64_t key, int head) __attribute__((always_inline)) {
      const float* value = task.values + visible.offsets[key] + channel;
      const Floats weight = splat(weights[key * kLanes + head]);
      UNROLL for (int v = 0; v < Vectors; v++) sums[head][v] =
          multiply_add(weight, load_some(value + v * kLanes, width), sums[head][v]);
    };
    for (int64_t key = 0; key < visible.prefix; key++)
      UNROLL for (int head = 0; head < Count; head++) add(key, head);
    // A weight of zero would not stop a NaN in a node that the target goes on to reject.
    for (size_t key = visible.prefix; key < visible.offsets.size(); key++) {
      UNROLL for (int head = 0; head < Count; head++) {
        if (visible.masks[key][lane + head]) add(key, head);
      }
    }
    UNROLL for (int head = 0; head < Count; head++) {
      float* out = task.out[lane + head] + channel;
      UNROLL for (int v = 0; v < Vectors; v++) {
        store_some(out + v * kLanes, sums[head][v] / task.totals[lane + head], width);
      }
    }
  }

  const StepPlan& plan_;
  const AttentionLayer& layer_;
  float* const qkv_;
  const int64_t dim_, group_, head_stride_;
  float *const keys_, *const values_;
};

// Must precede `paged_attention`, once for each plan.
inline void check_pages(Pool&, const StepPlan* plan) {
  for (int64_t i = 0; i < plan->sequences * plan->table_width; i++) {
    if ((plan->page_table[i] + 1) * plan->page_size > plan->cache_slots)
      throw OutOfRange{"the step names pages that the KV cache does not have"};
  }
}

// Overwrites `qkv`, which has `rows` rows. `out` has `queries`.
inline void paged_attention(Pool& pool, const StepPlan* plan, const AttentionLayer* layer,
                            float* qkv, const float* cos, const float* sin, int64_t rows,
                            int64_t queries, float* out) {
  if (rows != plan->rows || queries != plan->queries)
    throw OutOfRange{"the rows are not those of the step"};
  const bool heads_fit = layer->kv_heads == plan->kv_heads && layer->head_dim == plan->head_dim;
  if (layer->index >= plan->layers || !heads_fit)
    throw OutOfRange{"the KV cache was not made for this network"};
  Attention(*plan, *layer, qkv).run(pool, cos, sin, out);
}

}  // namespace eagle
