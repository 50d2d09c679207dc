// Fetches weights ahead of their use. A decoding step takes about as long as this does.
#pragma once

#include "simd.h"
#include "types.h"

namespace eagle {

// Into level 2, which can have more lines under way.
ALWAYS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// A core's own prefetcher follows one stream in each 4 KB page, so it reads a quarter faster from
// four pages in turn than from one. This covers memory in that order, a window at a time.
class WeightPrefetcher {
 public:
  static constexpr int64_t kPages = 4, kPageBytes = 4096, kWindowBytes = kPages * kPageBytes;
  static constexpr int64_t kRoundBytes = 64 * kPages;  // a line of each page

  WeightPrefetcher() = default;

  // It stops at `end`. If the weights are read `passes` times, each does its part of the fetching.
  WeightPrefetcher(const char* end, int64_t passes)
      : end_(end), stride_(ceil_div(kRoundBytes, passes)) {}

  void aim(const char* weights, int64_t bytes_ahead) { offset_ = weights + bytes_ahead - end_; }

  // Call it once for each `kRoundBytes` that are read, and then `fetch` each page.
  ALWAYS_INLINE void next_round() {
    const int64_t offset = std::min<int64_t>(offset_, -1);
    round_ = end_ + (offset & -kWindowBytes) + (offset & (kWindowBytes - kRoundBytes)) / kPages;
    offset_ += stride_;
  }

  ALWAYS_INLINE void fetch(int page) const { prefetch(round_ + page * kPageBytes); }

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
    for (owed_ += bytes; owed_ > 0 && offset_ < 0; owed_ -= kRoundBytes) {
      next_round();
      fetch_for<kRoundBytes>(0);
    }
  }

 private:
  const char *end_, *round_;
  int64_t offset_, stride_, owed_ = 0;
};

}  // namespace eagle
