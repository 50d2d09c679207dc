// What the kernels share with their callers.
#pragma once

#include <cstdint>
#include <type_traits>

namespace eagle {

// Both enumerations are mirrored in library.py.
enum Storage : int64_t {
  kFloat32 = 0,
  kBfloat16,
  kInt8,
  kInt16,
  kFloat16,
  kInt4,
  kScaledInt8,
  kFp8
};
enum Activation : int64_t { kIdentity = 0, kSilu, kGeluTanh, kGelu, kQuickGelu, kRelu };

// Thrown by a kernel before it would leave a tensor, and never from a task of the pool.
struct OutOfRange {
  const char* message;
};

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Calls `function` with `count`, from 1 to `Most`, as a constant: a tile's sums need registers.
template <int Most, class Function>
inline __attribute__((always_inline)) void with_constant(int64_t count, const Function& function) {
  if (count == Most) return function(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, function);
}

}  // namespace eagle
