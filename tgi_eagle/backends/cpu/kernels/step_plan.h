// A step as core/step.py describes it, and which keys its visibility rule shows to which queries.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"
#include "types.h"

namespace eagle {

// Mirrored in library.py.
struct StepPlan {
  const int64_t *logical_positions, *slots, *owners, *prefix_ends, *branch_slots, *page_table;
  const int64_t* query_rows;  // null: every row
  float* cache;               // [layers, 2, kv_heads, cache_slots, head_dim]
  int64_t rows, queries, sequences, branch_width, table_width, page_size, prefix_start;
  int64_t layers, kv_heads, cache_slots, head_dim;

  int64_t row_of(int64_t query) const { return query_rows ? query_rows[query] : query; }
};

// Logical positions from a multiple of this to the next have a softmax of their own.
constexpr int64_t kSegmentKeys = 128;

// Query heads of one sequence that share a KV head, one in each lane.
struct QueryBlock {
  static constexpr int kVectors = 2, kMost = kVectors * kLanes;

  int64_t first, count;  // number i is head i % group of query i / group
  const int64_t* pages;
  // For each lane: its row, and the logical positions at which its view begins, at which its
  // committed keys end, and at which its branch of a tree does.
  int32_t rows[kMost], begins[kMost], prefix_ends[kMost], ends[kMost];
  int64_t begin, prefix_end, end;    // of all lanes together
  int64_t common_begin, common_end;  // the committed keys that every lane sees

  QueryBlock(const StepPlan& plan, int64_t first, int64_t count, int64_t group, int64_t window)
      : first(first), count(count), rows{}, begins{}, prefix_ends{}, ends{} {
    for (int lane = 0; lane < count; lane++) {
      const int64_t row = rows[lane] = plan.row_of((first + lane) / group);
      const int64_t after = plan.logical_positions[row] + 1;
      begins[lane] = std::max(plan.prefix_start, window ? after - window : 0);
      prefix_ends[lane] = plan.prefix_ends[row];
      ends[lane] = std::max(after, plan.prefix_ends[row]);
    }
    pages = plan.page_table + plan.owners[rows[0]] * plan.table_width;
    begin = *std::min_element(begins, begins + count);
    common_begin = *std::max_element(begins, begins + count);
    common_end = *std::min_element(prefix_ends, prefix_ends + count);
    prefix_end = *std::max_element(prefix_ends, prefix_ends + count);
    end = *std::max_element(ends, ends + count);
  }

  int64_t first_segment() const { return begin / kSegmentKeys; }
  int64_t segments() const {
    return std::max<int64_t>(ceil_div(end, kSegmentKeys) - first_segment(), 1);
  }

  int64_t slot(const StepPlan& plan, int64_t position) const {
    return pages[position / plan.page_size] * plan.page_size + position % plan.page_size;
  }
};

// `group` query heads share a KV head. A `window` of 0 is none.
inline std::vector<QueryBlock> query_blocks(const StepPlan& plan, int64_t group, int64_t window) {
  std::vector<QueryBlock> blocks;
  for (int64_t first = 0, end; first < plan.queries; first = end) {
    const int64_t owner = plan.owners[plan.row_of(first)];
    for (end = first + 1; end < plan.queries && plan.owners[plan.row_of(end)] == owner;) end++;
    for (int64_t head = first * group; head < end * group; head += QueryBlock::kMost)
      blocks.emplace_back(plan, head, std::min<int64_t>(QueryBlock::kMost, end * group - head),
                          group, window);
  }
  return blocks;
}

// The keys of one segment that a block sees: first `prefix` committed ones, then tree nodes. Each
// lane finds its own in logical order.
struct VisibleKeys {
  struct Mask {
    Ints of[QueryBlock::kVectors];
    int32_t& operator[](int lane) { return reinterpret_cast<int32_t*>(of)[lane]; }
    int32_t operator[](int lane) const { return reinterpret_cast<const int32_t*>(of)[lane]; }
  };

  std::vector<int64_t> offsets;  // of each key within a head of the cache
  std::vector<Mask> masks;       // for each key; empty if every lane sees them all
  int64_t prefix;

  void list(const StepPlan& plan, const QueryBlock& block, int64_t segment) {
    const int64_t low = std::max(block.begin, segment * kSegmentKeys);
    const int64_t high = std::min(block.end, (segment + 1) * kSegmentKeys);
    prefix = std::max<int64_t>(std::min(high, block.prefix_end) - low, 0);
    offsets.resize(prefix);
    for (int64_t key = 0; key < prefix;) {
      const int64_t end = std::min(prefix, key + plan.page_size - (low + key) % plan.page_size);
      for (int64_t slot = block.slot(plan, low + key); key < end; key++)
        offsets[key] = slot++ * plan.head_dim;
    }
    masks.clear();
    if (block.common_begin <= low && high <= block.common_end) return;

    masks.resize(prefix);
    for (int v = 0; v < QueryBlock::kVectors; v++) {
      const Ints begins = load<Ints>(block.begins + v * kLanes);
      const Ints ends = load<Ints>(block.prefix_ends + v * kLanes);
      for (int32_t key = 0, position = low; key < prefix; key++, position++)
        masks[key].of[v] = (begins <= position) & (ends > position);
    }
    for (int64_t position = std::max(low, block.common_end); position < high; position++)
      list_nodes(plan, block, position);
  }

 private:
  void list_nodes(const StepPlan& plan, const QueryBlock& block, int64_t position) {
    const size_t level_start = offsets.size();
    for (int lane = 0; lane < block.count; lane++) {
      const int64_t level = position - block.prefix_ends[lane];
      if (level < 0 || position < block.begins[lane] || position >= block.ends[lane]) continue;
      const int64_t slot = plan.branch_slots[block.rows[lane] * plan.branch_width + level];
      size_t key = level_start;
      while (key < offsets.size() && offsets[key] != slot * plan.head_dim) key++;
      if (key == offsets.size()) {
        offsets.push_back(slot * plan.head_dim);
        masks.emplace_back();
      }
      masks[key][lane] = -1;
    }
  }
};

}  // namespace eagle
