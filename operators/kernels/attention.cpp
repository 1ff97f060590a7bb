// PagedAttention: writes the new tokens' keys and values into their pages, and attends causally.
// attention_inputs.h lists the inputs. The output is float [tokens, heads x head size].
//
// A query takes a softmax over each segment of 256 positions, and merges those in order. Segments
// are fixed by position, so no bit depends on chunks, neighbours, pages or threads.

#include "attention_inputs.h"
#include "isa.h"
#include "key_means.h"

namespace {

constexpr int kSegmentPages = 16, kSegmentTokens = kSegmentPages * kPageTokens;
// A step with no more queries than this has too few tiles for the threads, so each segment is a
// task of its own.
constexpr int64_t kMostQueriesToSplit = 64;
constexpr int64_t kTokensOfAWriteTask = 32;

// Neighbouring queries of one sequence and one KV head, which share one read of its KV.
// Queries are numbered by KV head, then token, then place in the head's group.
struct Tile {
  int64_t sequence, kv_head, first_query, rows;
  int64_t positions[kTileRows];
};

template <class Format>
struct Attention : AttentionInputs<Format> {
  using Base = AttentionInputs<Format>;
  using Base::call, Base::channels, Base::first_visible, Base::group, Base::head_size, Base::heads;
  using Base::kv_heads, Base::new_tokens, Base::page, Base::past, Base::sequences, Base::starts;
  using Base::tokens;
  using Operand = typename Format::Operand;
  using Value = typename Format::Value;
  static constexpr int kPack = Format::kPack;

  const int64_t vectors = channels / kLanes, queries = tokens * heads;
  const int64_t slots = queries <= kMostQueriesToSplit ? most_segments() : 1;
  Scratch<Operand> encoded{queries * channels};
  Scratch<float> query_scales{queries};
  Scratch<Tile> tiles{kv_heads * (tokens * group / kTileRows + sequences)};
  // For each slot and query: a segment's softmax, and its weighted sum of values.
  Scratch<Softmax> softmaxes{slots * queries};
  Scratch<Floats> weighted{slots * queries * vectors};
  KeyMeans<Format> means{*this};

  Error run() const {
    float* y = call.make_output(call.host, tokens, heads * head_size);
    if (tokens == 0) return nullptr;
    if (!y || !encoded.data || !query_scales.data || !tiles.data || !softmaxes.data ||
        !weighted.data || !means.has_memory()) {
      return kOutOfMemory;
    }
    int64_t runs = ceil_div(tokens, kTokensOfAWriteTask);
    call.parallel_for(kv_heads * runs, [&](int64_t task) {
      encode(task / runs, task % runs * kTokensOfAWriteTask);
    });
    int64_t count = make_tiles();
    if (slots > 1) {
      call.parallel_for(count * slots, [&](int64_t task) {
        const Tile& tile = tiles[task / slots];
        attend(tile, first_segment(tile) + task % slots, task % slots);
      });
    }
    call.parallel_for(count, [&](int64_t task) { merge_segments(tiles[task], y); });
    return nullptr;
  }

  int64_t most_segments() const {
    int64_t most = 1;
    for (int64_t s = 0; s < sequences; ++s) {
      int64_t end = ceil_div(past[s] + new_tokens(s), kSegmentTokens);
      most = greater(most, end - first_visible(past[s]) / kSegmentTokens);
    }
    return most;
  }

  int64_t first_segment(const Tile& tile) const {
    return first_visible(tile.positions[0]) / kSegmentTokens;
  }

  // Encodes some tokens' queries, and writes their keys and values.
  void encode(int64_t kv_head, int64_t first) const {
    Floats head[kMaxHeadSize / kLanes];
    Value stored[kMaxHeadSize];
    Rotation rotations[kMaxHeadSize / 2 / kLanes];
    float scale = call.attributes.scale * this->hadamard_scale();
    for (int64_t t = first, s = 0; t < lesser(tokens, first + kTokensOfAWriteTask); ++t) {
      while (t >= starts[s + 1]) ++s;
      int64_t position = past[s] + t - starts[s];
      this->find_rotations(position, rotations);
      for (int64_t member = 0; member < group; ++member) {
        int64_t query = (kv_head * tokens + t) * group + member;
        this->read_head(t, kv_head * group + member, rotations, head);
        this->scale_query(position, head);
        means.keep_query(query, head);
        query_scales[query] = scale * this->encode_head(head, &encoded[query * channels]);
      }
      if (call.attributes.shares_kv) continue;
      auto to = page(s, position / kPageTokens, kv_head);
      this->read_head(t, heads + kv_head, rotations, head);
      means.subtract(kv_head, position, head);
      to.write_key(position % kPageTokens, stored, this->encode_head(head, stored));
      this->read_value(t, kv_head, head);
      to.write_value(position % kPageTokens, stored, this->encode_head(head, stored));
    }
  }

  int64_t make_tiles() const {
    int64_t count = 0;
    for (int64_t s = 0; s < sequences; ++s) {
      int64_t rows = new_tokens(s) * group;
      for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
        for (int64_t row = 0; row < rows; row += kTileRows) {
          int64_t first = (kv_head * tokens + starts[s]) * group + row;
          Tile& tile = tiles[count++] = {s, kv_head, first, lesser(kTileRows, rows - row), {}};
          for (int r = 0; r < tile.rows; ++r) tile.positions[r] = past[s] + (row + r) / group;
        }
      }
    }
    return count;
  }

  bool sees(int64_t position, int64_t segment) const {
    return first_visible(position) / kSegmentTokens <= segment &&
           segment <= position / kSegmentTokens;
  }

  void merge_segments(const Tile& tile, float* y) const {
    Softmax merged[kTileRows];
    Floats sums[kTileRows][kMaxHeadSize / kLanes];
    int64_t first = first_segment(tile), last = tile.positions[tile.rows - 1] / kSegmentTokens;
    for (int64_t segment = first; segment <= last; ++segment) {
      int64_t slot = slots > 1 ? segment - first : 0;
      if (slots == 1) attend(tile, segment, slot);
      for (int r = 0; r < tile.rows; ++r) {
        if (!sees(tile.positions[r], segment)) continue;
        int64_t at = slot * queries + tile.first_query + r;
        if (sees(tile.positions[r], segment - 1)) {
          merge(merged[r], sums[r], softmaxes[at], &weighted[at * vectors]);
        } else {
          merged[r] = softmaxes[at];
          memcpy(sums[r], &weighted[at * vectors], vectors * sizeof(Floats));
        }
      }
    }
    for (int r = 0; r < tile.rows; ++r) {
      int64_t query = tile.first_query + r - tile.kv_head * tokens * group;
      int64_t head = tile.kv_head * group + query % group;
      this->write_output(query / group, head, sums[r], merged[r], y);
    }
  }

  void merge(Softmax& total, Floats* sums, Softmax next, const Floats* next_sums) const {
    float peak = total.peak > next.peak ? total.peak : next.peak;
    Floats shares = exponential(Floats{total.peak - peak, next.peak - peak});
    total = {peak, total.sum * shares[0] + next.sum * shares[1]};
    for (int64_t v = 0; v < vectors; ++v) sums[v] = sums[v] * shares[0] + next_sums[v] * shares[1];
  }

  // The pages of one segment that some query of a tile sees.
  struct Span {
    PageHead<Format> pages[kSegmentPages];
    int64_t count, start, end;  // `start` and `end` are positions.
  };

  void attend(const Tile& tile, int64_t segment, int64_t slot) const {
    Span span;
    span.start = greater(segment * kSegmentTokens,
                         first_visible(tile.positions[0]) / kPageTokens * kPageTokens);
    span.end = lesser((segment + 1) * kSegmentTokens, tile.positions[tile.rows - 1] + 1);
    if (span.end <= span.start) return;
    span.count = ceil_div(span.end - span.start, kPageTokens);
    for (int64_t i = 0; i < span.count; ++i) {
      span.pages[i] = page(tile.sequence, span.start / kPageTokens + i, tile.kv_head);
    }

    Floats scores[kTileRows][kSegmentPages];
    with_constant(tile.rows, [&]<int Rows>() {
      in_vectors(span.count, [&]<int Vectors>(int64_t i) {
        score<Rows, Vectors>(&encoded[tile.first_query * channels], span, i, scores);
      });
    });
    means.add_scores(tile.kv_head, tile.first_query, tile.rows, query_scales.data, span.start,
                     span.count, scores);
    alignas(64) Operand weights[kTileRows][kSegmentTokens];
    float steps[kTileRows];
    int64_t at = slot * queries + tile.first_query;
    for (int r = 0; r < tile.rows; ++r) {
      float scale = query_scales[tile.first_query + r];
      softmaxes[at + r] = softmax(scores[r], scale, span, tile.positions[r], weights[r], steps[r]);
    }
    with_constant(tile.rows, [&]<int Rows>() {
      in_vectors(vectors, [&]<int Vectors>(int64_t v) {
        weigh<Rows, Vectors>(weights[0], steps, span, v, &weighted[at * vectors]);
      });
    });
  }

  template <int Rows, int Vectors>
  void score(const Operand* queries, const Span& span, int64_t first,
             Floats (*scores)[kSegmentPages]) const {
    typename Format::Sums sums[Rows][Vectors] = {};
    const Value *keys[Vectors], *ahead[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      keys[v] = span.pages[first + v].keys();
      auto next = span.pages[lesser(first + v + kTileVectors, span.count - 1)];
      ahead[v] = next.keys();
      __builtin_prefetch(next.key_scales()), __builtin_prefetch(next.value_scales());
    }
    // Pages lie anywhere, so the hardware cannot guess. This fetches the next keys and values.
    auto prefetch = [&](int64_t step) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        __builtin_prefetch(ahead[v] + 2 * step * kPack * kPageTokens);
      }
    };
    accumulate<Format>(sums, queries, channels, keys, kPack * kPageTokens, channels / kPack,
                       prefetch);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      Floats scales = load<Floats>(span.pages[first + v].key_scales());
      UNROLL for (int r = 0; r < Rows; ++r) scores[r][first + v] =
          Format::total(sums[r][v]) * scales;
    }
  }

  // Turns one query's scores into the weights of the stored values, which `step` multiplies. What
  // it cannot see may be left from another sequence, even NaN, so it is replaced, not multiplied.
  Softmax softmax(Floats* scores, float scale, const Span& span, int64_t position, Operand* weights,
                  float& step) const {
    const int32_t low = first_visible(position) - span.start, high = position - span.start;
    const int64_t count = span.count;
    auto compute = [&](auto masked) {
      Floats peaks = splat(-__builtin_inff()), sums = {}, largest = {};
      for (int64_t i = 0; i < count; ++i)
        peaks = maximum(peaks, masked(i, scores[i], -__builtin_inff()));
      float peak = lane_maximum(peaks);
      for (int64_t i = 0; i < count; ++i) {
        Floats odds = Format::odds(scores[i], peak, scale);
        sums += masked(i, odds, 0);
        scores[i] = masked(i, odds * load<Floats>(span.pages[i].value_scales()), 0);
        largest = maximum(largest, scores[i]);
      }
      step = Format::encode_weights(scores, count, largest, weights);
      return Softmax{peak * scale, lane_sum(sums)};
    };
    if (low <= 0 && count * kPageTokens <= high + 1) {  // It sees the whole span.
      return compute([](int64_t, Floats x, float) { return x; });
    }
    return compute([&](int32_t i, Floats x, float otherwise) {
      Bits distance = Bits(kLaneIndex + (i * kPageTokens - low));
      return distance <= uint32_t(high - low) ? x : splat(otherwise);
    });
  }

  template <int Rows, int Vectors>
  void weigh(const Operand* weights, const float* steps, const Span& span, int64_t first,
             Floats* out) const {
    typename Format::Sums sums[Rows][Vectors] = {};
    for (int64_t i = 0; i < span.count; ++i) {
      const Value* values[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        values[v] = span.pages[i].values() + (first + v) * kLanes * kPack;
      }
      int64_t filled = lesser(kPageTokens, span.end - span.start - i * kPageTokens);
      accumulate<Format>(sums, weights + i * kPageTokens, kSegmentTokens, values, channels * kPack,
                         ceil_div(filled, kPack), [](int64_t) {});
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        out[r * vectors + first + v] = Format::total(sums[r][v]) * steps[r];
      }
    }
  }
};

template <class Format>
Error run_attention(const Call& call) {
  AttentionInputs<Format> inputs{call};
  if (Error error = inputs.read()) return error;
  return Attention<Format>{inputs}.run();
}

}  // namespace

Error ISA::attention(const Call& call) {
  switch (call.attributes.bits) {
    case 8:
      return run_attention<Int8Kv>(call);
    case 16:
      return run_attention<Int16Kv>(call);
    case 32:
      return run_attention<FloatKv>(call);
    default:
      return "PagedAttention: bits must be 8, 16 or 32";
  }
}
