// The C interface that library.py loads. It needs neither Python's headers nor PyTorch's.
#include "block.h"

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
  norm_rows(*pool, rows, row_count, width, weight, eps, residual, out);
}

EXPORT void eagle_linear(Pool* pool, const PackedLinear* layer, const float* rows,
                         int64_t row_count, const float* norm_weight, float norm_eps,
                         const float* residual, float* out) {
  apply(*pool, *layer, rows, row_count, norm_weight, norm_eps, residual, out);
}

EXPORT void eagle_attention(Pool* pool, const StepPlan* plan, const AttentionLayer* layer,
                            int64_t layer_index, float* qkv, const float* cos, const float* sin,
                            float* out) {
  Attention(*plan, *layer, layer_index, qkv).run(*pool, cos, sin, out);
}

// Runs the layers from `first` up to `end`. `angles` holds a cosine and a sine table for each layer.
EXPORT void eagle_blocks(Pool* pool, const StepPlan* plan, const Block* blocks, int64_t first,
                         int64_t end, const float* const* angles, float* hidden) {
  for (int64_t i = first; i < end; i++)
    run_block(*pool, blocks[i], *plan, i, angles[2 * i], angles[2 * i + 1], hidden);
}
