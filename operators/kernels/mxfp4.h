// Weights that were published in MXFP4, and are multiplied as they are.
//
// A weight is a 4-bit float, and each 32 inputs share a power of two. Rounding them again would add
// an error, so they get no Hadamard transform. An outlier among the inputs is kept from harming the
// others in another way: each 32 inputs have a step of their own.
#pragma once

#include "linear_formats.h"

namespace {

// The scales of a block's parts are exponents, with a bias of 127.
struct Mxfp4 {
  static constexpr int kBlockBytes = kNibbleBlockBytes, kPartWidth = 32;
  static constexpr bool kHasScales = false;
  // Twice each code's value, plus kZero. Eight pairs of products then fit in 16 bits.
  static constexpr int kZero = 12;
  static constexpr Bytes16 kLevels = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  struct alignas(64) Inputs {
    int8_t levels[kGroupWidth];
    int32_t offsets[kGroupWidth / kPartWidth];
    float half_steps[kGroupWidth / kPartWidth];
  };

  template <int Count>
  static INLINE void prepare(Floats (&x)[Count], Inputs& to) {
    for (int part = 0; part < Count / 2; ++part) {
      Floats a = x[2 * part], b = x[2 * part + 1];
      float step = step_size(maximum(pair_peaks(a), pair_peaks(b)), 127), inverse = 1 / step;
      Bits sums = store_levels(a * inverse, b * inverse, to.levels + part * kPartWidth);
      to.offsets[part] = -kZero * int32_t(lane_sum(sums)), to.half_steps[part] = step / 2;
    }
  }

  template <int Rows>
  static void multiply(const Inputs* inputs, const Weights& weights, int first, Prefetcher& ahead,
                       PanelRow* out) {
    for (int64_t part = 0; part < 2 * weights.blocks; ++part) {
      Bits partials[Rows][kTileVectors] = {};
      auto decode = [](Bits codes) { return look_up_bytes(kLevels, codes); };
      multiply_nibbles(partials, inputs, weights, part, first, ahead, decode);
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        Floats scales = Floats((Bits(part_scales(weights, part, first + v)) & 255) << 23);
        UNROLL for (int r = 0; r < Rows; ++r) {
          Bits sums = widen_partial(partials[r][v]) + splat_bits(inputs[r].offsets + part);
          out[r][first + v] += to_floats(sums) * scales * inputs[r].half_steps[part];
        }
      }
    }
  }
};

}  // namespace
