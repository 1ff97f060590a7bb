// The attention of one sequence to one of its KV heads, whose pages last only as long as this does.
#pragma once

#include "packed_attention_inputs.h"

namespace {

// Size is the head's, or 0 if that is not known when compiling.
template <class Format, int Size>
class PackedHead {
 public:
  PackedHead(const PackedInputs& inputs, int64_t sequence, int64_t kv_head)
      : in(inputs),
        kv_head(kv_head),
        start(in.starts[sequence]),
        length(in.starts[sequence + 1] - start) {}

  bool has_memory() const { return stored.data && scratch.data; }

  void write_pages() {
    memset(stored.data, 0, pages * Page::bytes(channels()));
    for (int64_t v = 0; v < vectors(); ++v) {
      const bool is_given = in.value_transform.present();
      const float* means = static_cast<const float*>(in.value_transform.data);
      value_means[v] = is_given ? part(means + kv_head * size(), v) : Floats{};
      value_gains[v] = is_given ? part(means + (in.kv_heads + kv_head) * size(), v) : splat(1);
      inverse_gains[v] = 1 / value_gains[v];
    }
    write_keys();
    write_values();
  }

  // Writes the output for the queries of one page.
  void attend(int64_t head, int64_t page, float* y) const {
    const int64_t first = page * kPageTokens, last = lesser(length, first + kPageTokens) - 1;
    const int64_t first_page = first_visible(first) / kPageTokens, end = last_visible(last) + 1;
    for (int64_t query = first; query <= last; query += kTileRows) {
      attend_tile(head, query, first_page, end, y);
    }
  }

 private:
  using Value = typename Format::Value;
  using Page = PageHead<Value>;
  using Scores = Floats[kTileRows][kSegmentPages];
  static constexpr int kMostVectors = (Size ? Size : kMaxHeadSize) / kLanes;
  static constexpr int64_t kPrefetchTokens = 8;

  const PackedInputs& in;
  const int64_t kv_head, start, length, pages = ceil_div(length, kPageTokens);
  Scratch<uint8_t> stored{pages * Page::bytes(channels())};
  // It holds the keys until they are rounded, and then a tile's Scores for each segment.
  Scratch<Floats> scratch{greater(length * vectors(), round_up(pages, kSegmentPages) * kTileRows)};
  Floats value_means[kMostVectors], value_gains[kMostVectors], inverse_gains[kMostVectors];

  INLINE int64_t size() const { return Size ? Size : in.head_size; }
  INLINE int64_t vectors() const { return ceil_div(size(), kLanes); }
  INLINE int64_t channels() const { return vectors() * kLanes; }
  INLINE Floats part(const float* head, int64_t v) const {
    return load_some(head + v * kLanes, size() - v * kLanes);
  }
  INLINE Page page(int64_t index) const {
    return {&stored[index * Page::bytes(channels())], channels()};
  }
  int64_t first_visible(int64_t query) const {
    return in.options.window ? greater(0, query + 1 - in.options.window) : 0;
  }
  int64_t last_visible(int64_t query) const {
    if (in.options.causal) return query;
    return query + lesser(in.options.window ? in.options.window : length, length - query) - 1;
  }

  // A head's rows lie far apart, so the CPU cannot foresee them.
  INLINE void read(int64_t token, int64_t head, bool has_norm, Floats* to) const {
    const float* from = in.qkv.row(start + token) + head * size();
    const float* ahead = from + lesser(kPrefetchTokens, length - 1 - token) * in.qkv.shape[1];
    float norm = has_norm ? inverse_rms(from, size(), in.options.epsilon) : 1;
    for (int64_t v = 0; v < vectors(); ++v) {
      __builtin_prefetch(ahead + v * kLanes);
      to[v] = part(from, v) * norm;
    }
  }

  INLINE void read_query_or_key(int64_t token, int64_t head, Floats* to) const {
    read(token, head, in.options.norm, to);
    if (in.gains.present()) {
      for (int64_t v = 0; v < vectors(); ++v) to[v] *= part(in.gains.row(head), v);
    }
    if (in.pairs) in.rotate(start + token, to);
  }

  // What all keys share adds the same to each score of a query, which a softmax ignores. So their
  // mean is taken off before they are rounded.
  void write_keys() const {
    Floats mean[kMostVectors] = {}, key[kMostVectors];
    for (int64_t token = 0; token < length; ++token) {
      Floats* own = &scratch[token * vectors()];
      read_query_or_key(token, in.heads + kv_head, own);
      for (int64_t v = 0; v < vectors(); ++v) mean[v] += own[v];
    }
    const float share = Format::kIsQuantized ? 1.f / length : 0;
    for (int64_t token = 0; token < length; ++token) {
      Value levels[kMostVectors * kLanes];
      const Floats* own = &scratch[token * vectors()];
      for (int64_t v = 0; v < vectors(); ++v) key[v] = own[v] - mean[v] * share;
      float step = Format::encode_key(key, vectors(), levels);
      page(token / kPageTokens).write_key(token % kPageTokens, levels, step);
    }
  }

  void write_values() const {
    for (int64_t token = 0; token < length; ++token) {
      Floats value[kMostVectors];
      Value levels[kMostVectors * kLanes];
      read(token, in.heads + in.kv_heads + kv_head, in.options.value_norm, value);
      for (int64_t v = 0; v < vectors(); ++v) {
        value[v] = (value[v] - value_means[v]) * value_gains[v];
      }
      float step = Format::encode_value(value, vectors(), levels);
      page(token / kPageTokens).write_value_over_zeros(token % kPageTokens, levels, step);
    }
  }

  // Calls `body(span, scores)` for each segment of the tokens from `first_page` up to `end`.
  template <class Body>
  INLINE void for_segments(int64_t first_page, int64_t end, Body body) const {
    Span<Value> span;
    Scores* scores = reinterpret_cast<Scores*>(scratch.data);
    for (span.start = first_page * kPageTokens; span.start < end; span.start += kSegmentTokens) {
      span.end = lesser(end, span.start + kSegmentTokens);
      span.count = ceil_div(span.end - span.start, kPageTokens);
      for (int64_t i = 0; i < span.count; ++i) span.pages[i] = page(span.start / kPageTokens + i);
      body(span, *scores++);
    }
  }

  // A tile at the end of the sequence is filled with copies of the last query.
  void attend_tile(int64_t head, int64_t first, int64_t first_page, int64_t end, float* y) const {
    Span<Value> nothing_ahead;
    alignas(64) char queries[kTileRows * Format::query_bytes(kMostVectors * kLanes)];
    float scales[kTileRows];
    int64_t tokens[kTileRows];
    Floats peaks[kTileRows], totals[kTileRows] = {}, sums[kTileRows][kMostVectors];
    for (int r = 0; r < kTileRows; ++r) {
      Floats query[kMostVectors];
      read_query_or_key(tokens[r] = lesser(first + r, length - 1), head, query);
      char* encoded = queries + r * Format::query_bytes(channels());
      scales[r] = in.options.scale * Format::encode_query(query, vectors(), encoded);
      peaks[r] = splat(-__builtin_inff());
      for (int64_t v = 0; v < vectors(); ++v) {
        sums[r][v] = Floats{};
        __builtin_prefetch(output(y, tokens[r], head) + v * kLanes, 1);
      }
    }
    for_segments(first_page, end, [&](const Span<Value>& span, Scores& scores) {
      in_vectors(0, span.count, [&]<int Vectors>(int64_t i) {
        Floats found[kTileRows][Vectors];
        Format::score(found, queries, span, i, nothing_ahead);
        for_tile(found, [&](int r, int v) {
          scores[r][i + v] = found[r][v] * load<Floats>(span.pages[i + v].key_scales());
        });
      });
      for (int r = 0; r < kTileRows; ++r) {
        if (in.relative_bias.present()) add_bias(head, tokens[r], 1 / scales[r], span, scores[r]);
        mask(tokens[r], span, scores[r]);
      }
      for (int64_t i = 0; i < span.count; ++i) {
        UNROLL for (int r = 0; r < kTileRows; ++r) peaks[r] = maximum(peaks[r], scores[r][i]);
      }
    });
    UNROLL for (Floats& peak : peaks) peak = splat(lane_maximum(peak));
    for_segments(first_page, end, [&](const Span<Value>& span, Scores& scores) {
      for (int64_t i = 0; i < span.count; ++i) {
        Floats odds[kTileRows];
        UNROLL for (int r = 0; r < kTileRows; ++r) odds[r] = (scores[r][i] - peaks[r]) * scales[r];
        Format::odds(odds, 0, 1);
        UNROLL for (int r = 0; r < kTileRows; ++r) {
          totals[r] += odds[r];
          scores[r][i] = odds[r] * load<Floats>(span.pages[i].value_scales());
        }
      }
      alignas(64) typename Format::Weights weights[kTileRows];
      Format::encode_weights(scores, kTileRows, span.count, weights);
      in_vectors(0, vectors(), [&]<int Vectors>(int64_t at) {
        Floats found[kTileRows][Vectors];
        Format::weigh(found, weights, span, at, nothing_ahead);
        for_tile(found, [&](int r, int v) { sums[r][at + v] += found[r][v]; });
      });
    });
    for (int64_t r = 0; r < lesser(kTileRows, length - first); ++r) {
      const float share = 1 / lane_sum(totals[r]);
      for (int64_t v = 0; v < vectors(); ++v) {
        Floats value = sums[r][v] * share * inverse_gains[v] + value_means[v];
        store_some(output(y, first + r, head) + v * kLanes, value, size() - v * kLanes);
      }
    }
  }

  INLINE float* output(float* y, int64_t token, int64_t head) const {
    return y + ((start + token) * in.heads + head) * size();
  }

  INLINE void add_bias(int64_t head, int64_t query, float factor, const Span<Value>& span,
                       Floats* scores) const {
    const float* by_key = in.relative_bias.row(head) + in.reach - query;
    const int64_t end = 2 * in.reach + 1 - (in.reach - query);
    for (int64_t i = 0, key = span.start; i < span.count; ++i, key += kPageTokens) {
      scores[i] += load_some(by_key + key, end - key) * factor;
    }
  }

  // The exponentials saturate, so a hidden token keeps a share of e^-55, which no sum can show.
  INLINE void mask(int64_t query, const Span<Value>& span, Floats* scores) const {
    const int32_t low = first_visible(query) - span.start, high = last_visible(query) - span.start;
    for (int32_t i = low > 0 ? 0 : greater(0, high + 1) / kPageTokens; i < span.count; ++i) {
      Bits distance = Bits(kLaneIndex + (i * kPageTokens - low));
      scores[i] = distance <= uint32_t(high - low) ? scores[i] : splat(-__builtin_inff());
    }
  }
};

}  // namespace
