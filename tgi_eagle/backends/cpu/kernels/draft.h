// A pass of a one-layer EAGLE-3 draft, as drafts/eagle.py states it.
#pragma once

#include "block.h"

namespace eagle {

// Mirrored in library.py. The layer's attention norm is that of the embeddings.
struct DraftNetwork {
  Block layer;
  const PackedLinear *fc, *head;
  const float* aux_norms;  // [taps, the target's width], or null
  const float *state_norm, *final_norm;
  int64_t taps, norm_before_residual, norm_output;
};

inline void fuse_aux(Pool& pool, const DraftNetwork& network, const float* aux, int64_t rows,
                     float* out) {
  static thread_local Scratch scratch;
  if (network.aux_norms) {
    const int64_t width = network.fc->inputs / network.taps;
    float* normed = scratch.floats(rows * network.fc->inputs);
    for (int64_t i = 0; i < rows * network.taps; i++)
      rms_norm(aux + i * width, network.aux_norms + i % network.taps * width, network.layer.eps,
               width, nullptr, normed + i * width);
    aux = normed;
  }
  apply(pool, *network.fc, aux, rows, nullptr, 0, nullptr, out);
}

// `inputs` are the target's aux states or the parents' own. `state` and `logits` get the query rows.
inline void run_draft(Pool& pool, const DraftNetwork& network, const StepPlan& plan,
                      const float* cos, const float* sin, const float* embeddings,
                      const float* inputs, bool are_aux, float* state, float* logits) {
  static thread_local Scratch fused_scratch, paired_scratch, qkv_scratch, attended_scratch;
  const Block& layer = network.layer;
  const int64_t rows = plan.rows, queries = plan.queries, width = layer.down->outputs;
  if (are_aux) {
    float* fused = fused_scratch.floats(rows * width);
    fuse_aux(pool, network, inputs, rows, fused);
    inputs = fused;
  }

  float* paired = paired_scratch.floats(rows * 2 * width);
  for (int64_t at = 0; at < rows * width; at += width) {
    rms_norm(embeddings + at, layer.attention_norm, layer.eps, width, nullptr, paired + 2 * at);
    rms_norm(inputs + at, network.state_norm, layer.eps, width, nullptr, paired + 2 * at + width);
  }
  for (int64_t query = 0; query < queries; query++) {
    const int64_t at = (plan.query_rows ? plan.query_rows[query] : query) * width;
    const float* residual = network.norm_before_residual ? paired + 2 * at + width : inputs + at;
    std::copy_n(residual, width, state + query * width);
  }

  float* qkv = qkv_scratch.floats(rows * layer.qkv->outputs);
  float* attended = attended_scratch.floats(queries * layer.output->inputs);
  apply(pool, *layer.qkv, paired, rows, nullptr, 0, nullptr, qkv);
  Attention(plan, *layer.attention, 0, qkv).run(pool, cos, sin, attended);
  finish_block(pool, layer, attended, queries, state);

  float* normed = network.norm_output ? state : paired;
  norm_rows(pool, state, queries, width, network.final_norm, layer.eps, nullptr, normed);
  apply(pool, *network.head, normed, queries, nullptr, 0, nullptr, logits);
}

}  // namespace eagle
