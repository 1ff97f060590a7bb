// How attention rounds and multiplies keys and values, for each number format. A format has:
//
//   encode_key, encode_value, encode_query  These return what the numbers must be multiplied by.
//   score           the products of some queries with the keys of some pages
//   odds            turns scores into e^((scores - peak) x scale)
//   encode_weights  turns some queries' factors for the stored values of a span into Weights
//   weigh           the sums of the span's values times some queries' Weights, for some channels
//
// `score` and `weigh` prefetch the same part of the span `ahead`.
#pragma once

#include "byte_products.h"
#include "kv_pages.h"

namespace {

INLINE Floats peaks_of(const Floats* x, int64_t count) {
  Floats peaks = {};
  for (int64_t i = 0; i < count; ++i) peaks = maximum(peaks, magnitude(x[i]));
  return peaks;
}

// KV of float or int16, whose products are floats. int16 is for models that lose too much in 8
// bits. Its products are not fused, so that every instruction set gives the same bits.
template <class Stored>
struct WideKv {
  using Value = Stored;
  static constexpr bool kIsQuantized = sizeof(Value) < sizeof(float);

  static constexpr int64_t query_bytes(int64_t channels) { return channels * sizeof(float); }
  static INLINE float encode_query(const Floats* x, int64_t count, void* to) {
    memcpy(to, x, count * sizeof(Floats));
    return 1;
  }
  static INLINE float encode_key(const Floats* x, int64_t count, Value* to) {
    if constexpr (!kIsQuantized) return encode_query(x, count, to);
    float step = step_size(peaks_of(x, count), 32767), inverse = 1 / step;
    for (int64_t i = 0; i < count; ++i) {
      store(to + i * kLanes, __builtin_convertvector(Ints(rounded(x[i] * inverse)), Shorts16));
    }
    return step;
  }
  static INLINE float encode_value(const Floats* x, int64_t count, Value* to) {
    return encode_key(x, count, to);
  }

  template <int Rows, int Vectors>
  static INLINE void score(Floats (&sums)[Rows][Vectors], const void* queries,
                           const Span<Value>& span, int64_t first, const Span<Value>& ahead) {
    const int64_t channels = span.pages[0].channels;
    for_tile(sums, [&](int r, int v) { sums[r][v] = Floats{}; });
    for (int64_t c = 0; c < channels; ++c) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        if (c % kLanes == 0) ahead.prefetch_keys(first + v, c);
        add(sums, v, span.pages[first + v].keys() + c * kPageTokens,
            static_cast<const float*>(queries) + c, channels);
      }
    }
  }

  template <int Count>
  static INLINE void odds(Floats (&scores)[Count], float peak, float scale) {
    UNROLL for (Floats& x : scores) x = exponential(x * scale - peak * scale);
  }

  using Weights = float[kSegmentTokens];
  static INLINE void encode_weights(const Floats (*factors)[kSegmentPages], int rows, int64_t count,
                                    Weights* to) {
    for (int r = 0; r < rows; ++r) memcpy(to[r], factors[r], count * sizeof(Floats));
  }

  // What follows the span's end may be left from another sequence, even NaN, so it is not read.
  template <int Rows, int Vectors>
  static INLINE void weigh(Floats (&sums)[Rows][Vectors], const Weights* weights,
                           const Span<Value>& span, int64_t first, const Span<Value>& ahead) {
    const int64_t channels = span.pages[0].channels;
    for_tile(sums, [&](int r, int v) { sums[r][v] = Floats{}; });
    for (uint64_t t = 0, end = span.end - span.start; t < end; ++t) {
      const Value* values = span.pages[t / kPageTokens].values() + t % kPageTokens * channels;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        if (t % kPageTokens == 0) ahead.prefetch_values(t / kPageTokens, (first + v) * kLanes);
        add(sums, v, values + (first + v) * kLanes, weights[0] + t, kSegmentTokens);
      }
    }
  }

 private:
  template <int Rows, int Vectors>
  static INLINE void add(Floats (&sums)[Rows][Vectors], int v, const Value* from,
                         const float* factors, int64_t stride) {
    if constexpr (kIsQuantized) {
      Floats values = to_floats(Bits(__builtin_convertvector(load<Shorts16>(from), Ints)));
      UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] += values * factors[r * stride];
    } else {
      Floats values = load<Floats>(from);
      UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][v] = multiply_add(sums[r][v], values, splat(factors[r * stride]));
      }
    }
  }
};

// Both products are of bytes. Keys are stored as Linear's weights are, and values are signed.
struct Int8Kv {
  using Value = int8_t;
  static constexpr bool kIsQuantized = true;

  // A query is its levels, padded to a multiple of 64, and then their offsets.
  static constexpr int64_t padded(int64_t channels) { return round_up(channels, 64); }
  static constexpr int64_t query_bytes(int64_t channels) { return padded(channels) / 4 * 5; }

  // It leaves the error of its rounding in `x`.
  static INLINE float encode_query(Floats* x, int64_t count, void* to) {
    auto* levels = static_cast<int8_t*>(to);
    float step = input_step(x, count);
    round_inputs(x, count, step, levels,
                 reinterpret_cast<uint32_t*>(levels + padded(count * kLanes)));
    for (int64_t i = 0; i < count; ++i) x[i] -= to_floats(rounded(x[i] * (1 / step))) * step;
    return step;
  }
  static INLINE float encode_key(const Floats* x, int64_t count, Value* to) {
    float step = bounded_step(x, count, magnitude, kLevelLength);
    store_rounded(x, count, step, to);
    for (int64_t c = 0; c < count * kLanes; c += kLanes)
      store(to + c, load<Bytes16>(to + c) ^ -128);
    return step;
  }
  static INLINE float encode_value(const Floats* x, int64_t count, Value* to) {
    float step = step_size(peaks_of(x, count), 127);
    store_rounded(x, count, step, to);
    return step;
  }

  template <int Rows, int Vectors>
  static INLINE void score(Floats (&scores)[Rows][Vectors], const void* queries,
                           const Span<Value>& span, int64_t first, const Span<Value>& ahead) {
    const int64_t channels = span.pages[0].channels;
    auto* levels = static_cast<const int8_t*>(queries);
    auto* offsets = reinterpret_cast<const uint32_t*>(levels + padded(channels));
    const Value* keys[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) keys[v] = span.pages[first + v].keys();
    Bits sums[Rows][Vectors];
    multiply_levels(
        sums, {levels, offsets, query_bytes(channels)}, channels,
        [&](int64_t c, int v) { return load<Bits>(keys[v] + c * kPageTokens); },
        [&](int64_t c) {
          UNROLL for (int v = 0; v < Vectors; ++v) ahead.prefetch_keys(first + v, c);
        });
    for_tile(sums, [&](int r, int v) { scores[r][v] = to_floats(sums[r][v]); });
  }

  // The error of this is below that of the factors' levels.
  template <int Count>
  static INLINE void odds(Floats (&scores)[Count], float peak, float scale) {
    UNROLL for (Floats& x : scores) x = (x - peak) * (scale * 1.44269504f);
    rough_powers_of_two(scores);
  }

  // A token's factor is its level times its page's scale times the step. A page's levels sum to at
  // most 258, so their products with the values fit in 16 bits, and those of all pages in 32.
  static constexpr float kPageLevels = 250, kMostScale = 4096;
  struct alignas(64) Weights {
    uint8_t levels[kSegmentTokens];
    uint32_t scales[kSegmentPages];
    float step;
  };

  static INLINE void encode_weights(const Floats (*factors)[kSegmentPages], int rows, int64_t count,
                                    Weights* to) {
    Floats totals[kTileRows];
    alignas(64) float inverses[kTileRows][kSegmentPages];
    for (int r = 0; r < rows; ++r) {
      Floats pages[kSegmentPages];
      UNROLL for (int i = 0; i < kSegmentPages; ++i) pages[i] =
          i < count ? factors[r][i] : Floats{};
      totals[r] = lane_sums(pages);
    }
    for (int r = 0; r < rows; ++r)
      to[r].step = step_size(totals[r], kPageLevels * (kMostScale - 1));
    for (int r = 0; r < rows; ++r) {
      // The scales are rounded upwards, and never to 0.
      Bits scales = rounded(totals[r] / (kPageLevels * to[r].step) + 0.501f);
      store(to[r].scales, widen_scales(Ints(scales)));
      store(inverses[r], 1 / (to_floats(scales) * to[r].step));
    }
    for (int r = 0; r < rows; ++r) {
      in_vectors<4>(0, count, [&]<int Count>(int64_t first) {
        UNROLL for (int64_t i = first; i < first + Count; ++i) {
          store(to[r].levels + i * kPageTokens, to_bytes(factors[r][i] * inverses[r][i]));
        }
      });
    }
  }

  template <int Rows, int Vectors>
  static INLINE void weigh(Floats (&out)[Rows][Vectors], const Weights* weights,
                           const Span<Value>& span, int64_t first, const Span<Value>& ahead) {
    const int64_t channels = span.pages[0].channels;
    Bits sums[Rows][Vectors] = {};
    for (int64_t i = 0; i < span.count; ++i) {
      UNROLL for (int v = 0; v < Vectors; ++v) ahead.prefetch_values(i, (first + v) * kLanes);
      const Value* values = span.pages[i].values() + first * 64;
      UNROLL for (int r = 0; r < Rows; ++r) {
        Bits partials[1][Vectors] = {};
        UNROLL for (int t = 0; t < kPageTokens; t += 4) {
          Bits levels = splat_bits(weights[r].levels + i * kPageTokens + t);
          UNROLL for (int v = 0; v < Vectors; ++v) {
            Bits stored = load<Bits>(values + t * channels + v * 64);
            partials[0][v] = dot_bytes(partials[0][v], levels, stored);
          }
        }
        UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = add_scaled(sums[r][v], partials[0][v], splat_bits(weights[r].scales + i));
        }
      }
    }
    for_tile(out, [&](int r, int v) { out[r][v] = to_floats(sums[r][v]) * weights[r].step; });
  }
};

}  // namespace
