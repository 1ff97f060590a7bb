// PagedAttention: writes the new tokens' keys and values into their pages, and attends causally.
// attention_inputs.h lists the inputs. The output is float [tokens, heads x head size].
//
// A query takes a softmax over each segment of 256 positions, and merges those in order. Segments
// are fixed by position, so no bit depends on chunks, neighbours, pages or threads.

#include "attention_tile.h"
#include "isa.h"

namespace {

// A step with no more queries than this has few tiles, and their lengths may differ widely.
constexpr int64_t kMostQueriesToSplit = 256;
// This bounds the results of segments that wait to be merged, however long the context is.
constexpr int64_t kMostWaitingResults = 8192;
constexpr int64_t kMostBandTiles = 8;
constexpr int64_t kLeastTokensOfAWriteTask = 4, kMostTokensOfAWriteTask = 32;

template <class Format>
struct Attention : TileAttention<Format> {
  using Base = TileAttention<Format>;
  using Base::call, Base::first_visible, Base::group, Base::head_size, Base::heads, Base::kv_heads;
  using Base::means, Base::new_tokens, Base::past, Base::queries, Base::sequences, Base::starts;
  using Base::tokens, Base::vectors;
  using typename Base::Pages;

  const int64_t segments = most_segments();
  const int64_t tile_rows = clamped(queries * segments / call.threads, 1, kTileRows);
  Scratch<Tile> tiles{kv_heads * (tokens * group / tile_rows + sequences)};
  const int64_t tile_count = tiles.data ? make_tiles() : 0;
  // Whether each segment of a tile is a task of its own, with a slot for its result.
  const bool is_split = queries <= kMostQueriesToSplit || tile_count < call.enough_tasks();
  const int64_t slots = is_split ? clamped(kMostWaitingResults / (queries + 1), 1, segments) : 1;
  // For each slot and query: a softmax and its weighted sum of values. The last slot has the
  // totals.
  Scratch<Softmax> softmaxes{(slots + 1) * queries};
  Scratch<Floats> weighted{(slots + 1) * queries * vectors};

  struct Work {
    const Tile* tile;  // Null if there is no such work.
    int64_t segment;
  };

  Error run() const {
    float* y = call.make_output(call.host, tokens, heads * head_size);
    if (tokens == 0) return nullptr;
    if (!y || !tiles.data || !softmaxes.data || !weighted.data || !Base::has_memory()) {
      return kOutOfMemory;
    }
    int64_t run = clamped(kv_heads * tokens / call.enough_tasks(), kLeastTokensOfAWriteTask,
                          kMostTokensOfAWriteTask);
    call.for_each(kv_heads * tokens, run, [&](int64_t at) { encode(at / tokens, at % tokens); });
    if (is_split) {
      for (int64_t first = 0; first < segments; first += slots) run_segments(first, y);
    } else {
      int64_t size = clamped(tile_count / call.enough_tasks(), 1, kMostBandTiles);
      call.parallel_for(ceil_div(tile_count, size), [&](int64_t band) {
        run_band(&tiles[band * size], lesser(size, tile_count - band * size), y);
      });
    }
    return nullptr;
  }

  // A thread takes neighbouring tasks, which are the tiles of one segment. So rows that share a
  // prefix read its pages from memory once.
  void run_segments(int64_t first, float* y) const {
    const int64_t count = lesser(slots, segments - first), tasks = count * tile_count;
    auto work_of = [&](int64_t task) {
      const Tile& tile = tiles[task % tile_count];
      return Work{task < tasks ? &tile : nullptr, first_segment(tile) + first + task / tile_count};
    };
    call.parallel_for(
        tasks, [&](int64_t task) { attend(work_of(task), work_of(task + 1), task / tile_count); });
    call.for_each(tile_count, ceil_div(kMostQueriesToSplit, count * tile_rows), [&](int64_t at) {
      for (int64_t slot = 0; slot < count; ++slot) merge(work_of(slot * tile_count + at), slot);
      if (first + count == segments) write(tiles[at], y);
    });
  }

  // The tiles of a band take each segment in turn, while it is in the cache.
  void run_band(const Tile* band, int64_t size, float* y) const {
    int64_t first = INT64_MAX, last = 0;
    for (const Tile* tile = band; tile < band + size; ++tile) {
      first = lesser(first, first_segment(*tile));
      last = greater(last, tile->last_position / kSegmentTokens);
    }
    auto work_of = [&](int64_t at) { return Work{band + at % size, first + at / size}; };
    for (int64_t at = 0; at < size * (last + 1 - first); ++at) {
      attend(work_of(at), work_of(at + 1), 0);
      merge(work_of(at), 0);
    }
    for (const Tile* tile = band; tile < band + size; ++tile) write(*tile, y);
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
    return first_visible(tile.first_position) / kSegmentTokens;
  }

  bool sees(const Tile& tile, int row, int64_t segment) const {
    return first_visible(tile.positions[row]) / kSegmentTokens <= segment &&
           segment <= tile.last_visible[row] / kSegmentTokens;
  }

  // A tile goes on into the next sequence if the two share most of their segments.
  int64_t make_tiles() const {
    int64_t count = 0;
    for (int64_t kv_head = 0, query = 0; kv_head < kv_heads; ++kv_head) {
      for (int64_t s = 0; s < sequences; ++s) {
        int64_t middle = s ? greater(past[s - 1], past[s]) / 2 / kSegmentTokens : 0;
        bool goes_on = starts[s] > 0 && this->share_segment(s - 1, s, middle);
        for (int64_t row = 0; row < new_tokens(s) * group; ++row, ++query, goes_on = true) {
          if (!goes_on || tiles[count - 1].rows == tile_rows) {
            tiles[count++] = {kv_head, query, 0, {}, {}, {}, 0, 0};
          }
          tiles[count - 1].add(s, past[s] + row / group, this->last_visible(s, row / group));
        }
      }
    }
    return count;
  }

  // Encodes one token's queries of a KV head, and writes its key and value.
  void encode(int64_t kv_head, int64_t token) const {
    Floats head[kMaxHeadSize / kLanes];
    typename Format::Value stored[kMaxHeadSize];
    Rotation rotations[kMaxHeadSize / 2 / kLanes];
    int64_t s = 0;
    while (token >= starts[s + 1]) ++s;
    int64_t position = past[s] + token - starts[s];
    this->find_token_rotations(token, position, rotations);
    for (int64_t member = 0; member < group; ++member) {
      int64_t query = (kv_head * tokens + token) * group + member;
      this->read_head(token, kv_head * group + member, rotations, head);
      this->scale_query(position, head);
      this->encode_query(query, head);
    }
    if (call.attributes.shares_kv) return;
    auto page = this->page(s, position / kPageTokens, kv_head);
    this->read_head(token, heads + kv_head, rotations, head);
    means.subtract(kv_head, position, head);
    float scale = Format::encode_key(this->spread(head), vectors, stored);
    page.write_key(position % kPageTokens, stored, scale);
    this->read_value(token, kv_head, head);
    scale = Format::encode_value(this->spread(head), vectors, stored);
    page.write_value(position % kPageTokens, stored, scale);
  }

  // Of the tile's first row. It is null if that row does not see the segment.
  const void* first_page(Work work) const {
    const Tile& tile = *work.tile;
    if (!sees(tile, 0, work.segment)) return nullptr;
    int64_t position = greater(work.segment * kSegmentTokens, first_visible(tile.positions[0]));
    return this->page(tile.sequences[0], position / kPageTokens, tile.kv_head).data;
  }

  // `next` is what this thread will probably do afterwards.
  void attend(Work work, Work next, int64_t slot) const {
    Pages span, ahead;
    if (next.tile && first_page(next) != first_page(work)) {
      this->find_span(*next.tile, 0, next.segment, ahead);
    }
    for (int row = 0; row < work.tile->rows;) {
      Tile part = this->find_span(*work.tile, row, work.segment, span);
      row += part.rows;
      if (span.count == 0) continue;
      int64_t at = slot * queries + part.first_query;
      Base::attend(part, span, ahead, &softmaxes[at], &weighted[at * vectors]);
      ahead.count = 0;
    }
  }

  // Adds a slot's results to the totals.
  void merge(Work work, int64_t slot) const {
    const Tile& tile = *work.tile;
    const int64_t from = slot * queries + tile.first_query, to = slots * queries + tile.first_query;
    Floats gaps = {};  // One exponential serves all rows.
    for (int r = 0; r < tile.rows; ++r) {
      if (sees(tile, r, work.segment) && sees(tile, r, work.segment - 1)) {
        gaps[r] = softmaxes[from + r].peak - softmaxes[to + r].peak;
      }
    }
    Floats shares = exponential(-magnitude(gaps));
    for (int r = 0; r < tile.rows; ++r) {
      if (!sees(tile, r, work.segment)) continue;
      Softmax &total = softmaxes[to + r], next = softmaxes[from + r];
      Floats *sums = &weighted[(to + r) * vectors], *more = &weighted[(from + r) * vectors];
      if (!sees(tile, r, work.segment - 1)) {
        total = next;
        memcpy(sums, more, vectors * sizeof(Floats));
        continue;
      }
      float kept = gaps[r] > 0 ? shares[r] : 1, added = gaps[r] > 0 ? 1 : shares[r];
      total = {gaps[r] > 0 ? next.peak : total.peak, total.sum * kept + next.sum * added};
      for (int v = 0; v < vectors; ++v) sums[v] = sums[v] * kept + more[v] * added;
    }
  }

  void write(const Tile& tile, float* y) const {
    for (int r = 0; r < tile.rows; ++r) {
      int64_t at = slots * queries + tile.first_query + r;
      int64_t query = tile.first_query + r - tile.kv_head * tokens * group;
      int64_t head = tile.kv_head * group + query % group;
      this->write_output(query / group, head, &weighted[at * vectors], softmaxes[at], y);
    }
  }
};

template <class Format>
Error run_attention(const Call& call) {
  AttentionInputs<Format> inputs{call};
  if (Error error = inputs.read()) return error;
  return Attention<Format>{{inputs}}.run();
}

}  // namespace

Error ISA::attention(const Call& call) {
  switch (call.attributes.bits) {
    case 8:
      return run_attention<Int8Kv>(call);
    case 16:
      return run_attention<WideKv<int16_t>>(call);
    case 32:
      return run_attention<WideKv<float>>(call);
    default:
      return "PagedAttention: bits must be 8, 16 or 32";
  }
}
