// A whole decoder layer, as layers/decoder_layer.py states it. Run from here, a pass leaves no gaps in which
// the other threads would wait for Python.
#pragma once

#include <vector>

#include "attention.h"
#include "linear.h"
#include "norm.h"

namespace eagle {

// Mirrored in library.py.
struct Block {
  const PackedLinear *qkv, *output, *gate_up, *down;
  const AttentionLayer* attention;
  const float *attention_norm, *mlp_norm;
  const float *attention_output_norm, *mlp_output_norm;  // or null
  int64_t rotation;                                      // which of the step's it takes
  float eps;
};

inline void norm_rows(Pool& pool, const float* rows, int64_t count, int64_t width,
                      const float* weight, float eps, const float* residual, float* out) {
  constexpr int64_t kTaskRows = 32;
  pool.run((count + kTaskRows - 1) / kTaskRows, [&](int64_t task) {
    const int64_t end = std::min(count, (task + 1) * kTaskRows) * width;
    for (int64_t at = task * kTaskRows * width; at < end; at += width)
      rms_norm(rows + at, weight, eps, width, residual ? residual + at : nullptr, out + at);
  });
}

// Memory that a thread keeps between calls, aligned for whole vectors.
class Scratch {
 public:
  float* floats(int64_t count) {
    if (vectors_.size() * kLanes < size_t(count)) vectors_.resize((count + kLanes - 1) / kLanes);
    return reinterpret_cast<float*>(vectors_.data());
  }

 private:
  std::vector<Floats> vectors_;
};

// `residual + layer(norm(rows))`. `norm` and `residual` may be null, and `out` may be `residual`.
inline void apply(Pool& pool, const PackedLinear& layer, const float* rows, int64_t count,
                  const float* norm, float eps, const float* residual, float* out) {
  if (norm) {
    static thread_local Scratch scratch;
    float* normed = scratch.floats(count * layer.inputs);
    norm_rows(pool, rows, count, layer.inputs, norm, eps, nullptr, normed);
    rows = normed;
  }
  switch (layer.storage) {
    case kFloat32: return multiply<Float32Weights>(pool, layer, rows, count, residual, out);
    case kBfloat16: return multiply<Bfloat16Weights>(pool, layer, rows, count, residual, out);
    case kInt8: return multiply<Int8Weights>(pool, layer, rows, count, residual, out);
  }
}

// Adds what follows attention to `hidden`.
inline void finish_block(Pool& pool, const Block& block, const float* attended, int64_t rows,
                         float* hidden) {
  static thread_local Scratch gated_scratch, result_scratch;
  const int64_t width = block.down->outputs;
  const auto add = [&](const PackedLinear& layer, const float* inputs, const float* norm) {
    if (!norm) return apply(pool, layer, inputs, rows, nullptr, 0, hidden, hidden);
    float* result = result_scratch.floats(rows * width);
    apply(pool, layer, inputs, rows, nullptr, 0, nullptr, result);
    norm_rows(pool, result, rows, width, norm, block.eps, hidden, hidden);
  };
  add(*block.output, attended, block.attention_output_norm);
  float* gated = gated_scratch.floats(rows * block.gate_up->outputs);
  apply(pool, *block.gate_up, hidden, rows, block.mlp_norm, block.eps, nullptr, gated);
  add(*block.down, gated, block.mlp_output_norm);
}

// Advances `hidden` in place.
inline void run_block(Pool& pool, const Block& block, const StepPlan& plan, int64_t index,
                      const float* cos, const float* sin, float* hidden) {
  static thread_local Scratch qkv_scratch, attended_scratch;
  float* qkv = qkv_scratch.floats(plan.rows * block.qkv->outputs);
  float* attended = attended_scratch.floats(plan.rows * block.output->inputs);
  apply(pool, *block.qkv, hidden, plan.rows, block.attention_norm, block.eps, nullptr, qkv);
  Attention(plan, *block.attention, index, qkv).run(pool, cos, sin, attended);
  finish_block(pool, block, attended, plan.rows, hidden);
}

}  // namespace eagle
