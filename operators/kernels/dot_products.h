// The products of integer vectors, in each instruction set.
#pragma once

#include "vector.h"

namespace {

// Each instruction set defines:
//   dot_shorts  sums + the products of each lane's two int16
//   dot_bytes   partial + the products of each lane's four uint8 and four int8
//   dot_small   the same, if the uint8 are below 128
//   add_scaled  sums + a partial sum that fits in 16 bits, times a scale from `widen_scales`
//
// With kHasHalves, a partial sum is two 16-bit halves, each of two of the lane's four products.
// That is x86 without VNNI, where widening a partial sum costs as much as a multiplication. The
// halves wrap around, so only their final values must fit, but two neighbouring products saturate.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

constexpr bool kHasHalves = false;
#if defined(__AVX512VNNI__)
#define VNNI(name, ...) X86(name##_epi32, __VA_ARGS__)
#else
#define VNNI(name, ...) X86(name##_avx_epi32, __VA_ARGS__)
#endif
INLINE Bits dot_shorts(Bits sums, Bits a, Bits b) { return VNNI(dpwssd, sums, a, b); }
INLINE Bits dot_bytes(Bits partial, Bits u, Bits s) { return VNNI(dpbusd, partial, u, s); }
INLINE Bits dot_small(Bits partial, Bits u, Bits s) { return dot_bytes(partial, u, s); }
INLINE Bits widen_scales(Ints scales) { return Bits(scales) & 0xffff; }
INLINE Bits add_scaled(Bits sums, Bits partial, Bits scales) {
  return dot_shorts(sums, partial, scales);
}

#elif defined(__ARM_FEATURE_DOTPROD)

constexpr bool kHasHalves = false;
INLINE int32x4_t neon_dot_shorts(int16x8_t a, int16x8_t b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
INLINE int32x4_t neon_dot_bytes(int8x16_t sums, int8x16_t a, int8x16_t b) {
  return vdotq_s32(vreinterpretq_s32_s8(sums), a, b);
}
INLINE Bits dot_shorts(Bits sums, Bits a, Bits b) {
  return sums + EACH(int16x8_t, neon_dot_shorts, a, b);
}
INLINE Bits dot_small(Bits partial, Bits u, Bits s) {
  return EACH(int8x16_t, neon_dot_bytes, partial, u, s);
}
#if defined(__ARM_FEATURE_MATMUL_INT8)
INLINE int32x4_t neon_dot_mixed(int8x16_t sums, int8x16_t u, int8x16_t s) {
  return vusdotq_s32(vreinterpretq_s32_s8(sums), vreinterpretq_u8_s8(u), s);
}
INLINE Bits dot_bytes(Bits partial, Bits u, Bits s) {
  return EACH(int8x16_t, neon_dot_mixed, partial, u, s);
}
#else
// The instruction is signed, so the lower seven bits and the highest are multiplied apart.
INLINE Bits dot_bytes(Bits partial, Bits u, Bits s) {
  return dot_small(partial, u & 0x7f7f7f7f, s) - dot_small(Bits{}, u & 0x80808080, s);
}
#endif
INLINE Bits widen_scales(Ints scales) { return Bits(scales); }
INLINE Bits add_scaled(Bits sums, Bits partial, Bits scales) { return sums + partial * scales; }

#else

constexpr bool kHasHalves = true;
#if defined(__AVX2__)
INLINE Bits multiply_bytes(Bits u, Bits s) { return X86(maddubs_epi16, u, s); }
INLINE Bits multiply_shorts(Bits a, Bits b) { return X86(madd_epi16, a, b); }
#else
INLINE Bits multiply_bytes(Bits u, Bits s) {
  ShortBits low = ShortBits(Shorts(ShortBits(s) << 8) >> 8), high = ShortBits(Shorts(s) >> 8);
  return Bits((ShortBits(u) & 255) * low + (ShortBits(u) >> 8) * high);
}
INLINE Bits multiply_shorts(Bits a, Bits b) {
  Bits low = Bits((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16));
  return low + Bits((Ints(a) >> 16) * (Ints(b) >> 16));
}
#endif
INLINE Bits dot_shorts(Bits sums, Bits a, Bits b) { return sums + multiply_shorts(a, b); }
INLINE Bits dot_bytes(Bits partial, Bits u, Bits s) {
  return Bits(ShortBits(partial) + ShortBits(multiply_bytes(u, s)));
}
INLINE Bits dot_small(Bits partial, Bits u, Bits s) { return dot_bytes(partial, u, s); }
INLINE Bits widen_scales(Ints scales) { return (Bits(scales) & 0xffff) | Bits(scales) << 16; }
INLINE Bits add_scaled(Bits sums, Bits partial, Bits scales) {
  return dot_shorts(sums, partial, scales);
}

#endif

INLINE Bits add_partials(Bits a, Bits b) {
  return kHasHalves ? Bits(ShortBits(a) + ShortBits(b)) : a + b;
}
INLINE Bits negate_partial(Bits partial) {
  return kHasHalves ? Bits(-ShortBits(partial)) : -partial;
}
INLINE Bits add_partial(Bits sums, Bits partial) {
  return kHasHalves ? add_scaled(sums, partial, widen_scales(Ints{} + 1)) : sums + partial;
}

// `dot_bytes` for stored levels, whose zero point is 128. Where the only instruction is signed,
// the zero point is taken off here, and the sum then needs no offset.
INLINE Bits dot_levels(Bits partial, Bits levels, Bits inputs) {
#if defined(__ARM_FEATURE_DOTPROD) && !defined(__ARM_FEATURE_MATMUL_INT8)
  return dot_small(partial, levels ^ 0x80808080, inputs);
#else
  return dot_bytes(partial, levels, inputs);
#endif
}

// Arm's matrix instruction. Each four lanes of `columns` are two columns of eight uint8, and those
// of `sums` are the first column's products with the two rows of int8, and then the second's.
#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kHasMatrixProducts = true;
INLINE Bits dot_pairs(Bits sums, Bits columns, const int8_t* first, const int8_t* second) {
  int8x16_t rows = vcombine_s8(vld1_s8(first), vld1_s8(second));
  auto multiply = [rows](uint8x16_t to, uint8x16_t by) {
    return vusmmlaq_s32(vreinterpretq_s32_u8(to), by, rows);
  };
  return each<uint8x16_t>(multiply, sums, columns);
}
#else
constexpr bool kHasMatrixProducts = false;
INLINE Bits dot_pairs(Bits sums, Bits, const int8_t*, const int8_t*) { return sums; }
#endif

// The compiler may regroup integer sums, and then needs more registers than there are. This makes
// it finish each of these vectors where the source does.
template <int Rows, int Vectors>
INLINE void keep_order([[maybe_unused]] Bits (&sums)[Rows][Vectors]) {
#if defined(__AVX2__) && defined(__clang__)
  auto pin = [](auto part) {
    asm volatile("" : "+v"(part));
    return part;
  };
  UNROLL for (int i = 0; i < Rows * Vectors; ++i) {
    sums[i / Vectors][i % Vectors] = each<X86_REGISTER>(pin, sums[i / Vectors][i % Vectors]);
  }
#endif
}

// Replaces each byte, which is below 16, with that entry of the table.
INLINE Bits look_up_bytes(Bytes16 table, Bits indices) {
  Bits tables;
  UNROLL for (int at = 0; at < 64; at += 16) store(reinterpret_cast<char*>(&tables) + at, table);
#if defined(__AVX2__)
  return X86(shuffle_epi8, tables, indices);
#elif defined(__ARM_FEATURE_DOTPROD)
  return EACH(uint8x16_t, vqtbl1q_u8, tables, indices);
#else
  auto* bytes = reinterpret_cast<uint8_t*>(&indices);
  for (int at = 0; at < 64; ++at) bytes[at] = reinterpret_cast<const uint8_t*>(&tables)[bytes[at]];
  return indices;
#endif
}

}  // namespace
