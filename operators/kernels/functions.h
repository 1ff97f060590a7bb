// Float functions of vectors and rows. None uses the C library, whose results differ by machine.
#pragma once

#include "call.h"
#include "vector.h"

namespace {

constexpr Ints kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE Floats to_floats(Bits values) { return __builtin_convertvector(Ints(values), Floats); }
INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7fffffff); }
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }

// Adding this leaves a float's nearest integer in its low bits. Unlike a cast, it is safe for NaN.
constexpr float kRounder = 0x1.8p23f;
INLINE Bits rounded(Floats x) { return Bits(x + kRounder) - Bits(splat(kRounder)); }

INLINE Bytes16 to_bytes(Floats x) { return __builtin_convertvector(Ints(x + kRounder), Bytes16); }

INLINE Bits joined(Bytes16 a, Bytes16 b, Bytes16 c, Bytes16 d) {
  typedef uint64_t Quarter __attribute__((vector_size(16)));
  auto low = __builtin_shufflevector(Quarter(a), Quarter(b), 0, 1, 2, 3);
  auto high = __builtin_shufflevector(Quarter(c), Quarter(d), 0, 1, 2, 3);
  return Bits(__builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7));
}

// Each lane changes places with the one D lanes away.
template <int D, class V>
INLINE V swapped(V x) {
  return __builtin_shufflevector(x, x, 0 ^ D, 1 ^ D, 2 ^ D, 3 ^ D, 4 ^ D, 5 ^ D, 6 ^ D, 7 ^ D,
                                 8 ^ D, 9 ^ D, 10 ^ D, 11 ^ D, 12 ^ D, 13 ^ D, 14 ^ D, 15 ^ D);
}

template <class V, class Combine>
INLINE auto reduce(V x, Combine combine) {
  x = combine(x, swapped<8>(x));
  x = combine(x, swapped<4>(x));
  x = combine(x, swapped<2>(x));
  return combine(x, swapped<1>(x))[0];
}

template <class V>
INLINE auto lane_sum(V x) {
  return reduce(x, [](V a, V b) { return a + b; });
}

// Adds each lane to the one D away, in both vectors. The sums of `a` get the lanes without bit D.
template <int D>
INLINE Floats pair_sums(Floats a, Floats b) {
  Ints is_second = (kLaneIndex & D) != 0;
  return (is_second ? b : a) + swapped<D>(is_second ? a : b);
}

// Lane i of the result is the sum of the lanes of x[i]. It overwrites `x`.
template <int D = kLanes / 2>
INLINE Floats lane_sums(Floats (&x)[kLanes]) {
  UNROLL for (int i = 0; i < D; ++i) x[i] = pair_sums<D>(x[i], x[i + D]);
  if constexpr (D > 1) return lane_sums<D / 2>(x);
  return x[0];
}

INLINE float lane_maximum(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return maximum(a, b); });
}

// The first `count` floats, and zeros after them.
INLINE Floats load_some(const float* from, int64_t count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats values = {};
  if (count > 0) memcpy(&values, from, count * sizeof(float));
  return values;
}

INLINE void store_some(float* to, Floats values, int64_t count) {
  if (count >= kLanes) return store(to, values);
  if (count > 0) memcpy(to, &values, count * sizeof(float));
}

// Saturates at e^-60 and e^60, which keeps slow subnormal numbers out of what follows.
INLINE Floats exponential(Floats x) {
  x = minimum(splat(60), maximum(splat(-60), x));
  Floats shifted = x * 1.44269504f + kRounder, doublings = shifted - kRounder;
  Floats rest = x - doublings * 0.693359375f + doublings * 2.12194440e-4f;  // ln 2, in two parts.
  Floats series = rest * (1.f / 720) + 1.f / 120;
  series = ((((series * rest + 1.f / 24) * rest + 1.f / 6) * rest + 0.5f) * rest + 1) * rest + 1;
  return series * Floats((Bits(shifted) + 127) << 23);
}

// Turns each x, which is at most 0, into 2^x within 0.2%, in a third of `exponential`'s operations.
template <int Count>
INLINE void rough_powers_of_two(Floats (&x)[Count]) {
  Floats shifted[Count], rest[Count];
  UNROLL for (int i = 0; i < Count; ++i) x[i] = maximum(splat(-80), x[i]);
  UNROLL for (int i = 0; i < Count; ++i) shifted[i] = x[i] + kRounder;
  UNROLL for (int i = 0; i < Count; ++i) rest[i] = x[i] - (shifted[i] - kRounder);
  UNROLL for (int i = 0; i < Count; ++i) x[i] = 0.23842894f * rest[i] + 0.70344801f;
  UNROLL for (int i = 0; i < Count; ++i) x[i] = x[i] * rest[i] + 1.00044314f;
  UNROLL for (int i = 0; i < Count; ++i) x[i] = Floats(Bits(x[i]) + (Bits(shifted[i]) << 23));
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

// ln(1 + e^x). Its logarithm is the series of 2 artanh(z), which is exact for tiny results too.
INLINE Floats softplus(Floats x) {
  Floats small = exponential(-magnitude(x)), z = small / (2 + small), series = {};
  UNROLL for (int n = 15; n > 0; n -= 2) series = series * (z * z) + 2.f / n;
  return maximum(Floats{}, x) + series * z;
}

// cap x tanh(x / cap)
INLINE Floats soft_capped(Floats x, float cap) {
  return cap - 2 * cap / (1 + exponential(x * (2 / cap)));
}

// The gated activation of gpt-oss.
INLINE Floats clamped_swiglu(Floats gate, Floats up, float bound) {
  gate = minimum(splat(bound), gate);
  return (maximum(splat(-bound), minimum(splat(bound), up)) + 1) * gate * sigmoid(1.702f * gate);
}

struct Rotation {
  Floats cos, sin;
};

// An angle may be a million radians, so whole turns are taken off it in float64.
inline Rotation rotation_by(Floats angles) {
  typedef double Doubles __attribute__((vector_size(128)));
  constexpr double kTurn = 6.283185307179586, kDoubleRounder = 0x1.8p52;
  Doubles turns = __builtin_convertvector(angles, Doubles) * (1 / kTurn);
  Doubles x = (turns - (turns + kDoubleRounder - kDoubleRounder)) * kTurn;
  Doubles square = x * x, cos = Doubles{} + 1, sin = cos;
  UNROLL for (int n = 18; n > 0; n -= 2) {  // Taylor's series, from its last term.
    cos = 1 - cos * (square * (1.0 / (n * (n - 1))));
    sin = 1 - sin * (square * (1.0 / (n * (n + 1))));
  }
  return {__builtin_convertvector(cos, Floats), __builtin_convertvector(sin * x, Floats)};
}

// The normal distribution's CDF, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats normal_cdf(Floats x) {
  Floats z = magnitude(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  Floats series = (1.061405429f * t - 1.453152027f) * t + 1.421413741f;
  Floats tail = 0.5f * ((series * t - 0.284496736f) * t + 0.254829592f) * t * exponential(-z * z);
  return x > 0 ? 1 - tail : tail;
}

// Either GELU within 0.0002, in under half of the operations. It is ReLU less |x| times the tail of
// the distribution, whose eighth root is close to a cubic.
INLINE Floats rough_gelu(Floats x, bool is_tanh) {
  constexpr float kCubics[2][4] = {{0.0053487716f, -0.040559941f, -0.086653949f, 0.91621281f},
                                   {0.0046522971f, -0.038595798f, -0.088074043f, 0.91648745f}};
  const float* cubic = kCubics[is_tanh];
  Floats size = minimum(splat(4.5f), magnitude(x));
  Floats tail = ((cubic[0] * size + cubic[1]) * size + cubic[2]) * size + cubic[3];
  tail *= tail, tail *= tail, tail *= tail;
  return maximum(Floats{}, x) - size * tail;
}

INLINE Floats activate(Floats x, int64_t activation) {
  switch (activation) {
    case kSilu:
      return x / (1 + exponential(-x));
    case kGelu:
      return x * normal_cdf(x);
    case kGeluTanh:
      return x / (1 + exponential(-1.59576912f * (x + 0.044715f * x * x * x)));
    case kRelu:
      return maximum(Floats{}, x);
    case kSigmoid:
      return sigmoid(x);
    default:
      return x;
  }
}

// What an RMS norm multiplies the row by.
INLINE float inverse_rms(const float* row, int64_t width, float epsilon) {
  Floats squares = {};
  for (int64_t at = 0; at < width; at += kLanes) {
    Floats x = load_some(row + at, width - at);
    squares += x * x;
  }
  return 1 / __builtin_sqrtf(lane_sum(squares) / width + epsilon);
}

// A norm turns each x of a row into (x - mean) x factor.
struct RowNorm {
  float mean = 0, factor = 1;
};

// The mean of `term(x)` over a row. It has two sums, so that an addition seldom waits.
template <class Term>
INLINE float row_mean(const float* row, int64_t width, Term term) {
  Floats even = {}, odd = {};
  int64_t at = 0;
  for (; at + 2 * kLanes <= width; at += 2 * kLanes) {
    even += term(load<Floats>(row + at)), odd += term(load<Floats>(row + at + kLanes));
  }
  for (; at < width; at += kLanes) {
    even += kLaneIndex < int32_t(width - at) ? term(load_some(row + at, width - at)) : Floats{};
  }
  return lane_sum(even + odd) / width;
}

INLINE RowNorm row_norm(int64_t kind, const float* row, int64_t width, float epsilon) {
  if (kind != kLayerNorm) return {0, kind == kNoNorm ? 1 : inverse_rms(row, width, epsilon)};
  float mean = row_mean(row, width, [](Floats x) { return x; });
  float variance = row_mean(row, width, [mean](Floats x) { return (x - mean) * (x - mean); });
  return {mean, 1 / __builtin_sqrtf(variance + epsilon)};
}

INLINE void multiply_row(float* row, int64_t width, float factor) {
  for (int64_t at = 0; at < width; at += kLanes) {
    store_some(row + at, load_some(row + at, width - at) * factor, width - at);
  }
}

// It has four sums, so that an addition does not wait for the one before.
inline float dot(const float* a, const float* b, int64_t width) {
  Floats sums[4] = {};
  int64_t at = 0;
  while (at + 4 * kLanes <= width) {
    UNROLL for (int i = 0; i < 4; ++i, at += kLanes) {
      sums[i] += load<Floats>(a + at) * load<Floats>(b + at);
    }
  }
  for (; at < width; at += kLanes) {
    sums[0] += load_some(a + at, width - at) * load_some(b + at, width - at);
  }
  return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// A product with 1 or -1 is exact, so fusing it changes no bit.
template <int Distance>
INLINE Floats butterfly(Floats x) {
  Floats signs = (kLaneIndex & Distance) != 0 ? splat(-1) : splat(1);
  return multiply_add(swapped<Distance>(x), x, signs);
}

// The largest power of two that divides `count`.
constexpr int64_t hadamard_size(int64_t count) { return count & -count; }

// An unnormalized Hadamard transform of each block of hadamard_size(count) vectors. It spreads
// outlying channels over their block, so that one scale suits all.
template <int Count>
INLINE void hadamard(Floats (&x)[Count]) {
  UNROLL for (Floats& v : x) v = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(v))));
  constexpr int kSize = hadamard_size(Count);
  UNROLL for (int distance = 1; distance < kSize; distance *= 2) {
    UNROLL for (int i = 0; i < Count; ++i) {
      if (i & distance) continue;
      Floats a = x[i], b = x[i + distance];
      x[i] = a + b, x[i + distance] = a - b;
    }
  }
}

// The same for a head of any size, in blocks of at most 64 channels.
constexpr int64_t head_block(int64_t count) { return lesser(hadamard_size(count), 4); }
inline void hadamard_head(Floats* x, int64_t count) {
  with_constant<4>(head_block(count), [&]<int Block>() {
    for (int64_t i = 0; i < count; i += Block) hadamard(*reinterpret_cast<Floats(*)[Block]>(x + i));
  });
}

// The size of one integer level if `peak` is to be `levels` of them. It is never 0.
INLINE float step_size(Floats peaks, float levels) {
  return lane_maximum(maximum(splat(1e-20f), peaks)) / levels;
}

}  // namespace
