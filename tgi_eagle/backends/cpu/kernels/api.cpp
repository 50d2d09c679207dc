// The C interface that library.py loads. It needs neither Python's headers nor PyTorch's.
#include <cstddef>
#include <string>

#include "attention.h"
#include "encoder_attention.h"
#include "linear.h"
#include "norm.h"
#include "peak.h"
#include "processor.h"
#include "rank.h"
#include "replay.h"
#include "rows.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace eagle;

// In the order of `SIGNATURES` in library.py. A kernel that has an output takes it last.
static constexpr Kernel kKernels[] = {
    KERNEL(linear),
    KERNEL(pack_integers),
    KERNEL(norm),
    KERNEL(check_pages),
    KERNEL(paged_attention),
    KERNEL(store_heads),
    KERNEL(encoder_attention),
    KERNEL(take),
    KERNEL(copy_columns),
    KERNEL(add),
    KERNEL(scale),
    KERNEL(mask_columns),
    KERNEL(multiply_at_peak),
    KERNEL(read_at_peak),
    KERNEL(take_scaled),
};

#define FIELD(name) \
  " " #name "@" + to_string(offsetof(Struct, name)) + ":" + to_string(sizeof(Struct::name))

static std::string describe_interface() {
  using std::string, std::to_string;
  string text;
  const auto describe = [&](string name, size_t size, std::initializer_list<string> fields) {
    text += name + ":" + to_string(size);
    for (const string& field : fields) text += field;
    text += "\n";
  };
  {
    using Struct = PackedLinear;
    describe("PackedLinear", sizeof(Struct),
             {FIELD(panels), FIELD(bias), FIELD(scales), FIELD(lora_panels), FIELD(inputs),
              FIELD(outputs), FIELD(lora_rank), FIELD(group_size), FIELD(storage),
              FIELD(activation), FIELD(is_gated), FIELD(input_ids), FIELD(columns),
              FIELD(scale_storage), FIELD(has_zeros), FIELD(rounds_rows)});
  }
  {
    using Struct = StepPlan;
    describe("StepPlan", sizeof(Struct),
             {FIELD(logical_positions), FIELD(slots), FIELD(owners), FIELD(prefix_ends),
              FIELD(branch_slots), FIELD(page_table), FIELD(query_rows), FIELD(cache), FIELD(rows),
              FIELD(queries), FIELD(sequences), FIELD(branch_width), FIELD(table_width),
              FIELD(page_size), FIELD(prefix_start), FIELD(layers), FIELD(kv_heads),
              FIELD(cache_slots), FIELD(head_dim)});
  }
  {
    using Struct = AttentionLayer;
    describe("AttentionLayer", sizeof(Struct),
             {FIELD(query_norm), FIELD(key_norm), FIELD(index), FIELD(heads), FIELD(kv_heads),
              FIELD(head_dim), FIELD(window), FIELD(scale), FIELD(query_eps), FIELD(key_eps)});
  }
  {
    using Struct = RecordedCall;
    describe("RecordedCall", sizeof(Struct),
             {FIELD(kernel), FIELD(constants), FIELD(variable_ids)});
  }
  for (const Kernel& kernel : kKernels) text += string(kernel.name) + ":" + kernel.signature + "\n";
  return text;
}

// The structures' layouts and the kernels' signatures, which library.py compares with its own.
EXPORT const char* eagle_interface() {
  static const std::string text = describe_interface();
  return text.c_str();
}

EXPORT int64_t eagle_lanes() { return kLanes; }

// Whether this processor runs the build of that name in setup.py. Ask the baseline build.
EXPORT int64_t eagle_supports(const char* instruction_set) { return supports(instruction_set); }

// A pool lives as long as the process.
EXPORT Pool* eagle_create_pool(int64_t threads) { return new Pool(threads); }

// These two return null, or why a kernel refused its arguments.

EXPORT const char* eagle_call(Pool* pool, int64_t kernel, const Word* arguments) try {
  kKernels[kernel].call(*pool, arguments);
  return nullptr;
} catch (const OutOfRange& error) {
  return error.message;
}

EXPORT const char* eagle_replay(Pool* pool, const RecordedCall* calls, int64_t count,
                                const int64_t* variables) try {
  replay(*pool, kKernels, calls, count, variables);
  return nullptr;
} catch (const OutOfRange& error) {
  return error.message;
}

EXPORT int64_t eagle_top_k_logprobs(const float* logits, int64_t count, float temperature,
                                    int64_t k, int64_t* indices, float* logprobs) {
  return top_k_logprobs(logits, count, temperature, k, indices, logprobs);
}

EXPORT void eagle_add_gumbel_noise(const float* logits, int64_t count, float temperature,
                                   int64_t key, const int64_t* token_ids, float* out) {
  add_gumbel_noise(logits, count, temperature, key, token_ids, out);
}
