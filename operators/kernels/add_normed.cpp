// AddNormed: y = (residual + norm(x) * gain + shift) * scale, for a norm that no matrix follows.
// It is an RMS norm, unless the attribute `norm` asks for a layer norm.
//
//   x         float [rows, width]
//   gain      float [width]
//   residual  float [rows, width]; optional
//   shift     float [width]; optional

#include "functions.h"
#include "isa.h"

Error ISA::add_normed(const Call& call) {
  constexpr int64_t kRowsOfATask = 16;
  const Tensor &x = call.inputs[0], &gain = call.inputs[1], &residual = call.inputs[2];
  const Tensor& shift = call.inputs[3];
  const int64_t kind = call.attributes.norm == kLayerNorm ? kLayerNorm : kRmsNorm;
  const int64_t rows = x.shape[0], width = x.shape[1];
  if (x.rank != 2 || width < 1) return "AddNormed: x must be [rows, width]";
  if (!gain.has_shape(width)) return "AddNormed: gain must be [width]";
  if (residual.present() && !residual.has_shape(rows, width)) {
    return "AddNormed: residual must be [rows, width]";
  }
  if (shift.present() && !shift.has_shape(width)) return "AddNormed: shift must be [width]";
  float* y = call.make_output(call.host, rows, width);
  if (rows > 0 && !y) return kOutOfMemory;

  call.for_each(rows, kRowsOfATask, [&](int64_t row) {
    RowNorm norm = row_norm(kind, x.row(row), width, call.attributes.epsilon);
    for (int64_t at = 0, left = width; left > 0; at += kLanes, left -= kLanes) {
      Floats gains = load_some(static_cast<const float*>(gain.data) + at, left);
      Floats sum = (load_some(x.row(row) + at, left) - norm.mean) * norm.factor * gains;
      if (shift.present()) sum += load_some(shift.row(0) + at, left);
      if (residual.present()) sum += load_some(residual.row(row) + at, left);
      store_some(y + row * width + at, sum * call.attributes.scale, left);
    }
  });
  return nullptr;
}
