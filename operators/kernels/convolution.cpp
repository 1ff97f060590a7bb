// ShortConvolution: y = C * conv(B * x), as in LFM2. recurrent_inputs.h lists the inputs.
// `projected` holds B, C and x, and a state holds nothing but the convolution's inputs.

#include "isa.h"
#include "recurrent_inputs.h"

Error ISA::convolution(const Call& call) {
  constexpr int64_t kTokensOfATask = 8;
  const RecurrentInputs in{call};
  const int64_t width = in.channels;
  if (Error error = in.check_taps()) return error;
  if (!in.projected.has_shape(in.tokens, 3 * width)) {
    return "ShortConvolution: projected must be [tokens, 3 x channels]";
  }
  if (Error error = in.check_states(in.kept * width)) return error;
  float* y = call.make_output(call.host, in.tokens, width);
  if (in.tokens > 0 && !y) return kOutOfMemory;

  auto gated = [&](const float* row, int64_t at) {
    return load_some(row + at, width - at) * load_some(row + 2 * width + at, width - at);
  };
  call.for_each(in.tokens, kTokensOfATask, [&](int64_t token) {
    in.convolve(token, gated, [&](int64_t at, Floats sums) {
      Floats gate = load_some(in.projected.row(token) + width + at, width - at);
      store_some(y + token * width + at, sums * gate, width - at);
    });
  });
  return nullptr;
}
