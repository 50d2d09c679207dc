// A panel of a scaled weight, whose values are `(code - zero) * scale`.
//
// It holds its scales [groups, 2, lanes], any zeros [groups, 2, lanes] in bytes, padding to a cache
// line, and its codes. So a product reads one stream of memory.
#pragma once

#include "scaled_codes.h"

namespace eagle {

constexpr int64_t kColumnBlock = 32;  // rows and groups are whole blocks

template <class Codes>
constexpr int64_t kBlockSteps = kColumnBlock / Codes::kColumns;
template <class Codes>
constexpr int64_t kCodeBlockBytes = kBlockSteps<Codes> * Codes::kStepBytes;

struct ScaledPanel {
  const char *scales, *zeros, *codes;  // `zeros` may be null
  Storage scale_storage;

  ALWAYS_INLINE Sums scales_of(int64_t group) const {
    if (__builtin_expect(scale_storage == kFloat16, 1)) {
      const char* own = scales + group * 4 * kLanes;
      return {from_float16(load<HalfShorts>(own)),
              from_float16(load<HalfShorts>(own + 2 * kLanes))};
    }
    if (scale_storage == kBfloat16) {  // [groups, lanes, 2]
      const Words pairs = load<Words>(scales + group * 4 * kLanes);
      return {(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000u)};
    }
    return {load(scales + group * 8 * kLanes), load(scales + group * 8 * kLanes + 4 * kLanes)};
  }

  // For one of the panel's two vectors.
  template <class Codes>
  ALWAYS_INLINE Ints zeros_of(int64_t group, int vector) const {
    if (!Codes::kHasZero || !zeros) return Ints{} + Codes::kDefaultZero;
    return load_unsigned_bytes(zeros + (2 * group + vector) * kLanes);
  }

  template <class Codes>
  ALWAYS_INLINE Sums float_zeros_of(int64_t group) const {
    return {to_floats(zeros_of<Codes>(group, 0)), to_floats(zeros_of<Codes>(group, 1))};
  }
};

class ScaledPanels {
 public:
  ScaledPanels(const PackedLinear& layer, int64_t block_bytes) : layer_(layer) {
    const int64_t count = 2 * kLanes * ceil_div(layer.columns, layer.group_size);
    scale_bytes_ = count * (layer.scale_storage == kFloat32 ? 4 : 2);
    header_bytes = 64 * ceil_div(scale_bytes_ + (layer.has_zeros ? count : 0), 64);
    bytes = header_bytes + layer.columns / kColumnBlock * block_bytes;
  }

  ScaledPanel operator[](int64_t panel) const {
    const char* start = static_cast<const char*>(layer_.panels) + panel * bytes;
    return {start, layer_.has_zeros ? start + scale_bytes_ : nullptr, start + header_bytes,
            layer_.scale_storage};
  }

  int64_t header_bytes, bytes;  // of each

 private:
  const PackedLinear& layer_;
  int64_t scale_bytes_;
};

// A stretch of a row's blocks: as many whole groups as fit in `most`, or a part of a larger one.
// The blocks that it has of one group are a *run*.
struct Span {
  Span(const PackedLinear& layer, int64_t most)
      : row_blocks_(layer.columns / kColumnBlock),
        group_blocks_(layer.group_size / kColumnBlock),
        groups_(std::max<int64_t>(most / group_blocks_, 1)),
        most_(most),
        group_end_(groups_ * group_blocks_) {
    measure();
  }

  explicit operator bool() const { return blocks > 0; }
  bool is_last() const { return start + blocks == row_blocks_; }

  // The length of the run that starts at this block of the span.
  int64_t run_at(int64_t block) const { return std::min(group_blocks_, blocks - block); }

  void operator++() {
    start += blocks;
    if (start == group_end_) {
      group += groups_;
      group_end_ += groups_ * group_blocks_;
    }
    measure();
  }

  int64_t start = 0, blocks, group = 0;

 private:
  void measure() { blocks = std::min(most_, std::min(group_end_, row_blocks_) - start); }

  int64_t row_blocks_, group_blocks_, groups_, most_, group_end_;
};

// Copies the weights of some outputs of a layer without a gate, as float32 [count, inputs].
inline void take_scaled(Pool& pool, const PackedLinear* layer, const int64_t* rows, int64_t count,
                        float* out) {
  for (int64_t i = 0; i < count; i++) {
    if (rows[i] < 0 || rows[i] >= layer->outputs) throw OutOfRange{"a row is outside the table"};
  }
  with_codes(layer->storage, [&](auto codes) {
    typedef decltype(codes) Codes;
    const ScaledPanels panels(*layer, kCodeBlockBytes<Codes>);
    for_each_row(pool, count, [&](int64_t i) {
      const ScaledPanel panel = panels[rows[i] / (2 * kLanes)];
      const int64_t lane = rows[i] % (2 * kLanes);
      const auto own = [&](Sums both) {
        return (lane < kLanes ? both.first : both.second)[lane % kLanes];
      };
      // Backwards, since padding comes after the column whose input it repeats.
      for (int64_t start = layer->columns; (start -= kColumnBlock) >= 0;) {
        const Sums zeros = panel.float_zeros_of<Codes>(start / layer->group_size);
        const float scale = own(panel.scales_of(start / layer->group_size));
        ROLLED for (int64_t column = start + kColumnBlock - 1; column >= start; column--) {
          const int64_t input = layer->input_ids ? layer->input_ids[column] : column;
          if (input >= layer->inputs) continue;
          const char* step = panel.codes + column / Codes::kColumns * Codes::kStepBytes;
          const float code = own(Codes::column(step, column % Codes::kColumns, zeros));
          out[i * layer->inputs + input] = code * Codes::kUnit * scale;
        }
      }
    });
  });
}

}  // namespace eagle
