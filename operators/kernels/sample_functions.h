// The float functions that only Sample needs. Like all others, they do without the C library.
#pragma once

#include "functions.h"

namespace {
namespace sampling {

// ln(x), for a positive x. It uses the series of 2 artanh(z), which is exact near 1 too.
INLINE Floats logarithm(Floats x) {
  constexpr int32_t kRootOfAHalf = 0x3f3504f3;
  Ints doublings = (Ints(x) - kRootOfAHalf) >> 23;
  Floats rest = Floats(Bits(x) - (Bits(doublings) << 23));
  Floats z = (rest - 1) / (rest + 1), square = z * z;
  Floats series = (((square * (2.f / 9) + 2.f / 7) * square + 2.f / 5) * square + 2.f / 3) * square;
  return to_floats(Bits(doublings)) * 0.693147181f + (series + 2) * z;
}

// Floats are numbered in their order, so that a search can halve a range or step to the next one.
INLINE int64_t rank_of(float value) {
  int32_t bits = load<int32_t>(&value);
  return bits < 0 ? -int64_t(bits & 0x7fffffff) : bits;
}
INLINE float value_of(int64_t rank) {
  uint32_t bits = rank < 0 ? 0x80000000u | uint32_t(-rank) : uint32_t(rank);
  return load<float>(&bits);
}

// A float's bits are nearly its logarithm. So this is e^(x x scale) for x up to 0, and at most
// kRoughError times too high.
constexpr double kRoughError = 1.07;
INLINE Floats rough_exponential(Floats x, float scale) {
  constexpr int32_t kJustAboveOne = 0x3f800000 + 0x8000;
  Floats steps = maximum(x * (scale * (1.44269504f * 0x1p23f)), splat(-87 * 0x1p23f));
  return Floats(__builtin_convertvector(steps, Ints) + kJustAboveOne);
}

}  // namespace sampling
}  // namespace
