// Products of rows of int8 inputs with columns of stored bytes, for Linear and for attention.
//
// x86 without VNNI is much quicker if it can add products in 16 bits. So the rounding keeps two
// bounds on every CPU, and the sums are then exact on all of them:
//   - Two neighbouring inputs sum to at most 128, so two products never saturate.
//   - A half of a part has a bounded Euclidean length, in the inputs and in the stored levels. By
//     the Cauchy-Schwarz inequality, the sum of its products fits in 16 bits.
// A part is 16 neighbours. One half has the first two of each four, and the other has the rest.
#pragma once

#include "functions.h"
#include "partial_sums.h"

namespace {

constexpr int kPartWidth = kLanes;
// Rounding adds at most 1.5 to each, and the product must stay below 2^15. After a Hadamard
// transform, few halves are longer than this anyway. layout.py has the same bound for weights.
constexpr float kInputLength = 158.5f, kLevelLength = 202.5f;

INLINE Floats pair_peaks(Floats x) { return maximum(magnitude(x), magnitude(x + swapped<1>(x))); }

// The smallest step with which no peak is over 127 levels, and no half is longer than `length`.
template <class Peaks>
INLINE float bounded_step(const Floats* x, int64_t count, Peaks peaks_of, float length) {
  Floats peaks = {}, squares = {};
  UNROLL for (int64_t i = 0; i < count; ++i) peaks = maximum(peaks, peaks_of(x[i]));
  UNROLL for (int64_t first = 0; first < count; first += 4) {
    // Four parts share the additions. One that is missing repeats the last.
    auto part = [&](int64_t i) { return x[lesser(i, count - 1)] * x[lesser(i, count - 1)]; };
    Floats sums = pair_sums<4>(pair_sums<8>(part(first), part(first + 1)),
                               pair_sums<8>(part(first + 2), part(first + 3)));
    squares = maximum(squares, sums + swapped<1>(sums));
  }
  float longest = __builtin_sqrtf(lane_maximum(squares));
  return step_size(maximum(peaks, splat(longest * (127 / length))), 127);
}

INLINE void store_rounded(const Floats* x, int64_t count, float step, int8_t* to) {
  float inverse = 1 / step;
  UNROLL for (int64_t i = 0; i < count; ++i) store(to + i * kLanes, to_bytes(x[i] * inverse));
}

// The steps for `count` parts of inputs. Products with 4-bit weights are small, so they need only
// the bound on pairs.
INLINE float input_step(const Floats* x, int64_t count) {
  return bounded_step(x, count, pair_peaks, kInputLength);
}
INLINE float pair_step(const Floats* x, int64_t count) {
  Floats peaks = {};
  UNROLL for (int64_t i = 0; i < count; ++i) peaks = maximum(peaks, pair_peaks(x[i]));
  return step_size(peaks, 127);
}

// The partial sums that cancel a zero point, for each part of 64 inputs. They are in lanes 0, 4, 8
// and 12. `products` has the inputs' products with that zero point.
INLINE Bits part_offsets(Bits products) {
  products = add_partials(products, swapped<1>(products));
  return negate_partial(add_partials(products, swapped<2>(products)));
}

// Rounds `count` parts of inputs, with zeros after them up to a multiple of 64. It also finds what
// `multiply_levels` starts from: one offset for each part, or one for all of them if the partial
// sums have 32 bits.
INLINE void round_inputs(const Floats* x, int64_t count, float step, int8_t* levels,
                         uint32_t* offsets) {
  const float inverse = 1 / step;
  Bits zero_points = 0x80808080 + Bits{}, total = {};
  UNROLL for (int64_t first = 0; first < count; first += 4) {
    // The parts are joined in a register, since a load of four stores would wait for the cache.
    auto part = [&](int64_t i) { return i < count ? to_bytes(x[i] * inverse) : Bytes16{}; };
    Bits block = joined(part(first), part(first + 1), part(first + 2), part(first + 3));
    store(levels + first * kPartWidth, block);
    if constexpr (kHasHalves) {
      Bits found = part_offsets(dot_levels(Bits{}, zero_points, block));
      store(offsets + first, __builtin_shufflevector(found, found, 0, 4, 8, 12));
    } else {
      total = dot_levels(total, zero_points, block);
    }
  }
  if constexpr (!kHasHalves) offsets[0] = -lane_sum(total);
}

// Rows of rounded inputs and their offsets, which lie `stride` bytes apart.
struct InputRows {
  const int8_t* levels;
  const uint32_t* offsets;
  int64_t stride;

  INLINE Bits offset(int row, int64_t index) const {
    return splat_bits(reinterpret_cast<const char*>(offsets + index) + row * stride);
  }
};

// Sets `sums` to the rows' products with stored levels, whose zero point is 128. `levels(k, v)` is
// the vector v of the four inputs from k on. `on_part(k)` may prefetch.
template <int Rows, int Vectors, class Levels, class OnPart>
INLINE void multiply_levels(Bits (&sums)[Rows][Vectors], InputRows rows, int64_t width,
                            Levels levels, OnPart on_part) {
  using Sums = PartialSums<Rows, Vectors>;
  auto add_part = [&](Sums& partials, int64_t start) __attribute__((always_inline)) {
    on_part(start);
    UNROLL for (int64_t k = start; k < start + kPartWidth; k += Sums::kWidth) {
      auto from_k = [&](int step, int v) { return levels(k + 4 * step, v); };
      partials.template add<dot_levels>(from_k, rows.levels + k, rows.stride);
    }
  };
  if constexpr (kHasHalves) {
    for_tile(sums, [&](int r, int v) { sums[r][v] = Bits{}; });
    for (int64_t start = 0; start < width; start += kPartWidth) {
      Sums partials([&](int r) { return rows.offset(r, uint64_t(start) / kPartWidth); });
      add_part(partials, start);
      for_tile(sums, [&](int r, int v) { sums[r][v] = add_partial(sums[r][v], partials(r, v)); });
    }
  } else {
    Sums partials([&](int r) { return rows.offset(r, 0); });
    for (int64_t start = 0; start < width; start += kPartWidth) add_part(partials, start);
    for_tile(sums, [&](int r, int v) { sums[r][v] = partials(r, v); });
  }
}

}  // namespace
