// The inputs that the recurrent operators share, their checks, and their causal convolution.
//
//   projected  float [tokens, any], sequence after sequence
//   states     uint8 [states, layers, bytes of a state]; written in place
//   starts     int32 [sequences + 1]: where each sequence's tokens start
//   before     int32 [sequences]: the state that each goes on from, or -1 at its first token
//   after      int32 [tokens]: where to write the state after each token, or -1
//   taps       float [taps, channels], oldest first; each channel is convolved by itself
//   bias       float [channels]; optional
//
// A state begins with the convolution's inputs for the last taps - 1 tokens, oldest first.
// No state that is read may be written, so a step can be cut back or run again.
#pragma once

#include "functions.h"

namespace {

struct RecurrentInputs {
  const Call& call;
  const Attributes& options = call.attributes;
  const Tensor &projected = call.inputs[0], &states = call.inputs[1];
  const Tensor &taps = call.inputs[5], &bias = call.inputs[6];
  const int32_t* starts = static_cast<const int32_t*>(call.inputs[2].data);
  const int32_t* before = static_cast<const int32_t*>(call.inputs[3].data);
  const int32_t* after = static_cast<const int32_t*>(call.inputs[4].data);
  const int64_t tokens = projected.shape[0], sequences = call.inputs[3].shape[0];
  const int64_t kept = taps.shape[0] - 1, channels = taps.shape[1];

  Error check_taps() const {
    if (taps.rank != 2 || kept < 1 || channels < 1) return "taps must be [2 or more, channels]";
    return bias.present() && !bias.has_shape(channels) ? "bias must be [channels]" : nullptr;
  }

  Error check_states(int64_t state_floats) const {
    if (!states.has_shape(states.shape[0], states.shape[1], state_floats * int(sizeof(float)))) {
      return "states must be [states, layers, bytes of a state]";
    }
    if (options.layer < 0 || options.layer >= states.shape[1]) {
      return "layer must be one that states has";
    }
    if (!call.inputs[2].has_shape(sequences + 1) || !call.inputs[3].has_shape(sequences) ||
        !call.inputs[4].has_shape(tokens)) {
      return "starts, before and after must describe the same sequences";
    }
    Error unordered = "starts must rise from 0 to the number of tokens";
    Error unknown = "before and after must name states that states has, or -1";
    if (starts[0] != 0 || starts[sequences] != tokens) return unordered;
    for (int64_t s = 0; s < sequences; ++s) {
      if (starts[s + 1] <= starts[s]) return unordered;
      if (before[s] < -1 || before[s] >= states.shape[0]) return unknown;
    }
    for (int64_t t = 0; t < tokens; ++t) {
      if (after[t] < -1 || after[t] >= states.shape[0]) return unknown;
      for (int64_t s = 0; after[t] >= 0 && s < sequences; ++s) {
        if (after[t] == before[s]) return "after names a state that is read";
      }
      for (int64_t other = 0; after[t] >= 0 && other < t; ++other) {
        if (after[t] == after[other]) return "after names a state twice";
      }
    }
    return nullptr;
  }

  float* state(int64_t id) const {
    int64_t offset = (id * states.shape[1] + options.layer) * states.shape[2];
    return reinterpret_cast<float*>(static_cast<uint8_t*>(states.data) + offset);
  }

  // Convolves one token, and saves its part of the state if that is wanted. `input(row, at)` gives
  // a vector of channels from a row of `projected`, and `output(at, sums)` takes one.
  template <class Input, class Output>
  void convolve(int64_t token, Input input, Output output) const {
    int64_t sequence = 0;
    while (token >= starts[sequence + 1]) ++sequence;
    const int64_t first = starts[sequence];
    const float* earlier = before[sequence] >= 0 ? state(before[sequence]) : nullptr;
    float* saved = after[token] >= 0 ? state(after[token]) : nullptr;
    for (int64_t at = 0, left = channels; left > 0; at += kLanes, left -= kLanes) {
      Floats sums = {};
      if (bias.present()) sums = load_some(static_cast<const float*>(bias.data) + at, left);
      for (int64_t tap = 0, t = token - kept; tap <= kept; ++tap, ++t) {
        Floats values = {};
        if (t >= first) {
          values = input(projected.row(t), at);
        } else if (earlier) {
          values = load_some(earlier + (kept + t - first) * channels + at, left);
        }
        sums += values * load_some(taps.row(tap) + at, left);
        if (saved && tap > 0) store_some(saved + (tap - 1) * channels + at, values, left);
      }
      output(at, sums);
    }
  }
};

}  // namespace
