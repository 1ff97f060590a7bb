// Takes large means out of the keys before they are rounded, and adds their share of each score
// back in float. A key bias in the hundreds, as Qwen2 has, would otherwise use up all of the bits.
//
// The rotary embedding turns a mean with its key. Here that turn is made in two steps, to the start
// of the key's page and then to its place in the page, so that a segment needs few sines. What is
// subtracted is what is added back, so the rounding of the two angles cancels. For that reason
// the mean may turn by the key's place in the pages, even where rotary_positions turn the key.
#pragma once

#include "attention_inputs.h"

namespace {

template <class Format>
class KeyMeans {
 public:
  explicit KeyMeans(const AttentionInputs<Format>& inputs) : inputs(inputs) {
    for (int64_t pair = 0; in_page.data && pair < pairs; ++pair) {
      in_page[pair] = rotation_by(to_floats(Bits(kLaneIndex)) * frequencies[pair]);
    }
  }

  bool has_memory() const { return queries.data && in_page.data; }

  // `values` is a query after its rotation.
  void keep_query(int64_t query, const Floats* values) const {
    if (pairs) memcpy(&queries[query * 2 * pairs], values, 2 * pairs * sizeof(float));
  }

  // `key` has had its rotation.
  void subtract(int64_t kv_head, int64_t position, Floats* key) const {
    if (!means.present()) return;
    float mean[kMaxHeadSize];
    memcpy(mean, means.row(kv_head), inputs.head_size * sizeof(float));
    Rotation rotations[kMaxHeadSize / 2 / kLanes];
    inputs.find_rotations(position % kPageTokens, rotations);
    inputs.rotate(mean, rotations);
    inputs.find_rotations(position - position % kPageTokens, rotations);
    inputs.rotate(mean, rotations);
    for (int64_t at = 0; at < inputs.head_size; at += kLanes) {
      key[at / kLanes] -= load_some(mean + at, inputs.head_size - at);
    }
  }

  // Adds to the scores of `rows` queries for `pages` pages, the first of which is at position
  // `start`. The scores have yet to be multiplied by `query_scales`. A channel that does not rotate
  // is left out, because it adds the same to every score of a query, which a softmax ignores.
  void add_scores(int64_t kv_head, int64_t first_query, int64_t rows, const float* query_scales,
                  int64_t start, int64_t pages, Floats (*scores)[kLanes]) const {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      float mean_a = means.row(kv_head)[pair], mean_b = means.row(kv_head)[pairs + pair];
      if (mean_a == 0 && mean_b == 0) continue;
      Floats page_starts = to_floats(Bits(kLaneIndex * kPageTokens + int32_t(start)));
      Rotation to_page = rotation_by(page_starts * frequencies[pair]), to_token = in_page[pair];
      for (int64_t r = 0, query = first_query; r < rows; ++r, ++query) {
        float a = queries[query * 2 * pairs + pair], b = queries[(query * 2 + 1) * pairs + pair];
        float scale = inputs.options.scale / query_scales[query];
        float along = (a * mean_a + b * mean_b) * scale, across = (b * mean_a - a * mean_b) * scale;
        float of_cos[kLanes], of_sin[kLanes];  // For each page.
        store(of_cos, along * to_page.cos + across * to_page.sin);
        store(of_sin, across * to_page.cos - along * to_page.sin);
        for (int64_t i = 0; i < pages; ++i) {
          scores[r][i] += of_cos[i] * to_token.cos + of_sin[i] * to_token.sin;
        }
      }
    }
  }

 private:
  const AttentionInputs<Format>& inputs;
  const Tensor& means = inputs.key_means;
  const float* frequencies = static_cast<const float*>(inputs.rotary.data);
  const int64_t pairs = means.present() ? inputs.pairs : 0;
  Scratch<float> queries{inputs.tokens * inputs.heads * 2 * pairs};
  Scratch<Rotation> in_page{pairs};  // For each pair, with a lane for each token of a page.
};

}  // namespace
