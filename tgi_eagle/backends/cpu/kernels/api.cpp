// The C interface that library.py loads. It needs neither Python's headers nor PyTorch's.
#include <vector>

#include "attention.h"
#include "linear.h"
#include "norm.h"
#include "pool.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace eagle;

EXPORT int64_t eagle_lanes() { return kLanes; }

// The widest vector, in floats, that this processor has kernels for. Ask the baseline build.
EXPORT int64_t eagle_widest_lanes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return 16;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return kLanes;
}

// A pool lives as long as the process.
EXPORT Pool* eagle_create_pool(int64_t threads) { return new Pool(threads); }

EXPORT void eagle_rms_norm(Pool* pool, const float* rows, int64_t row_count, int64_t width,
                           const float* weight, float eps, const float* residual, float* out) {
  constexpr int64_t kTaskRows = 32;
  pool->run((row_count + kTaskRows - 1) / kTaskRows, [&](int64_t task) {
    const int64_t end = std::min(row_count, (task + 1) * kTaskRows) * width;
    for (int64_t at = task * kTaskRows * width; at < end; at += width)
      rms_norm(rows + at, weight, eps, width, residual ? residual + at : nullptr, out + at);
  });
}

EXPORT void eagle_linear(Pool* pool, const PackedLinear* layer, const float* rows,
                         int64_t row_count, const float* norm_weight, float norm_eps,
                         const float* residual, float* out) {
  if (norm_weight) {
    static thread_local std::vector<float> normed;
    if (normed.size() < size_t(row_count * layer->inputs)) normed.resize(row_count * layer->inputs);
    eagle_rms_norm(pool, rows, row_count, layer->inputs, norm_weight, norm_eps, nullptr,
                   normed.data());
    rows = normed.data();
  }
  if (layer->is_bfloat16)
    multiply<Bfloat16Weights>(*pool, *layer, rows, row_count, residual, out);
  else
    multiply<Float32Weights>(*pool, *layer, rows, row_count, residual, out);
}

EXPORT void eagle_attention(Pool* pool, const StepPlan* plan, const AttentionLayer* layer,
                            int64_t layer_index, float* qkv, const float* cos, const float* sin,
                            float* out) {
  Attention(*plan, *layer, layer_index, qkv).run(*pool, cos, sin, out);
}
