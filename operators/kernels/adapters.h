// The low-rank updates that Linear adds before its activation: (norm(x) down) up + bias, each row
// with those of its own adapter. They are float32 in every precision.
//
//   row_adapters  int32 [rows]; the row's adapter, or -1
//   table         int32 [adapters, 3 + vectors of outputs]; a Place, and then each vector's first
//                 rank. A fused matrix's parts have ranks of their own, so a vector needs only
//                 some.
//   weights       float [n, 16]. From a Place's offset: down, as [vectors of ranks, width], and
//   then
//                 [vectors of outputs, 1 + depth], which is the bias and up
#pragma once

#include "linear_formats.h"

namespace {

class Adapters {
 public:
  Adapters(const Call& call, int64_t panels) : call(call), vectors(panels * kPanelVectors) {}

  // Checks the inputs, and finds the most vectors of ranks that a row needs.
  Error check(int64_t& rank_vectors) const {
    if (!row_adapters.has_shape(rows)) return "Linear: row_adapters must be [rows]";
    if (!table.has_shape(table.shape[0], kPlaceSize + vectors)) {
      return "Linear: the adapters' table must be [adapters, 3 + 2 x panels]";
    }
    if (!weights.has_shape(weights.shape[0], kLanes)) {
      return "Linear: the adapters' weights must be [n, 16]";
    }
    for (int64_t row = 0; row < rows; ++row) {
      if (adapter_of(row) < -1 || adapter_of(row) >= table.shape[0]) {
        return "Linear: row_adapters must be -1 or a row of the table";
      }
      const Place* place = place_of(row);
      if (!place || (row > 0 && adapter_of(row) == adapter_of(row - 1))) continue;
      if (!fits(*place)) return "Linear: the adapters' table must stay within their weights";
      rank_vectors = greater(rank_vectors, place->rank_vectors);
    }
    return nullptr;
  }

  // Fills `reduced`, [rows, rank_vectors], with norm(x) down.
  void reduce(Floats* reduced, int64_t rank_vectors) const {
    const Attributes& options = call.attributes;
    int64_t tiles = ceil_div(rows, kTileRows);
    call.parallel_for(rank_vectors * tiles, [&](int64_t task) {
      int64_t vector = task / tiles, start = task % tiles * kTileRows;
      for_tiles(start, lesser(rows, start + kTileRows), [&]<int Rows>(int64_t row, Place place) {
        if (vector >= place.rank_vectors) return;
        Floats sums[Rows] = {};
        add_products(x.row(row), width, weights.row(place.offset + vector * width), width, sums);
        for (int r = 0; r < Rows; ++r) {
          float norm = options.norm ? inverse_rms(x.row(row + r), width, options.epsilon) : 1;
          reduced[(row + r) * rank_vectors + vector] = sums[r] * norm;
        }
      });
    });
  }

  // Adds the updates of one panel to `band`, the sums of `count` rows from `start` on.
  void expand(const Floats* reduced, int64_t rank_vectors, int64_t start, int64_t count,
              int64_t panel, PanelRow* band) const {
    for_tiles(start, start + count, [&]<int Rows>(int64_t row, const Place& place) {
      auto* ranks = reinterpret_cast<const float*>(reduced + row * rank_vectors);
      for (int64_t v = 0, vector = panel * kPanelVectors; v < kPanelVectors; ++v, ++vector) {
        const float* bias = weights.row(up_offset(place, vector));
        Floats sums[Rows];
        UNROLL for (Floats& sum : sums) sum = load<Floats>(bias);
        add_products(ranks + first_ranks(place)[vector], rank_vectors * kLanes, bias + kLanes,
                     place.depth, sums);
        UNROLL for (int r = 0; r < Rows; ++r) band[row - start + r][v] += sums[r];
      }
    });
  }

 private:
  struct Place {
    int32_t offset;  // Negative if the adapter leaves this matrix alone.
    int32_t rank_vectors, depth;
  };
  static constexpr int64_t kPlaceSize = sizeof(Place) / sizeof(int32_t);

  const Call& call;
  const Tensor &x = call.inputs[0], &row_adapters = call.inputs[6];
  const Tensor &table = call.inputs[7], &weights = call.inputs[8];
  const int64_t rows = x.shape[0], width = x.shape[1], vectors;

  int32_t adapter_of(int64_t row) const { return static_cast<int32_t*>(row_adapters.data)[row]; }

  const Place* place_of(int64_t row) const {
    if (adapter_of(row) < 0) return nullptr;
    auto* place = static_cast<const Place*>(table.part<int32_t>(adapter_of(row)).data);
    return place->offset < 0 ? nullptr : place;
  }

  static const int32_t* first_ranks(const Place& place) {
    return reinterpret_cast<const int32_t*>(&place + 1);
  }

  int64_t up_offset(const Place& place, int64_t vector) const {
    return place.offset + place.rank_vectors * width + vector * (int64_t(place.depth) + 1);
  }

  bool fits(const Place& place) const {
    int64_t last = int64_t(place.rank_vectors) * kLanes - place.depth;
    bool is_inside =
        place.rank_vectors > 0 && place.depth >= 0 && up_offset(place, vectors) <= weights.shape[0];
    for (int64_t vector = 0; vector < vectors; ++vector) {
      is_inside &= first_ranks(place)[vector] >= 0 && first_ranks(place)[vector] <= last;
    }
    return is_inside;
  }

  // Calls `body` for neighbouring rows of one adapter, which share one read of its weights.
  template <class Body>
  INLINE void for_tiles(int64_t row, int64_t end, Body body) const {
    for (int64_t count; row < end; row += count) {
      int64_t most = lesser(kTileRows, end - row);
      for (count = 1; count < most && adapter_of(row + count) == adapter_of(row);) ++count;
      if (const Place* place = place_of(row)) {
        with_constant(count, [&]<int Rows>() { body.template operator()<Rows>(row, *place); });
      }
    }
  }

  // Not fused, so that every instruction set gives the same bits.
  template <int Rows>
  static INLINE void add_products(const float* inputs, int64_t stride, const float* columns,
                                  int64_t depth, Floats (&sums)[Rows]) {
    for (int64_t k = 0; k < depth; ++k, columns += kLanes) {
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(columns) + 2048));
      Floats w = load<Floats>(columns);
      UNROLL for (int r = 0; r < Rows; ++r) sums[r] += w * inputs[r * stride + k];
    }
  }
};

}  // namespace
