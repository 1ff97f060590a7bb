// How a page stores one KV head, and how attention multiplies by it, for each number format.
#pragma once

#include "functions.h"

namespace {

constexpr int kPageTokens = kLanes;

// A format has the type of a stored Value, of the Operand that multiplies it (a query or a
// probability), and of their Sums. A lane holds kPack values along the axis that is summed over.
struct FloatKv {
  using Value = float;
  using Operand = float;
  using Sums = Floats;
  static constexpr int kPack = 1;
  static constexpr bool kIsQuantized = false;

  static INLINE Floats load_values(const Value* from) { return load<Floats>(from); }
  static INLINE Floats add(Floats sums, Floats values, const Operand* operand) {
    return multiply_add(sums, values, splat(*operand));
  }
  static INLINE Floats total(Floats sums) { return sums; }

  // e^((scores - peak) x scale)
  static INLINE Floats odds(Floats scores, float peak, float scale) {
    return exponential(scores * scale - peak * scale);
  }

  // Returns what the stored numbers must be multiplied by.
  static INLINE float encode(const Floats* x, int64_t count, float* to) {
    memcpy(to, x, count * sizeof(Floats));
    return 1;
  }
  // The same for the values' weights, whose largest in each lane is known.
  static INLINE float encode_weights(const Floats* x, int64_t count, Floats, float* to) {
    return encode(x, count, to);
  }
};

struct Int8Kv {
  using Value = int8_t;
  using Operand = int16_t;
  using Sums = Bits;
  static constexpr int kPack = 2;
  static constexpr bool kIsQuantized = true;

  static INLINE Bits load_values(const Value* from) {
    return Bits(__builtin_convertvector(load<Bytes32>(from), Shorts));
  }
  static INLINE Bits add(Bits sums, Bits values, const Operand* operands) {
    return dot_shorts(sums, values, splat_bits(operands));
  }
  static INLINE Floats total(Bits sums) { return to_floats(sums); }

  // The error of this is far below that of the keys.
  static INLINE Floats odds(Floats scores, float peak, float scale) {
    return rough_power_of_two((scores - peak) * (scale * 1.44269504f));
  }

  static INLINE float encode(const Floats* x, int64_t count, int8_t* to) {
    return quantize<Bytes16>(x, count, peaks_of(x, count), 127, to);
  }
  static INLINE float encode(const Floats* x, int64_t count, int16_t* to) {
    return encode_weights(x, count, peaks_of(x, count), to);
  }
  static INLINE float encode_weights(const Floats* x, int64_t count, Floats peaks, int16_t* to) {
    return quantize<Shorts16>(x, count, peaks, 32767, to);
  }

  static INLINE Floats peaks_of(const Floats* x, int64_t count) {
    Floats peaks = {};
    for (int64_t i = 0; i < count; ++i) peaks = maximum(peaks, magnitude(x[i]));
    return peaks;
  }

  template <class Levels>
  static INLINE float quantize(const Floats* x, int64_t count, Floats peaks, float levels,
                               void* to) {
    float step = step_size(peaks, levels), inverse = 1 / step;
    for (int64_t i = 0; i < count; ++i) {
      Ints nearest = Ints(rounded(x[i] * inverse));
      store(static_cast<char*>(to) + i * sizeof(Levels), __builtin_convertvector(nearest, Levels));
    }
    return step;
  }
};

// For models that lose too much in 8 bits. Its products are floats, since sums of int16 x int16
// could overflow. They are not fused, so that every instruction set gives the same bits.
struct Int16Kv : FloatKv {
  using Value = int16_t;
  using FloatKv::encode;
  static constexpr bool kIsQuantized = true;

  static INLINE Floats load_values(const Value* from) {
    return to_floats(Bits(__builtin_convertvector(load<Shorts16>(from), Ints)));
  }
  static INLINE Floats add(Floats sums, Floats values, const Operand* operand) {
    return sums + values * *operand;
  }
  static INLINE float encode(const Floats* x, int64_t count, int16_t* to) {
    return Int8Kv::encode(x, count, to);
  }
};

// The 16 tokens of one head in one page: a scale for each key and each value, the keys as
// [channels / kPack][tokens][kPack], and the values as [tokens / kPack][channels][kPack].
// So both of attention's products read whole vectors, as a matrix product does.
template <class Format>
struct PageHead {
  using Value = typename Format::Value;
  static constexpr int kPack = Format::kPack;

  uint8_t* data;
  int64_t channels;

  static constexpr int64_t bytes(int64_t channels) {
    return 2 * kPageTokens * (sizeof(float) + channels * sizeof(Value));
  }
  uint8_t* key_scales() const { return data; }
  uint8_t* value_scales() const { return data + sizeof(Floats); }
  Value* keys() const { return reinterpret_cast<Value*>(data + 2 * sizeof(Floats)); }
  Value* values() const { return keys() + kPageTokens * channels; }

  void write_key(int token, const Value* key, float scale) const {
    store(key_scales() + token * sizeof(float), scale);
    Value* to = keys() + token * kPack;
    for (int64_t c = 0, end = channels; c < end; c += kPack) {
      memcpy(to + c * kPageTokens, key + c, kPack * sizeof(Value));
    }
  }

  void write_value(int token, const Value* value, float scale) const {
    store(value_scales() + token * sizeof(float), scale);
    Value* to = values() + token / kPack * kPack * channels + token % kPack;
    for (int64_t c = 0, end = channels; c < end; ++c) store(to + c * kPack, value[c]);
  }
};

// Adds `steps` terms to each sum: operands[row] times the vectors from each of `values`.
// `on_step` may prefetch.
template <class Format, int Rows, int Vectors, class OnStep>
INLINE void accumulate(typename Format::Sums (&sums)[Rows][Vectors],
                       const typename Format::Operand* operands, int64_t operand_stride,
                       const typename Format::Value* (&values)[Vectors], int64_t value_stride,
                       int64_t steps, OnStep on_step) {
  for (int64_t step = 0; step < steps; ++step, operands += Format::kPack) {
    on_step(step);
    typename Format::Sums loaded[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      loaded[v] = Format::load_values(values[v] + step * value_stride);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = Format::add(sums[r][v], loaded[v], operands + r * operand_stride);
      }
    }
  }
}

}  // namespace
