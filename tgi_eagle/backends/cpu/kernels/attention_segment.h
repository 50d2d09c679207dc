// Attention of a block of query heads to one segment of the KV cache, and the merging of segments.
//
// A lane adds its visible keys in logical order and masked ones as exact zeros, and segments begin
// at fixed positions. So paging, batching and threads change no bit.
#pragma once

#include <cfloat>
#include <cmath>

#include "simd.h"
#include "step_plan.h"

namespace eagle {

// Unnormalised attention. The sums `[count, head_dim]` follow it in memory.
struct Attended {
  float maxima[QueryBlock::kMost];  // of the scores
  float totals[QueryBlock::kMost];  // of the weights

  static int64_t bytes(int64_t count, int64_t head_dim) {
    return sizeof(Attended) + ceil_div(count * head_dim, 16) * 64;
  }
  float* sums() { return reinterpret_cast<float*>(this + 1); }

  // A lane that saw no key in one of the two gets just the other's numbers.
  void merge(Attended& later, int64_t count, int64_t head_dim) {
    float own_scales[QueryBlock::kMost], later_scales[QueryBlock::kMost];
    for (int lane = 0; lane < count; lane += kLanes) {
      const Floats own = load(maxima + lane), others = load(later.maxima + lane);
      const Floats most = larger(own, others);
      const Floats own_scale = exponential(own - most), later_scale = exponential(others - most);
      store(maxima + lane, most);
      store(totals + lane,
            load(totals + lane) * own_scale + load(later.totals + lane) * later_scale);
      store(own_scales + lane, own_scale);
      store(later_scales + lane, later_scale);
    }
    for (int lane = 0; lane < count; lane++) {
      float *own = sums() + lane * head_dim, *others = later.sums() + lane * head_dim;
      for (int64_t i = 0; i < head_dim; i++)
        own[i] = own[i] * own_scales[lane] + others[i] * later_scales[lane];
    }
  }
};

struct Segment {
  const VisibleKeys& visible;
  const float *keys, *values;  // one head of the cache
  const float* next_keys;      // what this thread is likely to read next
  const Floats* queries;       // [head_dim, vectors]
  int64_t count, head_dim;
  float scale;
};

template <int Vectors>
class SegmentAttention {
 public:
  static void run(const Segment& segment, Attended& out) {
    static thread_local std::vector<Floats> memory;
    const int64_t keys = segment.visible.offsets.size();
    Floats* weights = reserve<Floats>(memory, (keys + kKeysAtOnce) * Vectors);
    qk(segment, weights);
    softmax(segment, weights, out);
    const int64_t parts = ceil_div(segment.count, kPvHeads), dim = segment.head_dim;
    for (int64_t part = 0; part < parts; part++) {
      const int64_t lane = segment.count * part / parts;
      with_constant<kPvHeads>(segment.count * (part + 1) / parts - lane, [&](auto heads) {
        const float* own = reinterpret_cast<const float*>(weights) + lane;
        constexpr int kValueVectors = kRegisters == 16 && heads > 3 ? 2 : 4;
        int64_t channel = 0;
        for (; channel + kValueVectors * kLanes <= dim; channel += kValueVectors * kLanes)
          pv<heads, kValueVectors>(segment, own, lane, channel, kLanes, out);
        for (; channel < dim; channel += kLanes)
          pv<heads, 1>(segment, own, lane, channel, dim - channel, out);
      });
    }
  }

 private:
  static constexpr int kKeysAtOnce = kRegisters == 16 && Vectors == 2 ? 6 : 8;
  static constexpr int kPvHeads = 6;  // whose sums stay in registers while the values pass by

  static ALWAYS_INLINE void qk(const Segment& segment, Floats* scores) {
    const int64_t count = segment.visible.offsets.size(), dim = segment.head_dim;
    const int64_t* offsets = segment.visible.offsets.data();
    const Floats* queries = segment.queries;
    for (int64_t first = 0; first < count; first += kKeysAtOnce) {
      const float* keys[kKeysAtOnce];
      UNROLL for (int i = 0; i < kKeysAtOnce; i++)
        keys[i] = segment.keys + offsets[std::min(first + i, count - 1)];
      // Slots are mostly consecutive, so each channel fetches a part of what comes next.
      const int64_t later = first + 2 * kKeysAtOnce;
      const float* later_keys =
          later < count ? segment.keys + offsets[later] : segment.next_keys + (later - count) * dim;
      const float* values = segment.values + offsets[first];
      Floats sums[kKeysAtOnce][Vectors] = {};
      for (int64_t pair = 0; pair < dim; pair += 2) {
        __builtin_prefetch(later_keys + pair * kKeysAtOnce);
        __builtin_prefetch(values + pair * kKeysAtOnce, 0, 2);
        UNROLL for (int64_t channel = pair; channel < pair + 2; channel++) {
          UNROLL for (int i = 0; i < kKeysAtOnce; i++) {
            const Floats key = splat(keys[i][channel]);
            UNROLL for (int v = 0; v < Vectors; v++)
              sums[i][v] = multiply_add(key, queries[channel * Vectors + v], sums[i][v]);
          }
        }
      }
      UNROLL for (int i = 0; i < kKeysAtOnce; i++) {
        UNROLL for (int v = 0; v < Vectors; v++)
          scores[(first + i) * Vectors + v] = sums[i][v] * segment.scale;
      }
    }
  }

  // Turns the scores into weights.
  static ALWAYS_INLINE void softmax(const Segment& segment, Floats* weights, Attended& out) {
    const int64_t count = segment.visible.offsets.size(), masked = segment.visible.masks.size();
    for (int v = 0; v < Vectors; v++) {
      Floats *own = weights + v, maxima = splat(-FLT_MAX), totals{};
      for (int64_t key = 0; key < masked; key++)
        own[key * Vectors] =
            select(segment.visible.masks[key].of[v], own[key * Vectors], splat(-INFINITY));
      for (int64_t key = 0; key < count; key++) maxima = larger(own[key * Vectors], maxima);
      for (int64_t key = 0; key < count; key++)
        totals += own[key * Vectors] = exponential(own[key * Vectors] - maxima);
      store(out.maxima + v * kLanes, maxima);
      store(out.totals + v * kLanes, totals);
    }
  }

  // The weighted sums of some channels of the values, for `Heads` lanes from `lane` on.
  template <int Heads, int Width>
  static ALWAYS_INLINE void pv(const Segment& segment, const float* weights, int64_t lane,
                               int64_t channel, int64_t channels, Attended& out) {
    const VisibleKeys& visible = segment.visible;
    Floats sums[Heads][Width] = {};
    const auto add = [&](int64_t key, int head) __attribute__((always_inline)) {
      const float* value = segment.values + visible.offsets[key] + channel;
      const Floats weight = splat(weights[key * Vectors * kLanes + head]);
      UNROLL for (int v = 0; v < Width; v++)
        sums[head][v] =
            multiply_add(weight, load_some(value + v * kLanes, channels), sums[head][v]);
    };
    for (int64_t key = 0; key < visible.prefix; key++) {
      UNROLL for (int head = 0; head < Heads; head++)
        add(key, head);
    }
    // A weight of zero would not stop a NaN in a node that the target goes on to reject.
    for (size_t key = visible.prefix; key < visible.offsets.size(); key++) {
      UNROLL for (int head = 0; head < Heads; head++) {
        if (visible.masks[key][lane + head]) add(key, head);
      }
    }
    UNROLL for (int head = 0; head < Heads; head++) {
      float* own = out.sums() + (lane + head) * segment.head_dim + channel;
      UNROLL for (int v = 0; v < Width; v++)
        store_some(own + v * kLanes, sums[head][v], channels);
    }
  }
};

}  // namespace eagle
