// Gathers, copies and elementwise operations on `[count, width]`.
#pragma once

#include <algorithm>

#include "pool.h"
#include "types.h"

namespace eagle {

// Calls `task(row)` for each row. A few rows stay on the calling thread.
template <class Task>
void for_each_row(Pool& pool, int64_t count, const Task& task) {
  constexpr int64_t kTaskRows = 32;
  pool.run(ceil_div(count, kTaskRows), [&](int64_t block) {
    const int64_t end = std::min(count, (block + 1) * kTaskRows);
    for (int64_t row = block * kTaskRows; row < end; row++) task(row);
  });
}

// Copies rows of a float32 or bfloat16 table as float32.
inline void take(Pool&, const void* table, Storage storage, int64_t length, int64_t width,
                 const int64_t* rows, int64_t count, uint32_t* out) {
  for (int64_t i = 0; i < count; i++, out += width) {
    if (rows[i] < 0 || rows[i] >= length) throw OutOfRange{"a row is outside the table"};
    if (storage == kFloat32) {
      std::copy_n(static_cast<const uint32_t*>(table) + rows[i] * width, width, out);
    } else {
      const uint16_t* row = static_cast<const uint16_t*>(table) + rows[i] * width;
      std::transform(row, row + width, out, [](uint32_t half) { return half << 16; });
    }
  }
}

// `out[:, out_start : out_start + columns] = rows[:, start : start + columns]`.
inline void copy_columns(Pool& pool, const float* rows, int64_t count, int64_t width, int64_t start,
                         int64_t columns, int64_t out_width, int64_t out_start, float* out) {
  for_each_row(pool, count, [&](int64_t row) {
    std::copy_n(rows + row * width + start, columns, out + row * out_width + out_start);
  });
}

// In the rest, `out` may be `rows`.

inline void add(Pool& pool, const float* rows, const float* others, int64_t count, int64_t width,
                float* out) {
  for_each_row(pool, count, [&](int64_t row) {
    for (int64_t i = row * width; i < (row + 1) * width; i++) out[i] = rows[i] + others[i];
  });
}

inline void scale(Pool& pool, const float* rows, float factor, int64_t count, int64_t width,
                  float* out) {
  for_each_row(pool, count, [&](int64_t row) {
    for (int64_t i = row * width; i < (row + 1) * width; i++) out[i] = rows[i] * factor;
  });
}

inline void mask_columns(Pool& pool, const float* rows, const int64_t* row_ids,
                         const int64_t* column_ids, int64_t count, int64_t width, float* out) {
  for_each_row(pool, count, [&](int64_t row) {
    for (int64_t column = 0, i = row * width; column < width; column++, i++)
      out[i] = row_ids[row] == column_ids[column] ? rows[i] : 0.f;
  });
}

}  // namespace eagle
