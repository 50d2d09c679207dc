// Fetches weights ahead of their use. A decoding step takes about as long as this does.
#pragma once

#include "processor.h"
#include "simd.h"
#include "types.h"

namespace eagle {

// Into level 2, which can have more lines under way.
ALWAYS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// An Intel core's own prefetcher follows one stream in each 4 KB page, so it reads a quarter faster
// from four pages in turn than from one. This covers memory in that order, a window at a time. An
// AMD core is faster with one stream, so there a "page" is just a line.
class WeightPrefetcher {
 public:
  static constexpr int64_t kPages = 4, kWindowBytes = kPages * 4096;
  static constexpr int64_t kRoundBytes = 64 * kPages;  // a line of each page

  WeightPrefetcher() = default;

  // It stops at `end`. If the weights are read `passes` times, each does its part of the fetching.
  WeightPrefetcher(const char* end, int64_t passes)
      : end_(end), stride_(ceil_div(kRoundBytes, passes)) {}

  void aim(const char* weights, int64_t bytes_ahead) {
    wanted_ = offset_ = weights + bytes_ahead - kOrder.lag - end_;
  }

  // Call it once for each `kRoundBytes` that are read, and then `fetch` each page.
  ALWAYS_INLINE void next_round() {
    round_ = round_at(std::min<int64_t>(offset_, -1));
    offset_ += stride_;
  }

  ALWAYS_INLINE void fetch(int page) const { prefetch(round_ + page * kOrder.page_bytes); }

  // The fetches that go with reading `Bytes` at `at` within a round.
  template <int Bytes>
  ALWAYS_INLINE void fetch_for(int at) const {
    if (at % 64) return;
    UNROLL for (int line = 0; line < (Bytes + 63) / 64; line++)
      fetch(at / 64 + line);
  }

  // Instead of the two above, for reading `bytes`: it fetches no line twice.
  ALWAYS_INLINE void fetch_rounds_for(int64_t bytes) {
    for (int64_t round = 0; round < bytes / kRoundBytes; round++) {
      const bool is_new = offset_ < 0 && (offset_ & (kRoundBytes - 1)) < stride_;
      next_round();
      if (is_new) fetch_for<kRoundBytes>(0);
    }
  }

  // Instead of all those, for a reader whose steps are of any size: goes `bytes` further.
  ALWAYS_INLINE void advance(int64_t bytes) {
    wanted_ = std::min<int64_t>(wanted_ + bytes, 0);
    if (kOrder.is_plain()) {
      for (; offset_ < wanted_; offset_ += kRoundBytes) {
        UNROLL for (int line = 0; line < kPages; line++)
          __builtin_prefetch(end_ + offset_ + 64 * line);  // this lead fits in level 1
      }
      return;
    }
    for (; offset_ < wanted_; offset_ += kRoundBytes) {
      round_ = round_at(offset_);
      fetch_for<kRoundBytes>(0);
    }
  }

 private:
  struct Order {
    Order(int64_t page_bytes, int64_t lag)
        : page_bytes(page_bytes),
          lag(lag),
          window_mask(-kPages * page_bytes),
          round_mask(kPages * page_bytes - kRoundBytes) {}
    bool is_plain() const { return page_bytes == 64; }
    const int64_t page_bytes;
    const int64_t lag;  // behind its aim: a small window needs less of a lead
    const int64_t window_mask, round_mask;
  };
  static inline const Order kOrder = is_amd() ? Order(64, kWindowBytes / 2) : Order(4096, 0);

  ALWAYS_INLINE const char* round_at(int64_t offset) const {
    return end_ + (offset & kOrder.window_mask) + uint64_t(offset & kOrder.round_mask) / kPages;
  }

  const char *end_, *round_;
  int64_t offset_, stride_, wanted_;
};

}  // namespace eagle
