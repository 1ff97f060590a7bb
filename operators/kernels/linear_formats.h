// How Linear multiplies a group of inputs by a panel of weights, for each number format.
// Those of 4 bits are in nibble_formats.h. layout.py writes the weights in the order of reading.
#pragma once

#include "byte_products.h"

namespace {

constexpr int kPanelColumns = 32, kPanelVectors = kPanelColumns / kLanes;
constexpr int kGroupWidth = 256;  // Inputs that share a float scale. The last group may be shorter,
constexpr int kBlockWidth = 64;   // but it is padded to whole blocks.
constexpr int kPrefetchWidth = 16;

using PanelRow = Floats[kPanelVectors];

// The weights of one group in one panel.
struct Weights {
  const uint8_t* data;
  const float* scales;  // One for each column.
  int64_t blocks;
};

// Fetches the next group's weights a little at a time, so that memory and arithmetic overlap.
struct Prefetcher {
  uintptr_t next;  // Not a pointer, because it runs past the end of the weights.
  int64_t share;   // Bytes for each call.
  uintptr_t goal = next;

  INLINE void advance(int calls = 1) {
    _Pragma("GCC unroll 1") for (goal += calls * share; next < goal; next += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    }
  }
};

// A group of a row, for weights of 8 or 4 bits.
struct alignas(16) QuantizedInputs {
  int8_t levels[kGroupWidth];
  uint32_t offsets[kGroupWidth / kPartWidth];
  float step;

  // Those of this row and the next ones.
  INLINE InputRows rows() const { return {levels, offsets, sizeof *this}; }
};

template <int Rows, int Vectors, class Inputs>
INLINE void add_dequantized(const Bits (&sums)[Rows][Vectors], const Inputs* inputs,
                            const Weights& weights, int first, PanelRow* out) {
  UNROLL for (int v = 0; v < Vectors; ++v) {
    Floats scales = load<Floats>(weights.scales + (first + v) * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      out[r][first + v] += to_floats(sums[r][v]) * scales * inputs[r].step;
    }
  }
}

// Each format has `prepare`, which turns floats into its Inputs, and `multiply`, which adds the
// products of some rows to `out`, from vector `first` on. That advances the Prefetcher once for
// each kPrefetchWidth inputs.

// A block is [64 inputs][32 columns].
struct Float32 {
  static constexpr int kBlockBytes = kBlockWidth * kPanelColumns * sizeof(float);
  static constexpr bool kHasScales = false;
  struct alignas(64) Inputs {
    float values[kGroupWidth + kLanes];  // The padding puts rows in different cache sets.
  };

  template <int Count>
  static INLINE void prepare(Floats (&x)[Count], Inputs& to) {
    memcpy(to.values, x, sizeof x);
  }

  template <int Rows, int Vectors>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out) {
    Floats sums[Rows][Vectors] = {};
    const uint8_t* from = weights.data + first * 64;
    for (int64_t k = 0; k < weights.blocks * kBlockWidth; ++k, from += kPanelVectors * 64) {
      if (k % kPrefetchWidth == 0) ahead.advance();
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Floats w = load<Floats>(from + v * 64);
        UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][v] = multiply_add(sums[r][v], w, splat(inputs[r].values[k]));
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) out[r][first + v] += sums[r][v];
    }
  }
};

// A block is [32][32 columns][2 inputs]. A group's levels, of inputs and of weights alike, have a
// Euclidean length below 2^15. So each fits in 16 bits, and the sum of their products in 32.
struct Int16 {
  static constexpr int kBlockBytes = kBlockWidth * kPanelColumns * sizeof(int16_t);
  static constexpr bool kHasScales = true;
  static constexpr float kLength = 32700;  // Rounding adds at most 8 to it.
  struct alignas(64) Inputs {
    int16_t levels[kGroupWidth];
    float step;
  };

  template <int Count>
  static INLINE void prepare(Floats (&x)[Count], Inputs& to) {
    hadamard(x);
    Floats squares = {};
    for (Floats v : x) squares += v * v;
    to.step = step_size(splat(__builtin_sqrtf(lane_sum(squares))), kLength);
    float inverse = 1 / to.step;
    for (int i = 0; i < Count; ++i) {
      Ints nearest = Ints(rounded(x[i] * inverse));
      store(to.levels + i * kLanes, __builtin_convertvector(nearest, Shorts16));
    }
  }

  template <int Rows, int Vectors>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out) {
    Bits sums[Rows][Vectors] = {};
    const uint8_t* from = weights.data + first * 64;
    for (int64_t k = 0; k < weights.blocks * kBlockWidth; k += 2, from += kPanelVectors * 64) {
      if (k % kPrefetchWidth == 0) ahead.advance();
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Bits w = load<Bits>(from + v * 64);
        UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][v] = dot_shorts(sums[r][v], w, splat_bits(inputs[r].levels + k));
        }
      }
    }
    add_dequantized(sums, inputs, weights, first, out);
  }
};

// A block is [16][32 columns][4 inputs], with a zero point of 128.
struct Int8 {
  static constexpr int kBlockBytes = kBlockWidth * kPanelColumns;
  static constexpr bool kHasScales = true;
  using Inputs = QuantizedInputs;

  template <int Count>
  static INLINE void prepare(Floats (&x)[Count], Inputs& to) {
    hadamard(x);
    to.step = input_step(x, Count);
    round_inputs(x, Count, to.step, to.levels, to.offsets);
  }

  template <int Rows, int Vectors>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out) {
    Bits sums[Rows][Vectors];
    const uint8_t* from = weights.data + first * 64;
    auto levels = [from](int64_t k, int v) {
      return load<Bits>(from + k * kPanelColumns + v * 64);
    };
    Prefetcher own = ahead;  // A copy stays in registers.
    multiply_levels(sums, inputs->rows(), weights.blocks * kBlockWidth, levels,
                    [&](int64_t) { own.advance(); });
    ahead = own;
    add_dequantized(sums, inputs, weights, first, out);
  }
};

}  // namespace
