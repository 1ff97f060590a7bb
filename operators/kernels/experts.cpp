// Experts: y = residual + the weighted sum of the gated MLPs that the router chooses for norm(x).
//
//   x          float [rows, width]
//   router     float [experts, width]
//   residual   float [rows, width]; optional
//   the gated matrix, of out_features outputs, and then the down matrix. Each is the four inputs
//   of matrix.h, with a first axis for the experts.
//   router_bias  float [experts]; optional
//
// routing.h says how they are chosen. Only those are read, each once for all of its rows.

#include "isa.h"
#include "matrix.h"
#include "routing.h"

namespace {

constexpr int64_t kMostPanels = 4;

// One matrix of each expert.
template <class Format>
struct Stack {
  const Tensor* inputs;
  MatrixOptions options;

  INLINE Matrix<Format> operator[](int64_t expert) const {
    return {options, inputs[0].part<uint8_t>(expert), inputs[1].part<float>(expert),
            inputs[2].part<float>(expert), inputs[3].part<float>(expert)};
  }

  Error check(int64_t experts) const {
    for (int n = 0; n < 4; ++n) {
      if (inputs[n].present() && (inputs[n].rank < 1 || inputs[n].shape[0] != experts)) {
        return "Experts: each matrix must have as many experts as router";
      }
    }
    return (*this)[0].check();
  }
};

template <class Format>
struct Experts {
  const Call& call;
  const Attributes& options = call.attributes;
  const Tensor &x = call.inputs[0], &router = call.inputs[1], &residual = call.inputs[2];
  const int64_t rows = x.shape[0], width = x.shape[1], experts = router.shape[0];
  const int64_t inner = options.out_features;
  const Stack<Format> up = {call.inputs + 3,
                            {width, inner, options.activation, true, options.clamp}};
  const Stack<Format> down = {call.inputs + 7, {inner, width, kIdentity, false}};

  struct Row {
    const float* values;
    float norm;
  };

  struct Band {
    int64_t expert, first_slot, rows;
  };

  Error check() const {
    if (x.rank != 2 || width < 1) return "Experts: x must be [rows, width]";
    if (!router.has_shape(experts, width)) return "Experts: router must be [experts, width]";
    if (residual.present() && !residual.has_shape(rows, width)) {
      return "Experts: residual must be [rows, width]";
    }
    if (call.inputs[11].present() && !call.inputs[11].has_shape(experts)) {
      return "Experts: router_bias must be [experts]";
    }
    if (options.experts_per_token < 1 || options.experts_per_token > experts) {
      return "Experts: experts_per_token must be from 1 to the number of experts";
    }
    if (Error error = up.check(experts)) return error;
    return down.check(experts);
  }

  Error run() const {
    if (Error error = check()) return error;
    float* y = call.make_output(call.host, rows, width);
    if (rows == 0) return nullptr;
    const Routing routing{call};
    Scratch<float> gated(routing.count * inner), outputs(routing.count * width);
    if (!y || !gated.data || !outputs.data) return kOutOfMemory;
    if (Error error = routing.run()) return error;

    auto of_x = [&](int64_t slot) {
      int64_t row = routing.slots[slot].row;
      return Row{x.row(row), routing.norms[row]};
    };
    auto of_gated = [&](int64_t slot) { return Row{&gated[slot * inner], 1}; };
    if (Error error = multiply(routing, of_x, up, gated.data)) return error;
    if (Error error = multiply(routing, of_gated, down, outputs.data)) return error;
    call.for_each(rows, ceil_div(kValuesWorthATask, routing.per_row * width),
                  [&](int64_t row) { sum(routing, outputs.data, row, y); });
    return nullptr;
  }

  // Each slot's row times its expert's matrix. The panels of all experts are tasks of one loop.
  template <class RowOf>
  Error multiply(const Routing& routing, RowOf row_of, const Stack<Format>& stack, float* y) const {
    const Matrix<Format> shape = stack[0];
    Scratch<typename Format::Inputs> inputs(routing.count * shape.groups);
    Scratch<Band> bands(routing.count);
    if (!inputs.data || !bands.data) return kOutOfMemory;
    // An expert's inputs lie together, as [groups, its rows].
    auto inputs_of = [&](int64_t expert, int64_t slot) {
      return &inputs[routing.starts[expert] * (shape.groups - 1) + slot];
    };
    call.for_each(routing.count, ceil_div(kValuesWorthATask, shape.width), [&](int64_t slot) {
      int64_t expert = routing.slots[slot].expert;
      Row row = row_of(slot);
      stack[expert].prepare(row.values, {0, row.norm}, inputs_of(expert, slot),
                            routing.rows_of(expert));
    });

    int64_t count = 0;
    for (int64_t slot = 0; slot < routing.count; slot += bands[count++].rows) {
      int64_t expert = routing.slots[slot].expert, left = routing.starts[expert + 1] - slot;
      bands[count] = {expert, slot, lesser(left, shape.band_rows(routing.rows_of(expert)))};
    }
    // An expert's panel is small, so a task takes a few of them while the threads have enough.
    const int64_t run = clamped(count * shape.panels / (4 * call.enough_tasks()), 1, kMostPanels);
    const int64_t runs = ceil_div(shape.panels, run);
    call.parallel_for(count * runs, [&](int64_t task) {
      auto [expert, slot, band_rows] = bands[task / runs];
      const Matrix<Format> matrix = stack[expert];
      const int64_t first = task % runs * run, stride = routing.rows_of(expert);
      float* to = y + slot * shape.outputs;
      for (int64_t panel = first; panel < lesser(shape.panels, first + run); ++panel) {
        matrix.prefetch_columns(to, band_rows, panel);
        matrix.multiply(inputs_of(expert, slot), stride, band_rows, panel,
                        [&](PanelRow* sums, int64_t row, int64_t tile_rows) {
                          matrix.write(sums, tile_rows, panel, to + row * shape.outputs);
                        });
      }
    });
    return nullptr;
  }

  // In the order of the row's own choices, so that its bits do not depend on other rows.
  void sum(const Routing& routing, const float* outputs, int64_t row, float* y) const {
    const Choice* choices = &routing.choices[row * routing.per_row];
    for (int64_t at = 0; at < width; at += kLanes) {
      Floats total = {};
      for (int64_t n = 0; n < routing.per_row; ++n) {
        total += load_some(outputs + choices[n].slot * width + at, width - at) * choices[n].weight;
      }
      if (residual.present()) total += load_some(residual.row(row) + at, width - at);
      store_some(y + row * width + at, total, width - at);
    }
  }
};

}  // namespace

Error ISA::experts(const Call& call) {
  return with_format(call.attributes, [&]<class Format>() { return Experts<Format>{call}.run(); });
}
