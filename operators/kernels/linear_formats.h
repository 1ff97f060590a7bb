// How Linear multiplies a group of inputs by a panel of weights, for each number format.
// layout.py writes the weights in the order in which these read them.
#pragma once

#include "functions.h"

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

  INLINE void advance() {
    _Pragma("GCC unroll 1") for (goal += share; next < goal; next += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    }
  }
};

// x86 without VNNI adds two neighbouring products in 16 bits, so a step must bound pairs too.
INLINE Floats pair_peaks(Floats x) { return maximum(magnitude(x), magnitude(x + swapped<1>(x))); }

// Rounds 32 values to bytes, and returns their lane sums.
INLINE Bits store_levels(Floats first, Floats second, int8_t* to) {
  Bits low = rounded(first), high = rounded(second);
  store(to, __builtin_convertvector(Ints(low), Bytes16));
  store(to + kLanes, __builtin_convertvector(Ints(high), Bytes16));
  return low + high;
}

struct alignas(64) QuantizedInputs {
  int8_t levels[kGroupWidth];
  uint32_t offsets[kGroupWidth / 32];
  float step;

  // `on_sums` is given the lane sums of each 32 levels.
  template <int Count, class OnSums>
  INLINE void quantize(Floats (&x)[Count], OnSums on_sums) {
    hadamard(x);
    Floats peaks = {};
    UNROLL for (int i = 0; i < Count; ++i) peaks = maximum(peaks, pair_peaks(x[i]));
    step = step_size(peaks, 127);
    float inverse = 1 / step;
    UNROLL for (int i = 0; i < Count; i += 2) {
      on_sums(i / 2, store_levels(x[i] * inverse, x[i + 1] * inverse, levels + i * kLanes));
    }
  }
};

template <int Rows, class Inputs>
INLINE void add_dequantized(const Bits (&sums)[Rows][kTileVectors], const Inputs* inputs,
                            const Weights& weights, int first, PanelRow* out) {
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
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

  template <int Rows>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out) {
    Floats sums[Rows][kTileVectors] = {};
    const uint8_t* from = weights.data + first * 64;
    for (int64_t k = 0; k < weights.blocks * kBlockWidth; ++k, from += kPanelVectors * 64) {
      if (k % kPrefetchWidth == 0) ahead.advance();
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        Floats w = load<Floats>(from + v * 64);
        UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][v] = multiply_add(sums[r][v], w, splat(inputs[r].values[k]));
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) out[r][first + v] += sums[r][v];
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

  template <int Rows>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out) {
    Bits sums[Rows][kTileVectors] = {};
    const uint8_t* from = weights.data + first * 64;
    for (int64_t k = 0; k < weights.blocks * kBlockWidth; k += 2, from += kPanelVectors * 64) {
      if (k % kPrefetchWidth == 0) ahead.advance();
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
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
    Bits total = {};
    to.quantize(x, [&](int64_t, Bits sums) { total += sums; });
    to.offsets[0] = byte_offset(int16_t(lane_sum(total)));
  }

  template <int Rows>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out) {
    Bits sums[Rows][kTileVectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = splat_bits(inputs[r].offsets);
    }
    const uint8_t* from = weights.data + first * 64;
    for (int64_t start = 0; start < weights.blocks * kBlockWidth; start += kPrefetchWidth) {
      ahead.advance();
      UNROLL for (int k = 0; k < kPrefetchWidth; k += 4, from += kPanelVectors * 64) {
        Bits w[kTileVectors];
        UNROLL for (int v = 0; v < kTileVectors; ++v) w[v] = load<Bits>(from + v * 64);
        UNROLL for (int r = 0; r < Rows; ++r) {
          Bits x = splat_bits(inputs[r].levels + start + k);
          UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = dot_bytes(sums[r][v], w[v], x);
        }
      }
    }
    add_dequantized(sums, inputs, weights, first, out);
  }
};

// A block of 4-bit weights has two parts of 32 inputs. It is their scales as [2][32 columns] bytes,
// and then [8][32 columns][4] bytes, whose high nibbles hold the four inputs after the low ones'.
constexpr int kNibbleBlockBytes = 64 + kBlockWidth * kPanelColumns / 2;

INLINE Ints part_scales(const Weights& weights, int64_t part, int vector) {
  const uint8_t* scales = weights.data + part / 2 * kNibbleBlockBytes + part % 2 * kPanelColumns;
  return __builtin_convertvector(load<Bytes16>(scales + vector * kLanes), Ints);
}

// Adds one part's products to `partials`. `decode` turns nibbles into the bytes to multiply by.
template <int Rows, class Inputs, class Decode>
INLINE void multiply_nibbles(Bits (&partials)[Rows][kTileVectors], const Inputs* inputs,
                             const Weights& weights, int64_t part, int first, Prefetcher& ahead,
                             Decode decode) {
  const uint8_t* block = weights.data + part / 2 * kNibbleBlockBytes;
  const uint8_t* from = block + 64 + part % 2 * 16 * kPanelColumns + first * 64;
  _Pragma("GCC unroll 1") for (int64_t k = part * 32; k < part * 32 + 32; k += 8) {
    if (k % kPrefetchWidth == 0) ahead.advance();
    UNROLL for (int high = 0; high < 2; ++high) {
      Bits w[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        w[v] = decode(load<Bits>(from + v * 64) >> 4 * high & 0x0f0f0f0f);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        Bits x = splat_bits(inputs[r].levels + k + 4 * high);
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          partials[r][v] = dot_nibbles(partials[r][v], w[v], x);
        }
      }
    }
    from += kPanelVectors * 64;
  }
}

// The weights have a zero point of 8, and their parts' scales are int8.
struct Int4 {
  static constexpr int kBlockBytes = kNibbleBlockBytes;
  static constexpr bool kHasScales = true;
  using Inputs = QuantizedInputs;

  template <int Count>
  static INLINE void prepare(Floats (&x)[Count], Inputs& to) {
    to.quantize(x, [&](int64_t part, Bits sums) {
      to.offsets[part] = nibble_offset(int16_t(lane_sum(sums)));
    });
  }

  template <int Rows>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out) {
    Bits sums[Rows][kTileVectors] = {};
    for (int64_t part = 0; part < 2 * weights.blocks; ++part) {
      Bits partials[Rows][kTileVectors];
      UNROLL for (int r = 0; r < Rows; ++r) {
        Bits offset = splat_bits(inputs[r].offsets + part);
        UNROLL for (int v = 0; v < kTileVectors; ++v) partials[r][v] = offset;
      }
      multiply_nibbles(partials, inputs, weights, part, first, ahead, [](Bits w) { return w; });
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        Bits scales = widen_scales(part_scales(weights, part, first + v));
        UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][v] = add_scaled(sums[r][v], partials[r][v], scales);
        }
      }
    }
    add_dequantized(sums, inputs, weights, first, out);
  }
};

}  // namespace
