// The linear layer, for every type of weight.
#pragma once

#include "product_float.h"
#include "product_integer.h"
#include "product_scaled.h"

namespace eagle {

// `residual + layer(norm(rows))`, with the arguments that `Product` describes.
inline void linear(Pool& pool, const PackedLinear* layer, const float* rows, int64_t count,
                   const float* norm_weight, const float* norm_bias, float eps,
                   const float* lora_rows, const float* residual, float* out) {
  const Product product{*layer,    count,    rows, {norm_weight, norm_bias, eps},
                        lora_rows, residual, out};
  switch (layer->storage) {
    case kFloat32: return multiply_floats<Float32Weights>(pool, product);
    case kBfloat16: return multiply_floats<Bfloat16Weights>(pool, product);
    case kInt8: return multiply_integers<Int8Format>(pool, product);
    case kInt16: return multiply_integers<Int16Format>(pool, product);
    default: return multiply_scaled(pool, product);
  }
}

// Lays out `codes` [panels, 2, lanes, padded inputs] for this instruction set.
inline void pack_integers(Pool& pool, const void* codes, Storage storage, int64_t panels,
                          int64_t inputs, int64_t group_size, char* out) {
  const Groups groups(inputs, group_size);
  if (storage == kInt8)
    IntegerProduct<IntegerTiles<Int8Format>>::pack(pool, codes, panels, groups, out);
  else IntegerProduct<IntegerTiles<Int16Format>>::pack(pool, codes, panels, groups, out);
}

}  // namespace eagle
