// The softmax of a tile of queries over one segment, and the sum of the values that it weighs.
#pragma once

#include "attention_inputs.h"
#include "key_means.h"

namespace {

// Most of a query's attention goes to the first page and to this many before its own. For those,
// what 8 bits have left of the query is multiplied too.
constexpr int64_t kRefinedPages = 7;
constexpr int kInterleavedPages = kTileRows * kTileVectors / 2;

// Neighbouring queries of one KV head, which share one read of the pages that they have in common.
// Queries are numbered by KV head, then token, then place in the head's group.
struct Tile {
  int64_t kv_head, first_query, rows;
  int32_t sequences[kTileRows], positions[kTileRows], last_visible[kTileRows];
  int32_t first_position, last_position;  // Of a query, and of a key that one sees.

  void add(int32_t sequence, int32_t position, int32_t last) {
    first_position = rows ? lesser(first_position, position) : position;
    last_position = rows ? greater(last_position, last) : last;
    sequences[rows] = sequence, positions[rows] = position, last_visible[rows++] = last;
  }
};

template <class Format>
struct TileAttention : AttentionInputs<Format> {
  using Base = AttentionInputs<Format>;
  using Base::channels, Base::first_visible;
  using Pages = Span<typename Format::Value>;
  using Scores = Floats[kTileRows][kSegmentPages];

  const int64_t vectors = channels / kLanes, queries = Base::tokens * Base::heads;
  const int64_t query_bytes = Format::query_bytes(channels);
  // All queries, and then for 8 bits what their rounding has left of them.
  static constexpr int kCopies = sizeof(typename Format::Value) == 1 ? 2 : 1;
  Scratch<char> encoded{kCopies * queries * query_bytes};
  Scratch<float> query_scales{kCopies * queries};
  KeyMeans<Format> means{*this};

  bool has_memory() const { return encoded.data && query_scales.data && means.has_memory(); }

  // It overwrites `head`.
  void encode_query(int64_t query, Floats* head) const {
    means.keep_query(query, head);
    Base::spread(head);
    for (int64_t at = query; at < kCopies * queries; at += queries) {
      float step = Format::encode_query(head, vectors, &encoded[at * query_bytes]);
      query_scales[at] = Base::options.scale * Base::hadamard_scale() * step;
    }
  }

  // The rows from `first` on that have the same pages in a segment, and those pages. There are none
  // if these rows do not see the segment.
  Tile find_span(const Tile& tile, int first, int64_t segment, Pages& span) const {
    const int64_t sequence = tile.sequences[first];
    Tile part = {tile.kv_head, tile.first_query + first, 0, {}, {}, {}, 0, 0};
    for (int r = first; r < tile.rows; ++r) {
      bool is_same = r == first || tile.sequences[r] == tile.sequences[r - 1];
      if (!is_same && !Base::share_segment(sequence, tile.sequences[r], segment)) break;
      part.add(tile.sequences[r], tile.positions[r], tile.last_visible[r]);
    }
    span.start = greater(segment * kSegmentTokens,
                         first_visible(part.first_position) / kPageTokens * kPageTokens);
    span.end = lesser((segment + 1) * kSegmentTokens, part.last_position + 1);
    span.count = greater(0, ceil_div(span.end - span.start, kPageTokens));
    for (int64_t i = 0; i < span.count; ++i) {
      span.pages[i] = Base::page(sequence, span.start / kPageTokens + i, tile.kv_head);
    }
    return part;
  }

  // Writes a softmax and `vectors` sums for each of the tile's rows.
  void attend(const Tile& tile, const Pages& span, const Pages& ahead, Softmax* softmaxes,
              Floats* sums) const {
    Scores scores;
    score(tile, tile.first_query, span, 0, span.count, ahead, scores);
    if constexpr (kCopies > 1) refine(tile, span, scores);
    means.add_scores(tile.kv_head, tile.first_query, tile.rows, query_scales.data, span.start,
                     span.count, scores);
    alignas(64) typename Format::Weights weights[kTileRows];
    // Each stage takes all rows, so that one row's work fills the waits of another's.
    float peaks[kTileRows];
    for (int r = 0; r < tile.rows; ++r) peaks[r] = peak(scores[r], span, tile, r);
    for (int r = 0; r < tile.rows; ++r) {
      float scale = query_scales[tile.first_query + r];
      softmaxes[r] = softmax(scores[r], peaks[r], scale, span, tile, r);
    }
    Format::encode_weights(scores, tile.rows, span.count, weights);
    with_constant(tile.rows, [&]<int Rows>() {
      in_vectors(0, vectors, [&]<int Vectors>(int64_t first) {
        Floats found[Rows][Vectors];
        Format::weigh(found, weights, span, first, ahead);
        for_tile(found, [&](int r, int v) { sums[r * vectors + first + v] = found[r][v]; });
      });
    });
  }

  // For the span's pages from `first` up to `end`.
  void score(const Tile& tile, int64_t query, const Pages& span, int64_t first, int64_t end,
             const Pages& ahead, Scores& scores) const {
    with_constant(tile.rows, [&]<int Rows>() {
      in_vectors(first, end, [&]<int Vectors>(int64_t i) {
        Floats found[Rows][Vectors];
        Format::score(found, &encoded[query * query_bytes], span, i, ahead);
        for_tile(found, [&](int r, int v) {
          scores[r][i + v] = found[r][v] * load<Floats>(span.pages[i + v].key_scales());
        });
      });
    });
  }

  void refine(const Tile& tile, const Pages& span, Scores& scores) const {
    const int64_t first_page = span.start / kPageTokens;
    auto first_near = [&](int64_t position) {
      return position / kPageTokens - kRefinedPages - first_page;
    };
    auto add_rests = [&](int64_t first, int64_t end) {
      if (first >= end) return;
      Scores rests;
      score(tile, queries + tile.first_query, span, first, end, Pages(), rests);
      for (int64_t r = 0, query = tile.first_query; r < tile.rows; ++r, ++query) {
        float share = query_scales[queries + query] / query_scales[query];
        for (int64_t i = first; i < end; ++i) {
          bool is_refined = i >= first_near(tile.positions[r]) || first_page + i == 0;
          if (is_refined) scores[r][i] += rests[r][i] * share;
        }
      }
    };
    if (first_page == 0 && first_near(tile.first_position) > 0) add_rests(0, 1);
    add_rests(greater(0, first_near(tile.first_position)), span.count);
  }

  // Calls `body(pages, masked)`, where `masked(page, x, otherwise)` replaces what the query cannot
  // see. That may be left from another sequence, even NaN, so it is not multiplied by zero.
  template <class Body>
  INLINE auto with_mask(const Pages& span, const Tile& tile, int row, Body body) const {
    const int32_t low = first_visible(tile.positions[row]) - span.start;
    const int32_t high = tile.last_visible[row] - span.start;
    if (low <= 0 && high >= kSegmentTokens - 1 && span.count == kSegmentPages) {
      return body(kSegmentPages, [](int64_t, Floats x, float) { return x; });
    }
    return body(span.count, [&](int32_t i, Floats x, float otherwise) {
      Bits distance = Bits(kLaneIndex + (i * kPageTokens - low));
      return distance <= uint32_t(high - low) ? x : splat(otherwise);
    });
  }

  float peak(const Floats* scores, const Pages& span, const Tile& tile, int row) const {
    return with_mask(span, tile, row, [&](auto pages, auto masked) {
      Floats even = splat(-__builtin_inff()), odd = even;
      in_vectors<2>(0, pages, [&]<int Count>(int64_t i) {
        even = maximum(even, masked(i, scores[i], -__builtin_inff()));
        if (Count > 1) odd = maximum(odd, masked(i + 1, scores[i + 1], -__builtin_inff()));
      });
      return lane_maximum(maximum(even, odd));
    });
  }

  // Turns one query's scores into the factors of the stored values.
  Softmax softmax(Floats* scores, float peak, float scale, const Pages& span, const Tile& tile,
                  int row) const {
    return with_mask(span, tile, row, [&](auto pages, auto masked) {
      Floats sums = {};
      // One page's operations wait for each other, so several pages are interleaved.
      in_vectors<kInterleavedPages>(0, pages, [&]<int Count>(int64_t first) {
        Floats odds[Count];
        UNROLL for (int n = 0; n < Count; ++n) odds[n] = scores[first + n];
        Format::odds(odds, peak, scale);
        UNROLL for (int64_t n = 0, i = first; n < Count; ++n, ++i) {
          sums += masked(i, odds[n], 0);
          scores[i] = masked(i, odds[n] * load<Floats>(span.pages[i].value_scales()), 0);
        }
      });
      return Softmax{peak * scale, lane_sum(sums)};
    });
  }
};

}  // namespace
