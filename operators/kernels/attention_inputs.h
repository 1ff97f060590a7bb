// The inputs of PagedAttention, and their checks.
//
//   qkv         float [tokens, (heads + 2 x kv_heads) x head size], sequence after sequence
//   pages       uint8 [pages, layers, kv_heads, bytes of a PageHead]; written in place
//   starts      int32 [sequences + 1]: where each sequence's tokens start in qkv
//   past        int32 [sequences]: how many tokens each has in its pages already
//   page_table  int32 [sequences, any]; entries behind a sliding window are not read
//   rotary      float [rotated pairs]: radians a position; optional
//   gains       float [heads + kv_heads, head size], for queries and keys; optional
//   key_means   float [kv_heads, head size], after the gains and before the rotation; optional
//   value_transform  float [2, kv_heads, head size]: the values' mean, and their gain; optional
//   sinks       float [heads]: a further logit in each softmax, which has no value; optional
//   position_scales  float [any]: a query's factor, by its position / scale_period; optional
//   rotary_positions int32 [tokens, axes]: they replace the positions in the rotation; optional
//   rotary_axes      int32 [rotated pairs]: the axis by which each pair turns; with those
//   last_visible     int32 [tokens]: a query also sees later tokens, up to this one; optional
//
// key_means and value_transform change only how the KV is rounded, and are undone before the
// output. With sinks, a key's mean must be 0 in the channels that do not rotate.
//
// With the attribute shares_kv, qkv has no keys and values, since an earlier layer has written the
// pages. With `gated`, it ends with a gate for each output, whose sigmoid multiplies that output.
#pragma once

#include "kv_formats.h"

namespace {

// A softmax over some positions, not yet divided by its sum.
struct Softmax {
  float peak, sum;
};

template <class Format>
struct AttentionInputs {
  using Page = PageHead<typename Format::Value>;

  const Call& call;
  const Attributes& options = call.attributes;
  const Tensor &qkv = call.inputs[0], &pages = call.inputs[1], &page_table = call.inputs[4];
  const Tensor &rotary = call.inputs[5], &gains = call.inputs[6];
  const Tensor &key_means = call.inputs[7], &value_transform = call.inputs[8];
  const Tensor &sinks = call.inputs[9], &position_scales = call.inputs[10];
  const Tensor &rotary_positions = call.inputs[11], &rotary_axes = call.inputs[12];
  const Tensor& visible_ends = call.inputs[13];
  const int32_t* starts = static_cast<const int32_t*>(call.inputs[2].data);
  const int32_t* past = static_cast<const int32_t*>(call.inputs[3].data);
  const int64_t tokens = qkv.shape[0], sequences = page_table.shape[0];
  const int64_t heads = options.heads, kv_heads = options.kv_heads;
  const int64_t pairs = rotary.present() ? rotary.shape[0] : 0;
  int64_t group = 0;      // Query heads for each KV head.
  int64_t head_size = 0;  // In qkv and the output,
  int64_t channels = 0;   // and padded to whole vectors.

  Error read() {
    if (qkv.rank != 2) return "PagedAttention: qkv must be [tokens, width]";
    int64_t width = qkv.shape[1];
    if (kv_heads < 1 || heads < kv_heads || heads > width || heads % kv_heads) {
      return "PagedAttention: heads must be a multiple of kv_heads, and fit in qkv";
    }
    int64_t all_heads = (options.gated ? 2 : 1) * heads + (options.shares_kv ? 0 : 2 * kv_heads);
    group = heads / kv_heads, head_size = width / all_heads;
    channels = round_up(head_size, kLanes);
    if (width % all_heads || head_size > kMaxHeadSize) {
      return "PagedAttention: qkv must hold heads + 2 x kv_heads heads of at most 512 channels";
    }
    if (!pages.has_shape(pages.shape[0], pages.shape[1], kv_heads, Page::bytes(channels))) {
      return "PagedAttention: pages must be [pages, layers, kv_heads, bytes of a head]";
    }
    if (options.layer < 0 || options.layer >= pages.shape[1]) {
      return "PagedAttention: layer must be one that pages has";
    }
    if (!(options.scale > 0)) return "PagedAttention: scale must be positive";
    if (options.window < 0) return "PagedAttention: window must be positive, or 0 for none";
    if (rotary.present() && (rotary.rank != 1 || 2 * pairs > head_size)) {
      return "PagedAttention: rotary must be [at most half a head]";
    }
    if (gains.present() && !gains.has_shape(heads + kv_heads, head_size)) {
      return "PagedAttention: gains must be [heads + kv_heads, head size]";
    }
    if (key_means.present() && !key_means.has_shape(kv_heads, head_size)) {
      return "PagedAttention: key_means must be [kv_heads, head size]";
    }
    if (value_transform.present() && !value_transform.has_shape(2, kv_heads, head_size)) {
      return "PagedAttention: value_transform must be [2, kv_heads, head size]";
    }
    if (sinks.present() && !sinks.has_shape(heads)) return "PagedAttention: sinks must be [heads]";
    if (position_scales.present() &&
        (position_scales.rank != 1 || position_scales.shape[0] < 1 || options.scale_period < 1)) {
      return "PagedAttention: position_scales must be [1 or more], with a positive scale_period";
    }
    if (Error error = check_axes()) return error;
    if (Error error = check_sequences()) return error;
    return check_last_visible();
  }

  Error check_axes() const {
    if (!rotary_positions.present() && !rotary_axes.present()) return nullptr;
    const int64_t axes = rotary_positions.shape[1];
    if (!rotary_positions.has_shape(tokens, axes) || !rotary_axes.has_shape(pairs)) {
      return "PagedAttention: rotary_positions must be [tokens, axes], with rotary_axes [pairs]";
    }
    for (int64_t pair = 0; pair < pairs; ++pair) {
      if (integer(rotary_axes, pair) < 0 || integer(rotary_axes, pair) >= axes) {
        return "PagedAttention: rotary_axes must name axes that rotary_positions has";
      }
    }
    return nullptr;
  }

  Error check_last_visible() const {
    if (!visible_ends.present()) return nullptr;
    if (!visible_ends.has_shape(tokens)) return "PagedAttention: last_visible must be [tokens]";
    for (int64_t s = 0; s < sequences; ++s) {
      for (int64_t n = 0; n < new_tokens(s); ++n) {
        int64_t last = last_visible(s, n) - past[s];
        if (last < n || last >= new_tokens(s)) {
          return "PagedAttention: last_visible must be a token's own position, or a later new one";
        }
      }
    }
    return nullptr;
  }

  static int32_t integer(const Tensor& tensor, int64_t index) {
    return static_cast<const int32_t*>(tensor.data)[index];
  }

  Error check_sequences() const {
    if (page_table.rank != 2 || !call.inputs[2].has_shape(sequences + 1) ||
        !call.inputs[3].has_shape(sequences)) {
      return "PagedAttention: starts, past and page_table must describe the same sequences";
    }
    Error unordered = "PagedAttention: starts must rise from 0 to the number of tokens";
    if (starts[0] != 0 || starts[sequences] != tokens) return unordered;
    for (int64_t s = 0; s < sequences; ++s) {
      if (starts[s + 1] < starts[s]) return unordered;
      int64_t length = past[s] + new_tokens(s);
      if (past[s] < 0 || length > lesser(page_table.shape[1] * kPageTokens, INT32_MAX / 2)) {
        return "PagedAttention: past and the new tokens must fit in page_table";
      }
      for (int64_t i = first_visible(past[s]) / kPageTokens; i * kPageTokens < length; ++i) {
        if (page_id(s, i) < 0 || page_id(s, i) >= pages.shape[0]) {
          return "PagedAttention: page_table names a page that pages does not have";
        }
      }
    }
    return nullptr;
  }

  int64_t new_tokens(int64_t sequence) const {
    return int64_t(starts[sequence + 1]) - starts[sequence];
  }

  int64_t first_visible(int64_t position) const {
    return options.window ? greater(0, position + 1 - options.window) : 0;
  }

  // For a sequence's new token number `n`.
  int64_t last_visible(int64_t sequence, int64_t n) const {
    return visible_ends.present() ? integer(visible_ends, starts[sequence] + n)
                                  : past[sequence] + n;
  }

  int64_t page_id(int64_t sequence, int64_t index) const {
    return integer(page_table, sequence * page_table.shape[1] + index);
  }

  // True if both sequences had the same pages for the whole segment before this step. Behind a
  // sliding window a table's entries mean nothing, so such layers share none.
  bool share_segment(int64_t one, int64_t other, int64_t segment) const {
    if (options.window || (segment + 1) * kSegmentTokens > lesser(past[one], past[other])) {
      return false;
    }
    auto* ids = static_cast<const int32_t*>(page_table.data) + segment * kSegmentPages;
    const int64_t width = page_table.shape[1];
    return memcmp(ids + one * width, ids + other * width, kSegmentPages * sizeof *ids) == 0;
  }

  Page page(int64_t sequence, int64_t index, int64_t kv_head) const {
    int64_t head = (page_id(sequence, index) * pages.shape[1] + options.layer) * kv_heads + kv_head;
    return {static_cast<uint8_t*>(pages.data) + head * pages.shape[3], channels};
  }

  // Each angle is rounded to float32, as in transformers.
  void find_rotations(int64_t position, Rotation* rotations) const {
    for (int64_t at = 0; at < pairs; at += kLanes) {
      Floats frequencies = load_some(static_cast<const float*>(rotary.data) + at, pairs - at);
      rotations[at / kLanes] = rotation_by(frequencies * float(position));
    }
  }

  void find_token_rotations(int64_t token, int64_t position, Rotation* rotations) const {
    if (!rotary_positions.present()) return find_rotations(position, rotations);
    for (int64_t at = 0, first = token * rotary_positions.shape[1]; at < pairs; at += kLanes) {
      Floats frequencies = load_some(static_cast<const float*>(rotary.data) + at, pairs - at);
      float positions[kLanes] = {};
      for (int64_t lane = 0; lane < lesser(kLanes, pairs - at); ++lane) {
        positions[lane] = integer(rotary_positions, first + integer(rotary_axes, at + lane));
      }
      rotations[at / kLanes] = rotation_by(frequencies * load<Floats>(positions));
    }
  }

  // A query or key head of qkv, with its norm, gain and rotation.
  void read_head(int64_t token, int64_t head, const Rotation* rotations, Floats* to) const {
    const float* from = qkv.row(token) + head * head_size;
    float norm = options.norm ? inverse_rms(from, head_size, options.epsilon) : 1;
    for (int64_t at = 0; at < head_size; at += kLanes) {
      to[at / kLanes] = load_some(from + at, head_size - at) * norm;
      if (gains.present()) to[at / kLanes] *= load_some(gains.row(head) + at, head_size - at);
    }
    rotate(reinterpret_cast<float*>(to), rotations);
  }

  void scale_query(int64_t position, Floats* query) const {
    if (!position_scales.present()) return;
    int64_t index = lesser(position / options.scale_period, position_scales.shape[0] - 1);
    for (int64_t v = 0; v < channels / kLanes; ++v) query[v] *= position_scales.row(0)[index];
  }

  void read_value(int64_t token, int64_t kv_head, Floats* to) const {
    const float* from = qkv.row(token) + (heads + kv_heads + kv_head) * head_size;
    float norm = options.value_norm ? inverse_rms(from, head_size, options.epsilon) : 1;
    for (int64_t at = 0; at < head_size; at += kLanes) {
      Floats value = load_some(from + at, head_size - at) * norm;
      if (value_transform.present()) {
        value = (value - value_mean(kv_head, at)) * value_gain(kv_head, at);
      }
      to[at / kLanes] = value;
    }
  }

  // Spreads the outliers of a head that is to be rounded, in place.
  Floats* spread(Floats* head) const {
    if constexpr (Format::kIsQuantized) hadamard_head(head, channels / kLanes);
    return head;
  }

  // Turns a weighted sum of stored values, which it overwrites, into one head of the output.
  void write_output(int64_t token, int64_t head, Floats* sums, Softmax softmax, float* y) const {
    spread(sums);
    float scale = hadamard_scale() / softmax.sum, share = 1;
    if (sinks.present()) {
      share =
          softmax.sum / (softmax.sum + exponential(splat(sinks.row(0)[head] - softmax.peak))[0]);
    }
    const float* gates = qkv.row(token + 1) - (heads - head) * head_size;
    for (int64_t at = 0, left = head_size; left > 0; at += kLanes, left -= kLanes) {
      Floats value = sums[at / kLanes] * scale;
      if (value_transform.present()) {
        value = value / value_gain(head / group, at) + value_mean(head / group, at);
      }
      if (options.gated) value *= sigmoid(load_some(gates + at, left));
      store_some(y + (token * heads + head) * head_size + at, value * share, left);
    }
  }

  Floats value_mean(int64_t kv_head, int64_t at) const { return transform_row(kv_head, at); }
  Floats value_gain(int64_t kv_head, int64_t at) const {
    return transform_row(kv_heads + kv_head, at);
  }
  Floats transform_row(int64_t row, int64_t at) const {
    const float* from = static_cast<const float*>(value_transform.data) + row * head_size;
    return load_some(from + at, head_size - at);
  }

  void rotate(float* head, const Rotation* rotations) const {
    for (int64_t at = 0, left = pairs; left > 0; at += kLanes, left -= kLanes) {
      Floats cos = rotations[at / kLanes].cos, sin = rotations[at / kLanes].sin;
      Floats a = load_some(head + at, left), b = load_some(head + pairs + at, left);
      store_some(head + at, a * cos - b * sin, left);
      store_some(head + pairs + at, b * cos + a * sin, left);
    }
  }

  // Two Hadamard transforms multiply by their size, which this undoes.
  float hadamard_scale() const {
    return Format::kIsQuantized ? 1.f / (kLanes * head_block(channels / kLanes)) : 1;
  }
};

}  // namespace
