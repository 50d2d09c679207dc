// Paged attention under the visibility rule of core/step.py.
//
// A block of query heads from one sequence shares a pass over the KV cache, so a small tree costs
// little more than its root. With too few blocks for the threads, they share out its segments, as
// in Flash-Decoding.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "attention_segment.h"
#include "norm.h"
#include "pool.h"
#include "rotary.h"
#include "simd.h"
#include "step_plan.h"
#include "types.h"

namespace eagle {

// Mirrored in library.py.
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
    constexpr int64_t kStoreRows = 4;
    pool.run(ceil_div(plan_.rows, kStoreRows), [&](int64_t task) {
      const int64_t end = std::min(plan_.rows, (task + 1) * kStoreRows);
      for (int64_t row = task * kStoreRows; row < end; row++)
        rotate_and_store(row, cos + row * dim_ / 2, sin + row * dim_ / 2);
    });
    const std::vector<QueryBlock> blocks = query_blocks(plan_, group_, layer_.window);
    const int64_t passes = layer_.kv_heads * blocks.size();
    if (passes < kPassesAThread * pool.threads()) return attend_by_segment(pool, blocks, out);
    pool.run(passes, [&](int64_t task) {
      attend(blocks[task % blocks.size()], task / blocks.size(), out);
    });
  }

 private:
  static constexpr int64_t kPassesAThread = 4;  // enough to keep them all busy to the end
  static constexpr int64_t kWaveBytes = 4 << 20;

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

  // The block's queries as `[head_dim, vectors]`, valid until this thread's next call.
  const Floats* gather_queries(const QueryBlock& block, int64_t kv_head) const {
    static thread_local std::vector<Floats> queries;
    const int64_t vectors = ceil_div(block.count, kLanes);
    queries.assign(dim_ * vectors, Floats{});
    for (int lane = 0; lane < block.count; lane++) {
      const float* query =
          head_of(block.rows[lane], kv_head * group_ + (block.first + lane) % group_);
      float* column = reinterpret_cast<float*>(queries.data()) + lane;
      for (int64_t channel = 0; channel < dim_; channel++)
        column[channel * vectors * kLanes] = query[channel];
    }
    return queries.data();
  }

  // `index` counts from the block's first segment.
  void attend_to_segment(const QueryBlock& block, int64_t kv_head, const Floats* queries,
                         int64_t index, Attended& out) const {
    static thread_local VisibleKeys visible;
    const int64_t number = block.first_segment() + index, after = (number + 1) * kSegmentKeys;
    visible.list(plan_, block, number);
    const float* keys = keys_ + kv_head * head_stride_;
    const float* next = keys + block.slot(plan_, after < block.prefix_end ? after : 0) * dim_;
    if (after >= block.prefix_end) next += head_stride_;
    const Segment segment{visible, keys,        values_ + kv_head * head_stride_,
                          next,    queries,     block.count,
                          dim_,    layer_.scale};
    if (block.count > kLanes) SegmentAttention<2>::run(segment, out);
    else SegmentAttention<1>::run(segment, out);
  }

  void write(const QueryBlock& block, int64_t kv_head, Attended& attended, float* out) const {
    for (int lane = 0; lane < block.count; lane++) {
      const int64_t number = block.first + lane, head = kv_head * group_ + number % group_;
      float* own = out + (number / group_ * layer_.heads + head) * dim_;
      const float *sums = attended.sums() + lane * dim_, scale = 1 / attended.totals[lane];
      for (int64_t channel = 0; channel < dim_; channel++) own[channel] = sums[channel] * scale;
    }
  }

  void attend(const QueryBlock& block, int64_t kv_head, float* out) const {
    static thread_local std::vector<Floats> first_memory, later_memory;
    const int64_t bytes = Attended::bytes(block.count, dim_);
    auto& all = *reinterpret_cast<Attended*>(reserve<char>(first_memory, bytes));
    auto& later = *reinterpret_cast<Attended*>(reserve<char>(later_memory, bytes));
    const Floats* queries = gather_queries(block, kv_head);
    attend_to_segment(block, kv_head, queries, 0, all);
    for (int64_t index = 1; index < block.segments(); index++) {
      attend_to_segment(block, kv_head, queries, index, later);
      all.merge(later, block.count, dim_);
    }
    write(block, kv_head, all, out);
  }

  struct SegmentTask {
    const QueryBlock& block;
    int64_t kv_head, index;
  };

  // The same arithmetic with a task for each segment, in waves that bound the memory for results.
  void attend_by_segment(Pool& pool, const std::vector<QueryBlock>& blocks, float* out) const {
    std::vector<SegmentTask> wave;
    int64_t bytes = 0;  // of a task's result
    for (int64_t kv_head = 0; kv_head < layer_.kv_heads; kv_head++) {
      for (const QueryBlock& block : blocks) {
        for (int64_t index = 0; index < block.segments(); index++)
          wave.push_back({block, kv_head, index});
        bytes = std::max(bytes, Attended::bytes(block.count, dim_));
        if (bytes * int64_t(wave.size()) < kWaveBytes) continue;
        run_wave(pool, wave, bytes, out);
        wave.clear();
      }
    }
    run_wave(pool, wave, bytes, out);
  }

  // The last of a pass's tasks to finish merges their results.
  void run_wave(Pool& pool, const std::vector<SegmentTask>& tasks, int64_t bytes,
                float* out) const {
    static thread_local std::vector<Floats> memory;
    char* const results = reserve<char>(memory, tasks.size() * bytes);
    const auto result = [&](int64_t task) -> Attended& {
      return *reinterpret_cast<Attended*>(results + task * bytes);
    };
    std::vector<std::atomic<int64_t>> finished(tasks.size());  // counted at a pass's first task
    pool.run(tasks.size(), [&](int64_t task) {
      const auto& [block, kv_head, index] = tasks[task];
      attend_to_segment(block, kv_head, gather_queries(block, kv_head), index, result(task));
      if (++finished[task - index] < block.segments()) return;
      Attended& all = result(task - index);
      for (int64_t later = 1; later < block.segments(); later++)
        all.merge(result(task - index + later), block.count, dim_);
      write(block, kv_head, all, out);
    });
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
  if (layer->head_dim % 2) throw OutOfRange{"RoPE needs a head of even width"};
  Attention(*plan, *layer, qkv).run(pool, cos, sin, out);
}

}  // namespace eagle
