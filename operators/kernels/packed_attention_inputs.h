// The inputs of PackedAttention, and their checks.
//
//   qkv        float [tokens, (heads + 2 x kv_heads) x head size], sequence after sequence
//   starts     int32 [sequences + 1]: where each sequence's tokens start in qkv
//   positions  int32 [tokens, axes]; only with rotary
//   rotary     float [axes, rotated pairs]: radians for each position on an axis; optional
//   gains      float [heads + kv_heads, head size], for queries and keys; optional
//   value_transform  float [2, kv_heads, head size]: the values' mean, and their gain; optional
//   relative_bias    float [heads, 2 x reach + 1]: what is added to a score, by the key's distance
//                    from the query, from -reach to reach; optional
//
// value_transform changes only how the values are rounded, and is undone before the output.
// A token sees those that are less than `window` away, and with `causal` none after itself.
#pragma once

#include "kv_formats.h"

namespace {

struct PackedInputs {
  const Call& call;
  const Attributes& options = call.attributes;
  const Tensor &qkv = call.inputs[0], &positions = call.inputs[2], &rotary = call.inputs[3];
  const Tensor &gains = call.inputs[4], &value_transform = call.inputs[5];
  const Tensor& relative_bias = call.inputs[6];
  const int32_t* starts = static_cast<const int32_t*>(call.inputs[1].data);
  const int64_t tokens = qkv.shape[0], sequences = call.inputs[1].shape[0] - 1;
  const int64_t heads = options.heads, kv_heads = options.kv_heads;
  const int64_t pairs = rotary.shape[1], pair_vectors = ceil_div(pairs, kLanes);
  const int64_t reach = relative_bias.shape[1] / 2;
  int64_t head_size = 0;
  const Rotation* rotations = nullptr;  // [tokens, pair_vectors]

  Error read() {
    if (qkv.rank != 2) return "PackedAttention: qkv must be [tokens, width]";
    if (kv_heads < 1 || heads < kv_heads || heads > qkv.shape[1] || heads % kv_heads) {
      return "PackedAttention: heads must be a multiple of kv_heads, and fit in qkv";
    }
    head_size = qkv.shape[1] / (heads + 2 * kv_heads);
    if (qkv.shape[1] % (heads + 2 * kv_heads) || head_size > kMaxHeadSize) {
      return "PackedAttention: qkv must hold heads + 2 x kv_heads heads of at most 512 channels";
    }
    if (!(options.scale > 0)) return "PackedAttention: scale must be positive";
    if (options.window < 0) return "PackedAttention: window must be positive, or 0 for none";
    if (rotary.present() && (rotary.rank != 2 || 2 * pairs > head_size)) {
      return "PackedAttention: rotary must be [axes, at most half a head]";
    }
    if (rotary.present() && !positions.has_shape(tokens, rotary.shape[0])) {
      return "PackedAttention: positions must be [tokens, axes of rotary]";
    }
    if (gains.present() && !gains.has_shape(heads + kv_heads, head_size)) {
      return "PackedAttention: gains must be [heads + kv_heads, head size]";
    }
    if (value_transform.present() && !value_transform.has_shape(2, kv_heads, head_size)) {
      return "PackedAttention: value_transform must be [2, kv_heads, head size]";
    }
    if (relative_bias.present() && !relative_bias.has_shape(heads, 2 * reach + 1)) {
      return "PackedAttention: relative_bias must be [heads, 2 x reach + 1]";
    }
    return check_sequences();
  }

  Error check_sequences() const {
    Error unordered = "PackedAttention: starts must rise from 0 to the number of tokens";
    if (call.inputs[1].rank != 1 || sequences < 0) return unordered;
    if (starts[0] != 0 || starts[sequences] != tokens) return unordered;
    for (int64_t s = 0; s < sequences; ++s) {
      if (starts[s + 1] < starts[s]) return unordered;
      if (relative_bias.present() && starts[s + 1] - starts[s] > reach + 1) {
        return "PackedAttention: relative_bias must reach across the longest sequence";
      }
    }
    return nullptr;
  }

  // Each angle is rounded to float32, as in transformers.
  void find_rotations(int64_t token, Rotation* to) const {
    const int64_t axes = rotary.shape[0];
    for (int64_t at = 0; at < pairs; at += kLanes) {
      Floats angles = {};
      for (int64_t axis = 0; axis < axes; ++axis) {
        float position = static_cast<const int32_t*>(positions.data)[token * axes + axis];
        angles += load_some(rotary.row(axis) + at, pairs - at) * position;
      }
      to[at / kLanes] = rotation_by(angles);
    }
  }

  void rotate(int64_t token, Floats* vectors) const {
    float* head = reinterpret_cast<float*>(vectors);
    const Rotation* by = rotations + token * pair_vectors;
    for (int64_t at = 0, left = pairs; left > 0; at += kLanes, left -= kLanes, ++by) {
      Floats a = load_some(head + at, left), b = load_some(head + pairs + at, left);
      store_some(head + at, a * by->cos - b * by->sin, left);
      store_some(head + pairs + at, b * by->cos + a * by->sin, left);
    }
  }
};

}  // namespace
