// A packed matrix with its bias and activation, which Linear and Experts multiply rows by.
//
//   weights    uint8 [panels, blocks, bytes of a block]; see linear_formats.h
//   bias       float [panels, 32]
//   scales     float [panels, groups, 32]; only for int16, int8 and int4
//   transform  float [2, 64 x blocks]; only if quantized: the input's mean, and its gain
//
// If it is gated, a panel has 16 gate columns and 16 up columns, for activation(gate) * up.
#pragma once

#include "linear_formats.h"
#include "nibble_formats.h"

namespace {

// A band is the rows of one task. They should stay in the L2 cache while its weights stream past.
constexpr int64_t kMostBandRows = 128, kLeastBandRows = 32, kBandBytes = 384 << 10;

// Large enough that a lone row is usually encoded and summed without waking other threads.
constexpr int64_t kValuesWorthATask = 16384;
// From this many rows on, it pays to unpack 4-bit weights once for all of their tiles.
constexpr int64_t kLeastRowsToUnpack = 3 * kTileRows;

struct MatrixOptions {
  int64_t width, outputs, activation;
  bool gated;
  float clamp = 0, soft_cap = 0;
};

// A reference to a function of a tile's sums. A template would compile the products once for each.
struct OnTile {
  void (*call)(const void* body, PanelRow* sums, int64_t first, int64_t rows) = nullptr;
  const void* body = nullptr;

  OnTile() = default;
  template <class Body>
  explicit OnTile(const Body& body)
      : call([](const void* erased, PanelRow* sums, int64_t first, int64_t rows) {
          (*static_cast<const Body*>(erased))(sums, first, rows);
        }),
        body(&body) {}
};

template <class Format>
struct Matrix : MatrixOptions {
  static constexpr bool kIsQuantized = Format::kBlockBytes < Float32::kBlockBytes;
  static constexpr int kGroupBlocks = kGroupWidth / kBlockWidth;
  using Inputs = typename Format::Inputs;

  const Tensor weights, bias, scales, transform;
  const int64_t blocks = ceil_div(width, kBlockWidth), groups = ceil_div(width, kGroupWidth);
  const int64_t panel_outputs = gated ? kLanes : kPanelColumns;
  const int64_t panels = weights.shape[0];

  Error check() const {
    if (!weights.has_shape(panels, blocks, Format::kBlockBytes)) {
      return "weights must be [panels, blocks of the input's width, bytes of a block]";
    }
    if (outputs <= (panels - 1) * panel_outputs || outputs > panels * panel_outputs || !panels) {
      return "out_features must end in the last panel of weights";
    }
    if (!bias.has_shape(panels, kPanelColumns)) return "bias must be [panels, 32]";
    if (Format::kHasScales && !scales.has_shape(panels, groups, kPanelColumns)) {
      return "scales must be [panels, groups, 32]";
    }
    if (kIsQuantized && !transform.has_shape(2, blocks * kBlockWidth)) {
      return "transform must be [2, 64 x blocks]";
    }
    bool is_known = activation >= kIdentity && activation <= (gated ? kClampedSwiglu : kSigmoid);
    return is_known ? nullptr : "activation must be from 0 to 5, or if gated 6";
  }

  // The size of at least so many bands that share these rows evenly, if each then has a whole tile.
  int64_t band_rows(int64_t rows, int64_t least_bands = 1) const {
    int64_t fitting = kBandBytes / (groups * sizeof(Inputs)) / kTileRows * kTileRows;
    int64_t bands = ceil_div(rows, clamped(fitting, kLeastBandRows, kMostBandRows));
    return round_up(ceil_div(rows, greater(bands, least_bands)), kTileRows);
  }

  // Encodes one row, after `norm`. Its groups lie `stride` apart, so that the rows of a tile are
  // neighbours.
  void prepare(const float* from, RowNorm norm, Inputs* inputs, int64_t stride) const {
    const float* means = static_cast<const float*>(transform.data);
    for (int64_t group = 0; group < groups; ++group) {
      // With a constant size, the group stays in registers.
      with_constant<kGroupBlocks>(blocks_of(group), [&]<int Blocks>() {
        constexpr int kCount = Blocks * kBlockWidth / kLanes;
        Floats values[kCount];
        int64_t start = group * kGroupWidth, filled = width - start;
        if (filled >= kCount * kLanes) {
          memcpy(values, from + start, sizeof values);
        } else {
          float padded[kCount * kLanes];
          for (float& value : padded) value = norm.mean;
          memcpy(values, memcpy(padded, from + start, filled * sizeof(float)), sizeof values);
        }
        UNROLL for (int i = 0; i < kCount; ++i) {
          values[i] = (values[i] - norm.mean) * norm.factor;
          if constexpr (kIsQuantized) {
            const float* mean = means + start + i * kLanes;
            values[i] =
                (values[i] - load<Floats>(mean)) * load<Floats>(mean + blocks * kBlockWidth);
          }
        }
        Format::prepare(values, inputs[group * stride]);
      });
    }
  }

  // Writes one panel's outputs for a band of `count` rows. `y` is the band's first output row, and
  // `addend` is null or its first row of a residual that has `addend_width` columns.
  void write(const PanelRow* sums, int64_t count, int64_t panel, float* y,
             const float* addend = nullptr, int64_t addend_width = 0) const {
    int64_t start = panel * panel_outputs, end = lesser(outputs, start + panel_outputs);
    // Inputs of 8 bits err far more than a rough GELU does.
    const bool is_rough = Format::kBlockBytes <= Int8::kBlockBytes &&
                          (activation == kGelu || activation == kGeluTanh);
    // The usual cases get loops without branches.
    auto write_whole = [&, stride = outputs](auto finish) {
      for (int64_t r = 0, at = start; r < count; ++r, at += stride) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          store(y + at + v * kLanes, finish(sums[r][v], at + v * kLanes));
        }
      }
    };
    if (end - start == kPanelColumns && !soft_cap) {
      if (is_rough && !addend) {
        bool is_tanh = activation == kGeluTanh;
        return write_whole([is_tanh](Floats x, int64_t) { return rough_gelu(x, is_tanh); });
      }
      if (activation == kIdentity && !addend)
        return write_whole([](Floats x, int64_t) { return x; });
      if (activation == kIdentity && addend_width == outputs) {
        return write_whole(
            [addend](Floats x, int64_t at) { return x + load<Floats>(addend + at); });
      }
    }
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t v = 0, column = start; column < end; ++v, column += kLanes) {
        Floats value = is_rough ? rough_gelu(sums[r][v], activation == kGeluTanh)
                                : activate(sums[r][v], activation);
        if (gated) value *= sums[r][1];
        if (activation == kClampedSwiglu) value = clamped_swiglu(sums[r][0], sums[r][1], clamp);
        if (addend) {
          value += addend_width == 1 ? splat(addend[r])
                                     : load_some(addend + r * outputs + column, end - column);
        }
        if (soft_cap) value = soft_capped(value, soft_cap);
        store_some(y + r * outputs + column, value, end - column);
      }
    }
  }

  // A panel's columns of each row lie in cache lines of their own, which the CPU cannot foresee.
  // So they are fetched while the products are computed. `y` is a band's first row.
  void prefetch_columns(const float* y, int64_t count, int64_t panel) const {
    for (const float* row = y + panel * panel_outputs; count--; row += outputs) {
      __builtin_prefetch(row, 0, 2);
      if (!gated) __builtin_prefetch(row + kLanes, 0, 2);
    }
  }

  void fill_with_bias(PanelRow* sums, int64_t count, int64_t panel) const {
    for (int64_t r = 0; r < count; ++r) memcpy(sums[r], bias.row(panel), sizeof *sums);
  }

  // Calls `finish(sums, first row, rows)` with the bias plus the rows' products with one panel. It
  // does so for each tile as soon as that is complete, so its stores overlap the next one's
  // products.
  template <class Finish>
  void multiply(const Inputs* inputs, int64_t stride, int64_t count, int64_t panel,
                Finish finish) const {
    PanelRow sums[kMostBandRows];
    fill_with_bias(sums, count, panel);
    __builtin_prefetch(bias.row(panel + 1)), __builtin_prefetch(bias.row(panel + 1) + kLanes);
    for (int64_t group = 0; group < groups; ++group) {
      add_group(inputs + group * stride, count, panel, group, sums,
                group == groups - 1 ? OnTile(finish) : OnTile());
    }
  }

  // Adds one term to each sum: its row's products with one group of the panel.
  void add_group(const Inputs* inputs, int64_t count, int64_t panel, int64_t group, PanelRow* sums,
                 OnTile on_tile = {}) const {
    int64_t block = panel * blocks + group * kGroupBlocks;
    Weights slab = {static_cast<const uint8_t*>(weights.data) + block * Format::kBlockBytes,
                    nullptr, blocks_of(group)};
    if constexpr (Format::kHasScales) {
      slab.scales = static_cast<float*>(scales.data) + (panel * groups + group) * kPanelColumns;
      __builtin_prefetch(slab.scales), __builtin_prefetch(slab.scales + kLanes);
    }
    int32_t passes = greater(1, ceil_div(count - 1, kTileRows) * kPanelVectors / kTileVectors);
    int32_t bytes = Format::kBlockBytes * kPrefetchWidth / kBlockWidth;
    Prefetcher ahead = {uintptr_t(slab.data) + kGroupBlocks * Format::kBlockBytes,
                        (bytes + passes - 1) / passes};
    auto add_tiles = [&](const auto&... source) {
      for (int64_t r = 0; r < count; r += kTileRows) {
        with_constant(lesser(kTileRows, count - r), [&]<int Rows>() {
          // A lone row has registers for the whole panel, and so reads the weights in their order.
          constexpr int kVectors = Rows == 1 ? kPanelVectors : kTileVectors;
          for (int first = 0; first < kPanelVectors; first += kVectors) {
            Format::template multiply<Rows, kVectors>(inputs + r, slab, first, ahead, sums + r,
                                                      source...);
          }
        });
        if (on_tile.call) on_tile.call(on_tile.body, sums + r, r, lesser(kTileRows, count - r));
      }
    };
    if constexpr (Format::kBlockBytes != kNibbleBlockBytes) {
      add_tiles();
    } else if (Nibbles<Format> packed = {slab.data}; count < kLeastRowsToUnpack) {
      add_tiles(packed);
    } else {
      add_tiles(UnpackedNibbles(packed, slab.blocks));
    }
  }

  int64_t blocks_of(int64_t group) const {
    return lesser(kGroupBlocks, blocks - group * kGroupBlocks);
  }
};

// Returns `body.template operator()<Format>()`, for the format of an operator's weights.
template <class Body>
Error with_format(const Attributes& options, Body body) {
  switch (options.bits) {
    case 4:
      return options.mxfp4 ? body.template operator()<Mxfp4>() : body.template operator()<Int4>();
    case 8:
      return body.template operator()<Int8>();
    case 16:
      return body.template operator()<Int16>();
    case 32:
      return body.template operator()<Float32>();
    default:
      return "bits must be 4, 8, 16 or 32";
  }
}

}  // namespace
