// Linear's formats of 4-bit weights. linear_formats.h says what a format is.
//
// Each run of 32 inputs has a one-byte scale for each column. A block is its two runs' scales as
// [2][32 columns], and then [8][32 columns][4] bytes, whose high nibbles hold the four inputs
// after those of the low ones.
#pragma once

#include "linear_formats.h"

namespace {

constexpr int kRunWidth = 32, kNibbleBlockBytes = 64 + kBlockWidth * kPanelColumns / 2;

// A group's weights as they are stored. `Decode` turns nibbles into the bytes to multiply by.
template <Bits Decode(Bits)>
struct Nibbles {
  const uint8_t* data;

  INLINE const uint8_t* block(uint64_t run) const { return data + run / 2 * kNibbleBlockBytes; }

  INLINE Ints scales(uint64_t run, int vector) const {
    const uint8_t* from = block(run) + run % 2 * kPanelColumns + vector * kLanes;
    return __builtin_convertvector(load<Bytes16>(from), Ints);
  }

  // Of the inputs from `k` on in the run, or of the four after those.
  INLINE Bits levels(uint64_t run, int64_t k, int step, int vector) const {
    const uint8_t* from = block(run) + 64 + (run % 2 * kRunWidth + k) * (kPanelColumns / 2);
    return Decode(load<Bits>(from + vector * 64) >> 4 * step & 0x0f0f0f0f);
  }
};

// The same with a byte for each weight. Many rows then share the work of unpacking them.
struct UnpackedNibbles {
  Bits bytes[kGroupWidth / 4][kPanelVectors];
  Ints run_scales[kGroupWidth / kRunWidth][kPanelVectors];

  template <class Packed>
  INLINE UnpackedNibbles(Packed packed, int64_t blocks) {
    for (int64_t run = 0; run < 2 * blocks; ++run) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        run_scales[run][v] = packed.scales(run, v);
        UNROLL for (int i = 0; i < kRunWidth / 4; ++i) {
          bytes[run * (kRunWidth / 4) + i][v] = packed.levels(run, i / 2 * 8, i % 2, v);
        }
      }
    }
  }

  INLINE Ints scales(uint64_t run, int vector) const { return run_scales[run][vector]; }
  INLINE Bits levels(uint64_t run, uint64_t k, int step, int vector) const {
    return bytes[run * (kRunWidth / 4) + k / 4 + step][vector];
  }
};

// Calls `on_run(run, partial sums)` with the rows' products for each run, from vector `first` on.
template <int Rows, int Vectors, class Source, class OnRun>
INLINE void multiply_runs(InputRows rows, const Source& source, int64_t blocks, int first,
                          Prefetcher& ahead, OnRun on_run) {
  using Sums = PartialSums<Rows, Vectors>;
  Prefetcher own = ahead;  // A copy stays in registers.
  for (int64_t run = 0; run < 2 * blocks; ++run) {
    Sums partials([&](int r) { return rows.offset(r, run); });
    own.advance(kRunWidth / kPrefetchWidth);
    UNROLL for (int64_t k = 0; k < kRunWidth; k += Sums::kWidth) {
      auto levels = [&](int step, int v) { return source.levels(run, k, step, first + v); };
      partials.template add<dot_small>(levels, rows.levels + run * kRunWidth + k, rows.stride);
    }
    on_run(run, partials);
  }
  ahead = own;
}

// Finds the partial sums that cancel the weights' zero point, for each run of a row.
INLINE void find_run_offsets(const int8_t* levels, int width, int zero_point, uint32_t* offsets) {
  UNROLL for (int at = 0; at < width; at += 64) {
    Bits products = dot_small(Bits{}, zero_point * 0x01010101u + Bits{}, load<Bits>(levels + at));
    Bits found = part_offsets(add_partials(products, swapped<4>(products)));
    offsets[at / kRunWidth] = found[0], offsets[at / kRunWidth + 1] = found[8];
  }
}

// The weights have a zero point of 8, and the scales of their runs are int8.
struct Int4 {
  static constexpr int kBlockBytes = kNibbleBlockBytes;
  static constexpr bool kHasScales = true;
  using Inputs = QuantizedInputs;

  static INLINE Bits decode(Bits nibbles) { return nibbles; }
  using Packed = Nibbles<decode>;

  template <int Count>
  static INLINE void prepare(Floats (&x)[Count], Inputs& to) {
    hadamard(x);
    to.step = round_pairs(x, Count, to.levels);
    find_run_offsets(to.levels, Count * kLanes, 8, to.offsets);
  }

  template <int Rows, int Vectors, class Source>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out, const Source& source) {
    Bits sums[Rows][Vectors] = {};
    auto add_run = [&](int64_t run, const auto& partials) {
      Bits scales[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        scales[v] = widen_scales(source.scales(run, first + v));
      }
      for_tile(sums, [&](int r, int v) {
        sums[r][v] = add_scaled(sums[r][v], partials(r, v), scales[v]);
      });
    };
    multiply_runs<Rows, Vectors>(inputs->rows(), source, weights.blocks, first, ahead, add_run);
    add_dequantized(sums, inputs, weights, first, out);
  }
};

// Weights that were published in MXFP4, and are multiplied as they are.
//
// A weight is a 4-bit float, and a run's scale is an exponent with a bias of 127. Rounding them
// again would add an error, so they get no Hadamard transform. An outlier among the inputs is kept
// from harming the others in another way: each run of inputs has a step of its own.
struct Mxfp4 {
  static constexpr int kBlockBytes = kNibbleBlockBytes;
  static constexpr bool kHasScales = false;
  // Twice each code's value, plus kZero.
  static constexpr int kZero = 12;
  static constexpr Bytes16 kLevels = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  struct alignas(64) Inputs {
    int8_t levels[kGroupWidth];
    uint32_t offsets[kGroupWidth / kRunWidth];
    float half_steps[kGroupWidth / kRunWidth];
  };

  static INLINE Bits decode(Bits codes) { return look_up_bytes(kLevels, codes); }
  using Packed = Nibbles<decode>;

  template <int Count>
  static INLINE void prepare(Floats (&x)[Count], Inputs& to) {
    for (int run = 0; run < Count / 2; ++run) {
      to.half_steps[run] = round_pairs(x + 2 * run, 2, to.levels + run * kRunWidth) / 2;
    }
    find_run_offsets(to.levels, Count * kLanes, kZero, to.offsets);
  }

  template <int Rows, int Vectors, class Source>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out, const Source& source) {
    Floats sums[Rows][Vectors] = {};
    auto add_run = [&](int64_t run, const auto& partials) {
      for_tile(sums, [&](int r, int v) {
        Floats scales = Floats((Bits(source.scales(run, first + v)) & 255) << 23);
        Floats products = to_floats(add_partial(Bits{}, partials(r, v)));
        sums[r][v] += products * scales * inputs[r].half_steps[run];
      });
    };
    InputRows rows = {inputs->levels, inputs->offsets, sizeof *inputs};
    multiply_runs<Rows, Vectors>(rows, source, weights.blocks, first, ahead, add_run);
    for_tile(sums, [&](int r, int v) { out[r][first + v] += sums[r][v]; });
  }
};

}  // namespace
