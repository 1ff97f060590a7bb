// The vector layer. With dot_products.h, it is all that differs between instruction sets.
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
#define X86_REGISTER __m512i
#define X86(name, ...) EACH(X86_REGISTER, _mm512_##name, __VA_ARGS__)
#define X86_FLOAT(name, ...) EACH(__m512, _mm512_##name, __VA_ARGS__)
#else
constexpr int kTileRows = 4, kTileVectors = 1;
#define X86_REGISTER __m256i
#define X86(name, ...) EACH(X86_REGISTER, _mm256_##name, __VA_ARGS__)
#define X86_FLOAT(name, ...) EACH(__m256, _mm256_##name, __VA_ARGS__)
#endif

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

// Covers `i` up to `end` with runs of Size, and then of 1.
template <int Size = kTileVectors, class Body>
INLINE void in_vectors(int64_t i, int64_t end, Body body) {
  for (; i + Size <= end; i += Size) body.template operator()<Size>(i);
  if constexpr (Size > 1) {
    for (; i < end; ++i) body.template operator()<1>(i);
  }
}

}  // namespace
