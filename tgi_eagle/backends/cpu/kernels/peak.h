// The limits that benchmarks hold the kernels to: arithmetic without memory, and the reverse.
#pragma once

#include "product_integer.h"

namespace eagle {

constexpr int kPeakSums = 12;  // enough to hide an instruction's latency

// Keeps the compiler from knowing a value, and from dropping the work that made it.
template <class Vector>
ALWAYS_INLINE void hide(Vector& vector) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(vector));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(vector));
#else
  asm volatile("" : "+m"(vector));
#endif
}

template <class Vector, class Step>
ALWAYS_INLINE void repeat_on_sums(int64_t steps, const Step& step) {
  Vector sums[kPeakSums] = {}, operand = Vector{} + 1;
  for (; steps > 0; steps -= kPeakSums) {
    UNROLL for (Vector& sum : sums) {
      hide(operand);
      step(sum, operand);
      hide(sum);
    }
  }
}

template <class Format>
void integer_peak(int64_t products) {
  constexpr int64_t kBytes = sizeof(typename Format::Code);
#if defined(__AMX_INT8__)
  // Its power, and so its speed, depends on the data.
  alignas(64) uint32_t noise[256];
  for (uint32_t i = 0; i < 256; i++) noise[i] = (i * i + i) * 2654435761u;
  AmxBase::begin();
  asm volatile("" : : "r"(noise) : "memory");
  _tile_loadd(4, noise, 64);
  _tile_loadd(5, noise, 64);
  for (int64_t left = products * kBytes * kBytes; left > 0; left -= 4 * 16 * 16 * kBlock) {
    _tile_dpbssd(0, 4, 5);
    _tile_dpbssd(1, 4, 5);
    _tile_dpbssd(2, 4, 5);
    _tile_dpbssd(3, 4, 5);
  }
#else
  repeat_on_sums<Ints>(products * kBytes / (4 * kLanes),
                       [](Ints& sum, Ints x) { add_dot(Format{}, sum, x, x); });
#endif
}

// Does `tasks` times `products` multiply-adds of this type.
inline void multiply_at_peak(Pool& pool, Storage storage, int64_t tasks, int64_t products) {
  pool.run(tasks, [&](int64_t) {
    if (storage == kInt8) return integer_peak<Int8Format>(products);
    if (storage == kInt16) return integer_peak<Int16Format>(products);
    repeat_on_sums<Floats>(products / kLanes,
                           [](Floats& sum, Floats x) { sum = multiply_add(x, x, sum); });
  });
}

// Touches each cache line of `tasks` times `bytes`, which is a multiple of a page.
inline void read_at_peak(Pool& pool, const char* memory, int64_t tasks, int64_t bytes) {
  pool.run(tasks, [&](int64_t task) {
    const char* line = memory + task * bytes;
    WeightPrefetcher prefetcher(memory + pool.end_of_share(task, tasks) * bytes, 1);
    prefetcher.aim(line, WeightPrefetcher::kWindowBytes);
    while (line < memory + (task + 1) * bytes) {
      prefetcher.next_round();
      UNROLL for (int page = 0; page < WeightPrefetcher::kPages; page++, line += 64) {
        prefetcher.fetch(page);
        Quad value = load<Quad>(line);
        hide(value);
      }
    }
  });
}

}  // namespace eagle
