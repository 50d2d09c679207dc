// What the kernels share with their callers.
#pragma once

#include <cstdint>

namespace eagle {

// How a matrix's elements are stored. Mirrored in library.py.
enum Storage : int64_t { kFloat32 = 0, kBfloat16 = 1, kInt8 = 2 };

// Thrown by a kernel before it would leave a tensor, and never from a task of the pool.
struct OutOfRange {
  const char* message;
};

}  // namespace eagle
