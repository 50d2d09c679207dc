// Paged attention under the visibility rule of core/step.py.
//
// Each lane of a vector serves one line: a row and a head. Lines of one sequence share a pass over
// the keys, so a small tree costs little more than its root. A line meets its keys in logical order,
// and the others add exact zeros, so its sums are the same whatever page, chunk or tree holds them.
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
        group_(layer.heads / layer.kv_heads),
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
    const std::vector<Lines> blocks = divide();
    pool.run(layer_.kv_heads * blocks.size(), [&](int64_t task) {
      attend(blocks[task % blocks.size()], task / blocks.size(), out);
    });
  }

 private:
  static constexpr int kKeysAtOnce = 8;
  // Lines and channels whose sums stay in registers while the values pass by.
  static constexpr int kMixedLines = kRegisters == 16 ? 3 : 6, kValueVectors = 4;

  // Line i is query i / group, with head i % group of those that share a key/value head.
  struct Lines {
    int64_t first, count;
  };

  // What some lines see. The first `shared` keys are a stretch of the prefix; the rest are nodes.
  struct Sight {
    std::vector<int64_t> offsets;  // of each key within a head of the cache
    std::vector<Ints> seen;        // for each key, a mask of lanes
    int64_t shared;
  };

  int64_t row_of(int64_t query) const { return plan_.query_rows ? plan_.query_rows[query] : query; }

  std::vector<Lines> divide() const {
    std::vector<Lines> blocks;
    for (int64_t first = 0, end; first < plan_.queries; first = end) {
      const int64_t owner = plan_.owners[row_of(first)];
      for (end = first + 1; end < plan_.queries && plan_.owners[row_of(end)] == owner;) end++;
      const int64_t lines = (end - first) * group_, parts = (lines + kLanes - 1) / kLanes;
      for (int64_t part = 0; part < parts; part++) {
        const int64_t start = lines * part / parts;
        blocks.push_back({first * group_ + start, lines * (part + 1) / parts - start});
      }
    }
    return blocks;
  }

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

  void list_visible(const Lines& lines, Sight& sight) const {
    Ints earliest{}, ends{};
    int64_t low = INT64_MAX, high = 0, deepest = 0;
    for (int lane = 0; lane < lines.count; lane++) {
      const int64_t row = row_of((lines.first + lane) / group_), own = plan_.logical_positions[row];
      earliest[lane] = std::max(plan_.prefix_start, layer_.window ? own + 1 - layer_.window : 0);
      ends[lane] = plan_.prefix_ends[row];
      low = std::min<int64_t>(low, earliest[lane]);
      high = std::max<int64_t>(high, ends[lane]);
      deepest = std::max(deepest, own + 1 - ends[lane]);
    }

    sight.shared = std::max<int64_t>(high - low, 0);
    sight.offsets.resize(sight.shared);
    sight.seen.resize(sight.shared);
    const int64_t owner = plan_.owners[row_of(lines.first / group_)];
    const int64_t* pages = plan_.page_table + owner * plan_.table_width;
    for (int64_t position = low; position < high;) {
      const int64_t page = position / plan_.page_size;
      const int64_t shift = (pages[page] - page) * plan_.page_size;
      for (const int64_t end = std::min(high, (page + 1) * plan_.page_size); position < end; position++) {
        sight.offsets[position - low] = (position + shift) * dim_;
        sight.seen[position - low] = (earliest <= int32_t(position)) & (ends > int32_t(position));
      }
    }

    for (int64_t level = 0; level < deepest; level++) {
      const size_t level_start = sight.offsets.size();
      for (int lane = 0; lane < lines.count; lane++) {
        const int64_t row = row_of((lines.first + lane) / group_), position = ends[lane] + level;
        if (position > plan_.logical_positions[row] || position < earliest[lane]) continue;
        const int64_t offset = plan_.branch_slots[row * plan_.branch_width + level] * dim_;
        size_t key = level_start;
        while (key < sight.offsets.size() && sight.offsets[key] != offset) key++;
        if (key == sight.offsets.size()) {
          sight.offsets.push_back(offset);
          sight.seen.push_back(Ints{});
        }
        sight.seen[key][lane] = -1;
      }
    }
  }

  struct Pass {
    const Sight& sight;
    const float *keys, *values;
    Floats* weights;  // one for each key
    Floats totals;
    float* out[kLanes];
  };

  void attend(const Lines& lines, int64_t kv_head, float* out) const {
    static thread_local Sight sight;
    static thread_local std::vector<Floats> queries, weights;
    list_visible(lines, sight);
    queries.assign(dim_, Floats{});
    weights.resize(sight.offsets.size() + kKeysAtOnce);
    const int64_t start = kv_head * head_stride_;
    Pass pass{sight, keys_ + start, values_ + start, weights.data(), {}, {}};
    for (int lane = 0; lane < lines.count; lane++) {
      const int64_t line = lines.first + lane, head = kv_head * group_ + line % group_;
      const float* query = head_of(row_of(line / group_), head);
      float* column = reinterpret_cast<float*>(queries.data()) + lane;
      for (int64_t channel = 0; channel < dim_; channel++) column[channel * kLanes] = query[channel];
      pass.out[lane] = out + (line / group_ * layer_.heads + head) * dim_;
    }
    weigh(pass, queries.data());
    const int64_t parts = (lines.count + kMixedLines - 1) / kMixedLines;
    for (int64_t part = 0; part < parts; part++) {
      const int64_t lane = lines.count * part / parts;
      mix_lines(pass, lane, lines.count * (part + 1) / parts - lane);
    }
  }

  // Fills in the unnormalised softmax weights, and their sums.
  void weigh(Pass& pass, const Floats* queries) const {
    const int64_t count = pass.sight.offsets.size(), dim = dim_;
    const int64_t* offsets = pass.sight.offsets.data();
    const Ints* seen = pass.sight.seen.data();
    Floats peak = splat(-INFINITY);
    for (int64_t first = 0; first < count; first += kKeysAtOnce) {
      const float* keys[kKeysAtOnce];
      UNROLL for (int i = 0; i < kKeysAtOnce; i++) keys[i] = pass.keys + offsets[std::min(first + i, count - 1)];
      // Slots are mostly consecutive, so each channel fetches a part of what comes next.
      const float* later_keys = pass.keys + offsets[std::min(first + 2 * kKeysAtOnce, count - 1)];
      const float* values = pass.values + offsets[first];
      Floats sums[kKeysAtOnce] = {};
      for (int64_t channel = 0; channel < dim; channel++) {
        __builtin_prefetch(later_keys + channel * kKeysAtOnce);
        __builtin_prefetch(values + channel * kKeysAtOnce, 0, 2);
        UNROLL for (int i = 0; i < kKeysAtOnce; i++) sums[i] =
            multiply_add(splat(keys[i][channel]), queries[channel], sums[i]);
      }
      UNROLL for (int i = 0; i < kKeysAtOnce; i++) {
        const Ints mask = first + i < count ? seen[first + i] : Ints{};
        const Floats score = select(mask, sums[i] * layer_.scale, splat(-INFINITY));
        pass.weights[first + i] = score;
        peak = select(score > peak, score, peak);
      }
    }
    Floats totals{};
    for (int64_t i = 0; i < count; i++) totals += pass.weights[i] = exponential(pass.weights[i] - peak);
    pass.totals = totals;
  }

  template <int Count = kMixedLines>
  void mix_lines(const Pass& pass, int64_t lane, int64_t count) const {
    if constexpr (Count > 1)
      if (count < Count) return mix_lines<Count - 1>(pass, lane, count);
    int64_t channel = 0;
    for (; channel + kValueVectors * kLanes <= dim_; channel += kValueVectors * kLanes)
      mix<Count, kValueVectors>(pass, lane, channel, kLanes);
    for (; channel < dim_; channel += kLanes) mix<Count, 1>(pass, lane, channel, dim_ - channel);
  }

  template <int Count, int Vectors>
  ALWAYS_INLINE void mix(const Pass& pass, int64_t lane, int64_t channel, int64_t width) const {
    const Sight& sight = pass.sight;
    const float* weights = reinterpret_cast<const float*>(pass.weights) + lane;
    Floats sums[Count][Vectors] = {};
    const auto add = [&](int64_t key, int line) __attribute__((always_inline)) {
      const float* value = pass.values + sight.offsets[key] + channel;
      const Floats weight = splat(weights[key * kLanes + line]);
      UNROLL for (int v = 0; v < Vectors; v++) sums[line][v] =
          multiply_add(weight, load_some(value + v * kLanes, width), sums[line][v]);
    };
    for (int64_t key = 0; key < sight.shared; key++)
      UNROLL for (int line = 0; line < Count; line++) add(key, line);
    // A weight of zero would not stop a NaN in a node that the target goes on to reject.
    for (size_t key = sight.shared; key < sight.offsets.size(); key++)
      UNROLL for (int line = 0; line < Count; line++) if (sight.seen[key][lane + line]) add(key, line);
    UNROLL for (int line = 0; line < Count; line++) {
      UNROLL for (int v = 0; v < Vectors; v++) store_some(
          pass.out[lane + line] + channel + v * kLanes, sums[line][v] / pass.totals[lane + line], width);
    }
  }

  const StepPlan& plan_;
  const AttentionLayer& layer_;
  float* const qkv_;
  const int64_t dim_, group_, head_stride_;
  float *const keys_, *const values_;
};

}  // namespace eagle
