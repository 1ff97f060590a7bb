// The vector layer: all that differs between instruction sets.
//
// A vector has 16 lanes everywhere, and the compiler splits it where registers are narrower. So
// every float sum has one order, and every instruction set gives the same bits.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#include "call.h"

#define UNROLL _Pragma("GCC unroll 16")

namespace {

constexpr int kLanes = 16;

typedef float Floats __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef uint32_t Bits __attribute__((vector_size(64)));  // Its sums wrap around.
typedef int16_t Shorts __attribute__((vector_size(64)));
typedef uint16_t ShortBits __attribute__((vector_size(64)));
typedef int8_t Bytes16 __attribute__((vector_size(16)));
typedef int8_t Bytes32 __attribute__((vector_size(32)));
typedef int16_t Shorts16 __attribute__((vector_size(32)));

template <class V>
INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

// For memory that nothing reads soon, at a multiple of 16 bytes. On x86 it skips the cache, which
// would first read what is overwritten. Another thread may read it only after `finish_streaming`.
#if defined(__AVX2__)
INLINE void store_streaming(float* to, Floats value) {
  UNROLL for (int at = 0; at < kLanes; at += 4) {
    _mm_stream_ps(to + at, load<__m128>(reinterpret_cast<const float*>(&value) + at));
  }
}
INLINE void finish_streaming() { _mm_sfence(); }
#else
INLINE void store_streaming(float* to, Floats value) { store(to, value); }
INLINE void finish_streaming() {}
#endif

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Bits splat_bits(const void* from) { return load<uint32_t>(from) + Bits{}; }

// Applies an intrinsic to each register of its vectors.
template <class Register, class Operation, class V, class... Rest>
INLINE V each(Operation operation, V first, Rest... rest) {
  auto part = [](const auto& whole, size_t offset) {
    return load<Register>(reinterpret_cast<const char*>(&whole) + offset);
  };
  UNROLL for (size_t at = 0; at < sizeof(V); at += sizeof(Register)) {
    store(reinterpret_cast<char*>(&first) + at, operation(part(first, at), part(rest, at)...));
  }
  return first;
}
#define EACH(Register, intrinsic, ...) \
  each<Register>([](auto... parts) { return intrinsic(parts...); }, __VA_ARGS__)

// A tile of a product is kTileRows by kTileVectors accumulators, which must stay in registers.
#if defined(__AVX512BW__)
constexpr int kTileRows = 8, kTileVectors = 2;
#define X86(name, ...) EACH(__m512i, _mm512_##name, __VA_ARGS__)
#define X86_FLOAT(name, ...) EACH(__m512, _mm512_##name, __VA_ARGS__)
#else
constexpr int kTileRows = 4, kTileVectors = 1;
#define X86(name, ...) EACH(__m256i, _mm256_##name, __VA_ARGS__)
#define X86_FLOAT(name, ...) EACH(__m256, _mm256_##name, __VA_ARGS__)
#endif

// Each instruction set defines:
//   dot_shorts    sums + the products of each lane's two int16
//   dot_bytes     sums + the products of each lane's four uint8 weights and int8 inputs
//   dot_nibbles   the same for small weights, into a partial sum that may have 16-bit halves
//   widen_partial such a partial sum in 32 bits
//   add_scaled    sums + a partial sum that fits in 16 bits, times a scale from `widen_scales`
// Two neighbouring inputs sum to at most 128, so two products always fit in 16 bits.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

#if defined(__AVX512VNNI__)
#define VNNI(name, ...) X86(name##_epi32, __VA_ARGS__)
#else
#define VNNI(name, ...) X86(name##_avx_epi32, __VA_ARGS__)
#endif
INLINE Bits dot_shorts(Bits sums, Bits a, Bits b) { return VNNI(dpwssd, sums, a, b); }
INLINE Bits dot_bytes(Bits sums, Bits w, Bits x) { return VNNI(dpbusd, sums, w, x); }
INLINE Bits dot_nibbles(Bits partial, Bits w, Bits x) { return dot_bytes(partial, w, x); }
INLINE Bits widen_partial(Bits partial) { return partial; }
INLINE Bits widen_scales(Ints scales) { return Bits(scales) & 0xffff; }
INLINE Bits add_scaled(Bits sums, Bits partial, Bits scales) {
  return dot_shorts(sums, partial, scales);
}

#elif defined(__ARM_FEATURE_DOTPROD)

INLINE int32x4_t neon_dot_shorts(int16x8_t a, int16x8_t b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
INLINE int32x4_t neon_dot_bytes(int8x16_t sums, int8x16_t w, int8x16_t x) {
  return vdotq_s32(vreinterpretq_s32_s8(sums), w, x);
}
INLINE Bits dot_shorts(Bits sums, Bits a, Bits b) {
  return sums + EACH(int16x8_t, neon_dot_shorts, a, b);
}
INLINE Bits dot_nibbles(Bits partial, Bits w, Bits x) {
  return EACH(int8x16_t, neon_dot_bytes, partial, w, x);
}
// The instruction is signed, so this takes the weights' zero point off by itself.
INLINE Bits dot_bytes(Bits sums, Bits w, Bits x) { return dot_nibbles(sums, w ^ 0x80808080, x); }
INLINE Bits widen_partial(Bits partial) { return partial; }
INLINE Bits widen_scales(Ints scales) { return Bits(scales); }
INLINE Bits add_scaled(Bits sums, Bits partial, Bits scales) { return sums + partial * scales; }

#else

#if defined(__AVX2__)
INLINE Bits multiply_bytes(Bits w, Bits x) { return X86(maddubs_epi16, w, x); }
INLINE Bits multiply_shorts(Bits a, Bits b) { return X86(madd_epi16, a, b); }
#else
INLINE Bits multiply_bytes(Bits w, Bits x) {
  ShortBits low = ShortBits(Shorts(ShortBits(x) << 8) >> 8), high = ShortBits(Shorts(x) >> 8);
  return Bits((ShortBits(w) & 255) * low + (ShortBits(w) >> 8) * high);
}
INLINE Bits multiply_shorts(Bits a, Bits b) {
  Bits low = Bits((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16));
  return low + Bits((Ints(a) >> 16) * (Ints(b) >> 16));
}
#endif
INLINE Bits dot_shorts(Bits sums, Bits a, Bits b) { return sums + multiply_shorts(a, b); }
INLINE Bits widen_partial(Bits partial) { return multiply_shorts(partial, 0x00010001 + Bits{}); }
INLINE Bits dot_bytes(Bits sums, Bits w, Bits x) {
  return sums + widen_partial(multiply_bytes(w, x));
}
// Here a partial sum is two 16-bit halves, which saves widening each product.
INLINE Bits dot_nibbles(Bits partial, Bits w, Bits x) {
  return Bits(ShortBits(partial) + ShortBits(multiply_bytes(w, x)));
}
INLINE Bits widen_scales(Ints scales) { return (Bits(scales) & 0xffff) | Bits(scales) << 16; }
INLINE Bits add_scaled(Bits sums, Bits partial, Bits scales) {
  return dot_shorts(sums, partial, scales);
}

#endif

// What a sum starts from, so that the weights' zero point cancels. `total` is the inputs' sum.
#if defined(__ARM_FEATURE_DOTPROD)
INLINE uint32_t byte_offset(int32_t) { return 0; }
INLINE uint32_t nibble_offset(int32_t total) { return -8 * total; }
#else
INLINE uint32_t byte_offset(int32_t total) { return -128 * total; }
INLINE uint32_t nibble_offset(int32_t total) { return -8 * total & 0xffff; }
#endif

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

// Only for float32 products. The portable form rounds twice, so its last bits differ.
INLINE Floats multiply_add(Floats sums, Floats a, Floats b) {
#if defined(__AVX2__)
  return X86_FLOAT(fmadd_ps, a, b, sums);
#elif defined(__ARM_FEATURE_DOTPROD)
  return EACH(float32x4_t, vfmaq_f32, sums, a, b);
#else
  return sums + a * b;
#endif
}

// Calls `body.template operator()<count>()`, for a count from 1 to Most.
template <int Most = kTileRows, class Body>
INLINE void with_constant(int64_t count, Body body) {
  if (count == Most) {
    body.template operator()<Most>();
  } else if constexpr (Most > 1) {
    with_constant<Most - 1>(count, body);
  }
}

// Covers 0 to `count` with runs of kTileVectors, and then of 1.
template <class Body>
INLINE void in_vectors(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kTileVectors <= count; i += kTileVectors) body.template operator()<kTileVectors>(i);
  if constexpr (kTileVectors > 1) {
    for (; i < count; ++i) body.template operator()<1>(i);
  }
}

}  // namespace
