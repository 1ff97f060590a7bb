// Linear's formats of 4-bit weights. linear_formats.h says what a format is.
//
// Each run of 32 inputs has a byte of scales for each column. A block is its two runs' scales, and
// then [8][32 columns][4] bytes, whose high nibbles hold the four inputs after those of the low
// ones.
#pragma once

#include "linear_formats.h"

namespace {

constexpr int kRunWidth = 32, kNibbleBlockBytes = 64 + kBlockWidth * kPanelColumns / 2;

// A group's weights as they are stored. The format reads a block's scales, and turns nibbles into
// the bytes to multiply by.
template <class Format>
struct Nibbles {
  const uint8_t* data;

  INLINE const uint8_t* block(uint64_t run) const { return data + run / 2 * kNibbleBlockBytes; }

  INLINE Bits scales(uint64_t run, int vector) const {
    return Format::read_scales(block(run), run % 2 * kPanelVectors + vector);
  }

  // Of the inputs from `k` on in the run, or of the four after those.
  INLINE Bits levels(uint64_t run, int64_t k, int step, int vector, Bits scales) const {
    const uint8_t* from = block(run) + 64 + (run % 2 * kRunWidth + k) * (kPanelColumns / 2);
    return Format::decode(load<Bits>(from + vector * 64) >> 4 * step & 0x0f0f0f0f, scales);
  }
};

// The same with a byte for each weight. Many rows then share the work of unpacking them.
struct UnpackedNibbles {
  Bits bytes[kGroupWidth / 4][kPanelVectors];
  Bits run_scales[kGroupWidth / kRunWidth][kPanelVectors];

  template <class Packed>
  INLINE UnpackedNibbles(Packed packed, int64_t blocks) {
    for (int64_t run = 0; run < 2 * blocks; ++run) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Bits scales = run_scales[run][v] = packed.scales(run, v);
        UNROLL for (int i = 0; i < kRunWidth / 4; ++i) {
          bytes[run * (kRunWidth / 4) + i][v] = packed.levels(run, i / 2 * 8, i % 2, v, scales);
        }
      }
    }
  }

  INLINE Bits scales(uint64_t run, int vector) const { return run_scales[run][vector]; }
  INLINE Bits levels(uint64_t run, uint64_t k, int step, int vector, Bits) const {
    return bytes[run * (kRunWidth / 4) + k / 4 + step][vector];
  }
};

// Adds the rows' products with one run to `partials`, from vector `first` on, and reads its scales.
template <Bits Dot(Bits, Bits, Bits), int Rows, int Vectors, class Source>
INLINE void add_run(PartialSums<Rows, Vectors>& partials, Bits (&scales)[Vectors], InputRows rows,
                    const Source& source, int64_t run, int first, Prefetcher& ahead) {
  ahead.advance(kRunWidth / kPrefetchWidth);
  UNROLL for (int v = 0; v < Vectors; ++v) scales[v] = source.scales(run, first + v);
  UNROLL for (int64_t k = 0; k < kRunWidth; k += partials.kWidth) {
    auto levels = [&](int step, int v) {
      return source.levels(run, k, step, first + v, scales[v]);
    };
    partials.template add<Dot>(levels, rows.levels + run * kRunWidth + k, rows.stride);
  }
}

// Calls `on_run(run, partial sums, scales)` with the rows' products for each run.
template <int Rows, int Vectors, class Source, class OnRun>
INLINE void multiply_runs(InputRows rows, const Source& source, int64_t blocks, int first,
                          Prefetcher& ahead, OnRun on_run) {
  for (int64_t run = 0; run < 2 * blocks; ++run) {
    PartialSums<Rows, Vectors> partials([&](int r) { return rows.offset(r, run); });
    Bits scales[Vectors];
    add_run<dot_small>(partials, scales, rows, source, run, first, ahead);
    on_run(run, partials, scales);
  }
}

// Finds the partial sums that cancel the weights' zero point, for each run of a row.
INLINE void find_run_offsets(const int8_t* levels, int width, int zero_point, uint32_t* offsets) {
  UNROLL for (int at = 0; at < width; at += 64) {
    Bits products = dot_small(Bits{}, zero_point * 0x01010101u + Bits{}, load<Bits>(levels + at));
    Bits found = part_offsets(add_partials(products, swapped<4>(products)));
    offsets[at / kRunWidth] = found[0], offsets[at / kRunWidth + 1] = found[8];
  }
}

// The weights have a zero point of 8. Each half of a run, as byte_products.h cuts it, has a scale
// from kScales. A block's codes of them are [16 lanes][2 halves] of 16 bits, with a nibble for each
// run and vector.
//
// Partial sums in halves are multiplied by those scales as they are widened. Elsewhere the weights
// are scaled first, since they then still fit in a byte, and the rest is the work of int8.
struct Int4 {
  static constexpr int kBlockBytes = kNibbleBlockBytes;
  static constexpr bool kHasScales = true;
  static constexpr Bytes16 kScales = {7,  8,  9,  10,  11,  12,  13,  15,
                                      -7, -8, -9, -10, -11, -12, -13, -15};
  using Inputs = QuantizedInputs;

  static INLINE Bits read_scales(const uint8_t* block, int index) {
    ShortBits codes = load<ShortBits>(block) >> 4 * index << 8 & 0x0f00;
    return Bits(Shorts(look_up_bytes(kScales, Bits(codes))) >> 8);
  }

  // No scaled weight leaves its byte, so one 16-bit product serves two of them.
  static INLINE Bits decode(Bits nibbles, Bits scales) {
    if constexpr (kHasHalves) return nibbles;
    ShortBits zero_points = 0x8080 - 0x0808 * ShortBits(scales);
    return Bits(ShortBits(nibbles) * ShortBits(scales) + zero_points);
  }

  template <int Count>
  static INLINE void prepare(Floats (&x)[Count], Inputs& to) {
    hadamard(x);
    to.step = pair_step(x, Count);
    if constexpr (kHasHalves) {
      store_rounded(x, Count, to.step, to.levels);
      find_run_offsets(to.levels, Count * kLanes, 8, to.offsets);
    } else {
      round_inputs(x, Count, to.step, to.levels, to.offsets);
    }
  }

  template <int Rows, int Vectors, class Source>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out, const Source& source) {
    const InputRows rows = inputs->rows();
    Bits sums[Rows][Vectors] = {};
    Prefetcher own = ahead;  // A copy stays in registers.
    if constexpr (kHasHalves) {
      auto widen = [&](int64_t, const auto& partials, const Bits* scales) {
        for_tile(sums, [&](int r, int v) {
          sums[r][v] = dot_shorts(sums[r][v], partials(r, v), scales[v]);
        });
      };
      multiply_runs<Rows, Vectors>(rows, source, weights.blocks, first, own, widen);
    } else {
      PartialSums<Rows, Vectors> partials([&](int r) { return rows.offset(r, 0); });
      for (int64_t run = 0; run < 2 * weights.blocks; ++run) {
        Bits scales[Vectors];
        add_run<dot_levels>(partials, scales, rows, source, run, first, own);
      }
      for_tile(sums, [&](int r, int v) { sums[r][v] = partials(r, v); });
    }
    ahead = own;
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

  // A block's exponents are [2 runs][32 columns].
  static INLINE Bits read_scales(const uint8_t* block, int index) {
    return (Bits(__builtin_convertvector(load<Bytes16>(block + index * kLanes), Ints)) & 255) << 23;
  }
  static INLINE Bits decode(Bits codes, Bits) { return look_up_bytes(kLevels, codes); }

  template <int Count>
  static INLINE void prepare(Floats (&x)[Count], Inputs& to) {
    for (int run = 0; run < Count / 2; ++run) {
      float step = pair_step(x + 2 * run, 2);
      store_rounded(x + 2 * run, 2, step, to.levels + run * kRunWidth);
      to.half_steps[run] = step / 2;
    }
    find_run_offsets(to.levels, Count * kLanes, kZero, to.offsets);
  }

  template <int Rows, int Vectors, class Source>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out, const Source& source) {
    Floats sums[Rows][Vectors] = {};
    auto widen = [&](int64_t run, const auto& partials, const Bits* scales) {
      for_tile(sums, [&](int r, int v) {
        Floats products = to_floats(add_partial(Bits{}, partials(r, v)));
        sums[r][v] += products * Floats(scales[v]) * inputs[r].half_steps[run];
      });
    };
    InputRows rows = {inputs->levels, inputs->offsets, sizeof *inputs};
    Prefetcher own = ahead;
    multiply_runs<Rows, Vectors>(rows, source, weights.blocks, first, own, widen);
    ahead = own;
    for_tile(sums, [&](int r, int v) { out[r][first + v] += sums[r][v]; });
  }
};

}  // namespace
