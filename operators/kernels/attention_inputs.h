// The inputs of PagedAttention, and their checks.
//
//   qkv         float [tokens, (heads + 2 x kv_heads) x head size], sequence after sequence
//   pages       uint8 [pages, layers, kv_heads, bytes of a PageHead]; written in place
//   starts      int32 [sequences + 1]: where each sequence's tokens start in qkv
//   past        int32 [sequences]: how many tokens each has in its pages already
//   page_table  int32 [sequences, any]; entries behind a sliding window are not read
//   rotary      float [rotated pairs]: radians a position; optional
//   gains       float [heads + kv_heads, head size], for queries and keys; optional
#pragma once

#include "kv_formats.h"

namespace {

// With more channels, a sum of int16 x int8 products could overflow.
constexpr int64_t kMaxHeadSize = 512;

template <class Format>
struct AttentionInputs {
  const Call& call;
  const Attributes& options = call.attributes;
  const Tensor &qkv = call.inputs[0], &pages = call.inputs[1], &page_table = call.inputs[4];
  const Tensor &rotary = call.inputs[5], &gains = call.inputs[6];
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
    group = heads / kv_heads, head_size = width / (heads + 2 * kv_heads);
    channels = round_up(head_size, kLanes);
    if (width % (heads + 2 * kv_heads) || head_size > kMaxHeadSize) {
      return "PagedAttention: qkv must hold heads + 2 x kv_heads heads of at most 512 channels";
    }
    if (!pages.has_shape(pages.shape[0], pages.shape[1], kv_heads,
                         PageHead<Format>::bytes(channels))) {
      return "PagedAttention: pages must be [pages, layers, kv_heads, bytes of a head]";
    }
    if (options.layer < 0 || options.layer >= pages.shape[1]) {
      return "PagedAttention: layer must be one that pages has";
    }
    if (options.window < 0) return "PagedAttention: window must be positive, or 0 for none";
    if (rotary.present() && (rotary.rank != 1 || 2 * pairs > head_size)) {
      return "PagedAttention: rotary must be [at most half a head]";
    }
    if (gains.present() && !gains.has_shape(heads + kv_heads, head_size)) {
      return "PagedAttention: gains must be [heads + kv_heads, head size]";
    }
    return check_sequences();
  }

  Error check_sequences() const {
    if (page_table.rank != 2 || !call.inputs[2].has_shape(sequences + 1) ||
        !call.inputs[3].has_shape(sequences)) {
      return "PagedAttention: starts, past and page_table must describe the same sequences";
    }
    Error unordered = "PagedAttention: starts must rise from 0 to the number of tokens";
    if (starts[0] != 0 || starts[sequences] != tokens) return unordered;
    for (int64_t s = 0; s < sequences; ++s) {
      if (starts[s + 1] <= starts[s]) return unordered;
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

  int64_t page_id(int64_t sequence, int64_t index) const {
    return static_cast<const int32_t*>(page_table.data)[sequence * page_table.shape[1] + index];
  }

  PageHead<Format> page(int64_t sequence, int64_t index, int64_t kv_head) const {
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

  // One head of qkv, ready to be encoded. Queries and keys get their norm, gain and rotation.
  void read_head(int64_t token, int64_t head, const Rotation* rotations, Floats* to) const {
    const float* from = static_cast<const float*>(qkv.data) + token * qkv.shape[1];
    from += head * head_size;
    bool is_value = head >= heads + kv_heads;
    float norm = options.norm && !is_value ? inverse_rms(from, head_size, options.epsilon) : 1;
    for (int64_t at = 0; at < head_size; at += kLanes) {
      to[at / kLanes] = load_some(from + at, head_size - at) * norm;
      if (gains.present() && !is_value) {
        const float* gain = static_cast<const float*>(gains.data) + head * head_size;
        to[at / kLanes] *= load_some(gain + at, head_size - at);
      }
    }
    if (!is_value) rotate(reinterpret_cast<float*>(to), rotations);
    if constexpr (Format::kIsQuantized) hadamard_head(to, channels / kLanes);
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
