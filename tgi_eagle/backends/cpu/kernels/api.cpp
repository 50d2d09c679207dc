// The C interface that library.py loads. It needs neither Python's headers nor PyTorch's.
#include "draft.h"
#include "rank.h"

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

// `angles` holds a cosine and a sine table for each rotation. `aux` gets the states at the
// boundaries, side by side.
EXPORT void eagle_blocks(Pool* pool, const StepPlan* plan, const Block* blocks, int64_t count,
                         const float* const* angles, const int64_t* boundaries, int64_t taps,
                         const float* embeddings, float* hidden, float* aux) {
  const int64_t width = blocks->down->outputs;
  std::copy_n(embeddings, plan->rows * width, hidden);
  for (int64_t i = 0;; i++) {
    for (int64_t tap = 0; tap < taps; tap++)
      for (int64_t row = 0; boundaries[tap] == i && row < plan->rows; row++)
        std::copy_n(hidden + row * width, width, aux + (row * taps + tap) * width);
    if (i == count) return;
    const float* const* own = angles + 2 * blocks[i].rotation;
    run_block(*pool, blocks[i], *plan, i, own[0], own[1], hidden);
  }
}

EXPORT void eagle_draft(Pool* pool, const StepPlan* plan, const DraftNetwork* network,
                        const float* cos, const float* sin, const float* embeddings,
                        const float* inputs, int64_t are_aux, float* state, float* logits) {
  run_draft(*pool, *network, *plan, cos, sin, embeddings, inputs, are_aux, state, logits);
}

// Copies rows of a table as float32. Returns whether all of them exist.
EXPORT int64_t eagle_take(const void* table, Storage storage, int64_t length, int64_t width,
                          const int64_t* rows, int64_t count, uint32_t* out) {
  for (int64_t i = 0; i < count; i++, out += width) {
    if (rows[i] < 0 || rows[i] >= length) return false;
    if (storage == kFloat32) {
      std::copy_n(static_cast<const uint32_t*>(table) + rows[i] * width, width, out);
    } else {
      const uint16_t* row = static_cast<const uint16_t*>(table) + rows[i] * width;
      std::transform(row, row + width, out, [](uint32_t half) { return half << 16; });
    }
  }
  return true;
}

EXPORT int64_t eagle_likeliest(const float* logits, int64_t count, float temperature,
                               int64_t wanted, int64_t* indices, float* logprobs) {
  return top_k_logprobs(logits, count, temperature, wanted, indices, logprobs);
}

EXPORT void eagle_perturb(const float* logits, int64_t count, float temperature, int64_t key,
                          const int64_t* token_ids, float* out) {
  add_gumbel_noise(logits, count, temperature, key, token_ids, out);
}
