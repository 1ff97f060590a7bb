// Linear: y = activation(norm(x) W + bias) + residual, with each row on its own.
//
//   x          float [rows, width]
//   weights, bias, scales, transform: see matrix.h
//   residual   float [rows, outputs] or [rows, 1]; optional
//   row_adapters, table, weights: see adapters.h; optional
//   bounds     float [2]: the least and the most of what the activation gets; optional

#include "adapters.h"
#include "isa.h"
#include "matrix.h"

namespace {

constexpr int64_t kInputsWorthATask = 4096, kMostRowsToSplit = 16;

template <class Format>
struct Linear {
  const Call& call;
  const Attributes& options = call.attributes;
  const Tensor &x = call.inputs[0], &residual = call.inputs[5], &bounds = call.inputs[9];
  const int64_t rows = x.shape[0], width = x.shape[1], outputs = options.out_features;
  const Matrix<Format> matrix = {
      {width, outputs, options.activation, options.gated != 0, options.clamp, options.soft_cap},
      call.inputs[1],
      call.inputs[2],
      call.inputs[3],
      call.inputs[4]};
  const Adapters adapters = {call, matrix.panels};

  Error check() const {
    if (x.rank != 2 || width < 1) return "Linear: x must be [rows, width]";
    if (Error error = matrix.check()) return error;
    if (residual.present() && !residual.has_shape(rows, outputs) && !residual.has_shape(rows, 1)) {
      return "Linear: residual must be [rows, outputs] or [rows, 1]";
    }
    if (bounds.present() && !bounds.has_shape(2)) return "Linear: bounds must be [2]";
    if (options.norm == kLayerNorm && call.inputs[6].present()) {
      return "Linear: adapters must not follow a layer norm";
    }
    return nullptr;
  }

  void keep_in_bounds(PanelRow* sums, int64_t count) const {
    const Floats least = splat(bounds.row(0)[0]), most = splat(bounds.row(0)[1]);
    for (int64_t r = 0; r < count; ++r) {
      for (Floats& sum : sums[r]) sum = minimum(most, maximum(least, sum));
    }
  }

  Error run() const {
    if (Error error = check()) return error;
    int64_t rank_vectors = 0;
    if (call.inputs[6].present()) {
      if (Error error = adapters.check(rank_vectors)) return error;
    }
    if (rank_vectors == 0) return multiply(nullptr, 0);
    Scratch<Floats> reduced(rows * rank_vectors);
    if (!reduced.data) return kOutOfMemory;
    adapters.reduce(reduced.data, rank_vectors);
    return multiply(reduced.data, rank_vectors);
  }

  // `reduced` is null if no row has an update.
  Error multiply(const Floats* reduced, int64_t rank_vectors) const {
    float* y = call.make_output(call.host, rows, outputs);
    if (rows == 0) return nullptr;
    Scratch<typename Format::Inputs> inputs(matrix.groups * rows);
    if (!y || !inputs.data) return kOutOfMemory;

    call.for_each(rows, ceil_div(kInputsWorthATask, width), [&](int64_t row) {
      RowNorm norm = row_norm(options.norm, x.row(row), width, options.epsilon);
      matrix.prepare(x.row(row), norm, &inputs[row], rows);
    });
    auto finish = [&](PanelRow* sums, int64_t first, int64_t count, int64_t panel) {
      if (reduced) adapters.expand(reduced, rank_vectors, first, count, panel, sums);
      if (bounds.present()) keep_in_bounds(sums, count);
      matrix.write(sums, count, panel, y + first * outputs,
                   residual.present() ? residual.row(first) : nullptr, residual.shape[1]);
    };
    int64_t panels = matrix.panels;
    if (rows <= kMostRowsToSplit && panels < 2 * call.threads && matrix.groups > 1) {
      return multiply_by_groups(inputs.data, finish);
    }
    int64_t band_rows = matrix.band_rows(rows, ceil_div(call.enough_tasks(), panels));
    call.parallel_for(ceil_div(rows, band_rows) * panels, [&](int64_t task) {
      int64_t first = task / panels * band_rows, panel = task % panels;
      int64_t count = lesser(band_rows, rows - first);
      matrix.prefetch_columns(y + first * outputs, count, panel);
      if (residual.shape[1] == outputs) matrix.prefetch_columns(residual.row(first), count, panel);
      matrix.multiply(&inputs[first], rows, count, panel,
                      [&](PanelRow* sums, int64_t row, int64_t tile_rows) {
                        finish(sums, first + row, tile_rows, panel);
                      });
    });
    return nullptr;
  }

  // For few rows on many threads, each group of a panel is a task. Their terms are then added in
  // the usual order, so the bits are the same.
  template <class Finish>
  Error multiply_by_groups(const typename Format::Inputs* inputs, Finish finish) const {
    const int64_t groups = matrix.groups;
    Scratch<PanelRow> terms(matrix.panels * groups * rows);
    if (!terms.data) return kOutOfMemory;
    call.parallel_for(matrix.panels * groups, [&](int64_t task) {
      int64_t panel = task / groups, group = task % groups;
      memset(&terms[task * rows], 0, rows * sizeof(PanelRow));
      matrix.add_group(inputs + group * rows, rows, panel, group, &terms[task * rows]);
    });
    int64_t run = ceil_div(kValuesWorthATask, groups * rows * kPanelColumns);
    call.for_each(matrix.panels, run, [&](int64_t panel) {
      PanelRow sums[kMostRowsToSplit];
      matrix.fill_with_bias(sums, rows, panel);
      for (int64_t at = 0; at < groups * rows; ++at) {
        const PanelRow& term = terms[panel * groups * rows + at];
        UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[at % rows][v] += term[v];
      }
      finish(sums, 0, rows, panel);
    });
    return nullptr;
  }
};

}  // namespace

Error ISA::linear(const Call& call) {
  return with_format(call.attributes, [&]<class Format>() { return Linear<Format>{call}.run(); });
}
