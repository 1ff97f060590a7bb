// Linear: y = activation(norm(x) W + bias) + residual, with each row on its own.
//
//   x          float [rows, width]
//   weights    uint8 [panels, blocks, bytes of a block]; see linear_formats.h
//   bias       float [panels, 32]
//   scales     float [panels, groups, 32]; only if quantized
//   transform  float [2, 64 x blocks]; only if quantized: the input's mean, and its gain
//   residual   float [rows, outputs] or [rows, 1]; optional
//
// If it is gated, a panel has 16 gate columns and 16 up columns, for activation(gate) * up.

#include "isa.h"
#include "linear_formats.h"

namespace {

// The rows of one task. Their inputs should stay in the L2 cache while its weights stream past.
constexpr int64_t kMostTaskRows = 128, kLeastTaskRows = 32, kTaskInputBytes = 384 << 10;
constexpr int64_t kInputsWorthATask = 4096;

template <class Format>
struct Linear {
  static constexpr bool kIsQuantized = Format::kBlockBytes < Float32::kBlockBytes;
  static constexpr int kGroupBlocks = kGroupWidth / kBlockWidth;
  using Inputs = typename Format::Inputs;

  const Call& call;
  const Attributes& options = call.attributes;
  const Tensor &x = call.inputs[0], &weights = call.inputs[1], &bias = call.inputs[2];
  const Tensor &scales = call.inputs[3], &transform = call.inputs[4], &residual = call.inputs[5];
  const int64_t rows = x.shape[0], width = x.shape[1], outputs = options.out_features;
  const int64_t blocks = ceil_div(width, kBlockWidth), groups = ceil_div(width, kGroupWidth);
  const int64_t panel_outputs = options.gated ? kLanes : kPanelColumns;
  const int64_t panels = weights.shape[0];

  Error check() const {
    if (x.rank != 2 || width < 1) return "Linear: x must be [rows, width]";
    if (!weights.has_shape(panels, blocks, Format::kBlockBytes)) {
      return "Linear: weights must be [panels, blocks of x's width, bytes of a block]";
    }
    if (outputs <= (panels - 1) * panel_outputs || outputs > panels * panel_outputs || !panels) {
      return "Linear: out_features must end in the last panel of weights";
    }
    if (!bias.has_shape(panels, kPanelColumns)) return "Linear: bias must be [panels, 32]";
    if (kIsQuantized && !scales.has_shape(panels, groups, kPanelColumns)) {
      return "Linear: scales must be [panels, groups, 32]";
    }
    if (kIsQuantized && !transform.has_shape(2, blocks * kBlockWidth)) {
      return "Linear: transform must be [2, 64 x blocks]";
    }
    if (residual.present() && !residual.has_shape(rows, outputs) && !residual.has_shape(rows, 1)) {
      return "Linear: residual must be [rows, outputs] or [rows, 1]";
    }
    bool is_known = options.activation >= kIdentity && options.activation <= kRelu;
    return is_known ? nullptr : "Linear: activation must be from 0 to 4";
  }

  Error run() const {
    if (Error error = check()) return error;
    float* y = call.make_output(call.host, rows, outputs);
    if (rows == 0) return nullptr;
    Scratch<Inputs> inputs(groups * rows);
    if (!y || !inputs.data) return kOutOfMemory;

    int64_t run = ceil_div(kInputsWorthATask, width);
    call.parallel_for(ceil_div(rows, run), [&](int64_t task) {
      for (int64_t row = task * run; row < lesser(rows, (task + 1) * run); ++row) {
        prepare(row, inputs.data);
      }
    });

    int64_t fitting = kTaskInputBytes / (groups * sizeof(Inputs)) / kTileRows * kTileRows;
    int64_t bands = ceil_div(rows, lesser(greater(fitting, kLeastTaskRows), kMostTaskRows));
    int64_t band_rows = round_up(ceil_div(rows, bands), kTileRows);
    call.parallel_for(ceil_div(rows, band_rows) * panels, [&](int64_t task) {
      int64_t panel = task % panels, first = task / panels * band_rows;
      int64_t count = lesser(band_rows, rows - first);
      PanelRow sums[kMostTaskRows];
      multiply(inputs.data + first, count, panel, sums);
      for (int64_t r = 0; r < count; ++r) finish(sums[r], first + r, panel, y);
    });
    return nullptr;
  }

  // `inputs` is [groups, rows], so that the rows of a tile are neighbours.
  void prepare(int64_t row, Inputs* inputs) const {
    const float* from = static_cast<const float*>(x.data) + row * width;
    const float* means = static_cast<const float*>(transform.data);
    float norm = options.norm ? inverse_rms(from, width, options.epsilon) : 1;
    for (int64_t group = 0; group < groups; ++group) {
      // With a constant size, the group stays in registers.
      with_constant<kGroupBlocks>(blocks_of(group), [&]<int Blocks>() {
        constexpr int kCount = Blocks * kBlockWidth / kLanes;
        Floats values[kCount];
        int64_t start = group * kGroupWidth, filled = width - start;
        if (filled >= kCount * kLanes) {
          memcpy(values, from + start, sizeof values);
        } else {
          float padded[kCount * kLanes] = {};
          memcpy(values, memcpy(padded, from + start, filled * sizeof(float)), sizeof values);
        }
        UNROLL for (int i = 0; i < kCount; ++i) {
          values[i] *= norm;
          if constexpr (kIsQuantized) {
            const float* mean = means + start + i * kLanes;
            values[i] =
                (values[i] - load<Floats>(mean)) * load<Floats>(mean + blocks * kBlockWidth);
          }
        }
        Format::prepare(values, inputs[group * rows + row]);
      });
    }
  }

  void multiply(const Inputs* inputs, int64_t count, int64_t panel, PanelRow* sums) const {
    for (int64_t r = 0; r < count; ++r) {
      memcpy(sums[r], static_cast<const float*>(bias.data) + panel * kPanelColumns, sizeof *sums);
    }
    int64_t passes = ceil_div(count, kTileRows) * kPanelVectors / kTileVectors;
    int64_t share = ceil_div(Format::kBlockBytes * kPrefetchWidth / kBlockWidth, passes);
    auto* data = static_cast<const uint8_t*>(weights.data) + panel * blocks * Format::kBlockBytes;
    for (int64_t group = 0; group < groups; ++group, inputs += rows) {
      Weights slab = {data, nullptr, blocks_of(group)};
      if constexpr (kIsQuantized) {
        slab.scales = static_cast<float*>(scales.data) + (panel * groups + group) * kPanelColumns;
        __builtin_prefetch(slab.scales), __builtin_prefetch(slab.scales + kLanes);
      }
      Prefetcher ahead = {uintptr_t(data) + kGroupBlocks * Format::kBlockBytes, share};
      for (int64_t r = 0; r < count; r += kTileRows) {
        for (int first = 0; first < kPanelVectors; first += kTileVectors) {
          with_constant(lesser(kTileRows, count - r), [&]<int Rows>() {
            Format::template multiply<Rows>(inputs + r, slab, first, ahead, sums + r);
          });
        }
      }
      data += slab.blocks * Format::kBlockBytes;
    }
  }

  INLINE void finish(const PanelRow& sums, int64_t row, int64_t panel, float* y) const {
    const float* addend = static_cast<const float*>(residual.data);
    int64_t column = panel * panel_outputs, end = lesser(outputs, column + panel_outputs);
    for (int v = 0; column < end; ++v, column += kLanes) {
      Floats value = activate(sums[v], options.activation);
      if (options.gated) value *= sums[1];
      if (residual.present()) {
        value += residual.shape[1] == 1 ? splat(addend[row])
                                        : load_some(addend + row * outputs + column, end - column);
      }
      store_some(y + row * outputs + column, value, end - column);
    }
  }

  int64_t blocks_of(int64_t group) const {
    return lesser(kGroupBlocks, blocks - group * kGroupBlocks);
  }
};

}  // namespace

Error ISA::linear(const Call& call) {
  switch (call.attributes.bits) {
    case 4:
      return Linear<Int4>{call}.run();
    case 8:
      return Linear<Int8>{call}.run();
    case 32:
      return Linear<Float32>{call}.run();
    default:
      return "Linear: bits must be 4, 8 or 32";
  }
}
