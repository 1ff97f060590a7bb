// AddNormed: y = residual + norm(x) * gain, for models with an RMS norm after each branch.
//
//   x         float [rows, width]
//   gain      float [width]
//   residual  float [rows, width]

#include "functions.h"
#include "isa.h"

Error ISA::add_normed(const Call& call) {
  constexpr int64_t kRowsOfATask = 16;
  const Tensor &x = call.inputs[0], &gain = call.inputs[1], &residual = call.inputs[2];
  const int64_t rows = x.shape[0], width = x.shape[1];
  if (x.rank != 2 || width < 1) return "AddNormed: x must be [rows, width]";
  if (!gain.has_shape(width)) return "AddNormed: gain must be [width]";
  if (!residual.has_shape(rows, width)) return "AddNormed: residual must be [rows, width]";
  float* y = call.make_output(call.host, rows, width);
  if (rows > 0 && !y) return kOutOfMemory;

  call.for_each(rows, kRowsOfATask, [&](int64_t row) {
    float norm = inverse_rms(x.row(row), width, call.attributes.epsilon);
    for (int64_t at = 0, left = width; left > 0; at += kLanes, left -= kLanes) {
      Floats normed = load_some(x.row(row) + at, left) * norm;
      Floats gains = load_some(static_cast<const float*>(gain.data) + at, left);
      store_some(y + row * width + at, load_some(residual.row(row) + at, left) + normed * gains,
                 left);
    }
  });
  return nullptr;
}
