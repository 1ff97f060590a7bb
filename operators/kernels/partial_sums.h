// A tile of sums of products of bytes, in the form in which the instruction set adds to it.
#pragma once

#include "dot_products.h"

namespace {

template <class T, int Rows, int Vectors, class Body>
INLINE void for_tile(T (&)[Rows][Vectors], Body body) {
  UNROLL for (int r = 0; r < Rows; ++r) { UNROLL for (int v = 0; v < Vectors; ++v) body(r, v); }
}

template <int Rows, int Vectors>
class PartialSums {
 public:
  static constexpr int kWidth = 8;  // Inputs for each `add`.

  // Each row starts from `first(row)`.
  template <class First>
  INLINE explicit PartialSums(First first) {
    for_tile(sums, [&](int r, int v) {
      sums[r][v] = r < kPairedRows ? interleaved(r % 2, first(r & ~1), first(r | 1)) : first(r);
    });
  }

  // `stored(step, v)` is the vector v for the first four inputs, or for the second four.
  template <Bits Dot(Bits, Bits, Bits), class Stored>
  INLINE void add(Stored stored, const int8_t* inputs, int64_t stride) {
    UNROLL for (int step = 0; step < 2; ++step) {
      Bits columns[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = stored(step, v);
      for_tile(sums, [&](int r, int v) {
        if (r < kPairedRows) return;
        sums[r][v] = Dot(sums[r][v], columns[v], splat_bits(inputs + r * stride + 4 * step));
      });
      keep_order(sums);
    }
    for_tile(sums, [&](int r, int v) {
      if (r >= kPairedRows) return;
      const int8_t* pair = inputs + (r & ~1) * stride;
      Bits columns = interleaved(r % 2, stored(0, v), stored(1, v));
      sums[r][v] = dot_pairs(sums[r][v], columns, pair, pair + stride);
    });
  }

  INLINE Bits operator()(int r, int v) const {
    return r < kPairedRows ? separated(r % 2, sums[r & ~1][v], sums[r | 1][v]) : sums[r][v];
  }

 private:
  // A matrix instruction multiplies two rows at once, and keeps their sums interleaved.
  static constexpr int kPairedRows = kHasMatrixProducts ? Rows & ~1 : 0;

  // In each four lanes: the first two of `a` and `b` in turn, or the second two.
  static INLINE Bits interleaved(bool second, Bits a, Bits b) {
    return second ? picked<2, 18, 3, 19>(a, b) : picked<0, 16, 1, 17>(a, b);
  }
  static INLINE Bits separated(bool second, Bits a, Bits b) {
    return second ? picked<1, 3, 17, 19>(a, b) : picked<0, 2, 16, 18>(a, b);
  }
  template <int... Lanes>
  static INLINE Bits picked(Bits a, Bits b) {
    return __builtin_shufflevector(a, b, Lanes..., Lanes + 4 ..., Lanes + 8 ..., Lanes + 12 ...);
  }

  Bits sums[Rows][Vectors];
};

}  // namespace
