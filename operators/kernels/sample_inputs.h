// The inputs of Sample, and a draw's logits after its biases, penalties and mask.
//
//   logits   float [rows, vocabulary]
//   draws    int32 [draws, 10]; see DrawFields
//   options  float [draws, 6]; see DrawOptions
//   edits    float [edits, 4]; see Edit. Each draw's run of them has rising token ids
//   masks    uint8 [masks, 32 x spans]: a bit for each token, lowest bit first
//
// A span is 256 neighbouring tokens. The logits are never written, and never copied as a whole.
#pragma once

#include "functions.h"

namespace {
namespace sampling {

constexpr int64_t kSpan = 256, kSpanMaskBytes = kSpan / 8;
constexpr int64_t kMostTokens = 1 << 24;  // A float holds each id up to this exactly.
constexpr float kInfinity = __builtin_inff(), kLowest = -__FLT_MAX__;

struct DrawFields {
  int32_t row;  // Of the logits. Several draws may read the same one.
  uint32_t seed_low, seed_high, position;
  int32_t top_k;  // 0 is off.
  int32_t mask;   // The tokens that are allowed, or -1 for all.
  // -1, or the first of two neighbouring masks. All tokens of the first are raised by the same
  // amount, so that their best equals the best of the second.
  int32_t raised;
  int32_t first_edit, end_edit;
  int32_t wants_confidence;
};

struct DrawOptions {
  float temperature;  // 0 is greedy.
  float top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
};

struct Edit {
  float token, bias;
  float is_seen;  // If it is not 0, the repetition penalty applies.
  float count;    // For the presence and frequency penalties.
};

inline Error check(const Call& call) {
  const Tensor &logits = call.inputs[0], &draws = call.inputs[1], &options = call.inputs[2];
  const Tensor &edits = call.inputs[3], &masks = call.inputs[4];
  const int64_t count = draws.shape[0], vocabulary = logits.shape[1];
  if (logits.rank != 2 || vocabulary < 1 || vocabulary > kMostTokens) {
    return "Sample: logits must be [rows, vocabulary], with 1 to 2^24 tokens";
  }
  if (!draws.has_shape(count, 10)) return "Sample: draws must be [draws, 10]";
  if (!options.has_shape(count, 6)) return "Sample: options must be [draws, 6]";
  if (!edits.has_shape(edits.shape[0], 4)) return "Sample: edits must be [edits, 4]";
  if (!masks.has_shape(masks.shape[0], ceil_div(vocabulary, kSpan) * kSpanMaskBytes)) {
    return "Sample: masks must be [masks, 32 bytes for each 256 tokens]";
  }
  for (int64_t index = 0; index < count; ++index) {
    const DrawFields& draw = static_cast<const DrawFields*>(draws.data)[index];
    if (draw.row < 0 || draw.row >= logits.shape[0]) return "Sample: a row must be in the logits";
    if (draw.mask >= masks.shape[0] || (draw.raised >= 0 && draw.raised >= masks.shape[0] - 1)) {
      return "Sample: a mask must be one of the masks";
    }
    if (draw.first_edit < 0 || draw.end_edit < draw.first_edit || draw.end_edit > edits.shape[0]) {
      return "Sample: a run of edits must be in the edits";
    }
    float previous = -1;
    for (int64_t at = draw.first_edit; at < draw.end_edit; ++at) {
      float token = static_cast<const Edit*>(edits.data)[at].token;
      if (!(token >= previous + 1)) return "Sample: the tokens of edits must rise from 0";
      previous = token;
    }
  }
  return nullptr;
}

// Each lane of `chosen` if its bit is set in the two bytes at `bits`, and otherwise of `other`.
INLINE Floats where_set(const uint8_t* bits, Floats chosen, Floats other) {
  const Ints lane_bits = (Ints{} + 1) << kLaneIndex;
  return ((int32_t(load<uint16_t>(bits)) + Ints{}) & lane_bits) == lane_bits ? chosen : other;
}

struct EditedLogits {
  const float* row;
  int64_t vocabulary;
  DrawOptions options;
  const Edit* edits;
  const int32_t* edit_starts;    // Where those of each span start, and where the last span's end.
  const uint8_t *mask, *raised;  // Each may be null.
  float raise;

  // The values of one span, in the row itself or in `buffer`. A forbidden token's is -infinity.
  const float* read(int64_t span, float (&buffer)[kSpan]) const {
    const int64_t start = span * kSpan, filled = lesser(kSpan, vocabulary - start);
    const float* values = row + start;
    const Edit *edit = edits + edit_starts[span], *end = edits + edit_starts[span + 1];
    if (filled < kSpan) {
      for (int64_t at = 0; at < kSpan; ++at) buffer[at] = at < filled ? values[at] : -kInfinity;
      values = buffer;
    } else if (edit < end) {
      UNROLL for (int at = 0; at < kSpan; at += kLanes)
          store(buffer + at, load<Floats>(values + at));
      values = buffer;
    }
    for (; edit < end; ++edit) apply(*edit, buffer[int64_t(edit->token) - start]);
    if (raised) {
      for (int at = 0; at < kSpan; at += kLanes) {
        Floats x = load<Floats>(values + at);
        store(buffer + at, where_set(raised + (start + at) / 8, x + raise, x));
      }
      values = buffer;
    }
    if (!mask) return values;
    const uint8_t* bits = mask + span * kSpanMaskBytes;
    UNROLL for (int at = 0; at < kSpan; at += kLanes, bits += 2) {
      store(buffer + at, where_set(bits, load<Floats>(values + at), splat(-kInfinity)));
    }
    return buffer;
  }

  // For a loop over all spans. It lets a later span arrive from memory while this one is worked on.
  void prefetch_after(int64_t span) const {
    const int64_t start = (span + 2) * kSpan;
    if (start + kSpan > vocabulary) return;
    UNROLL for (int at = 0; at < kSpan; at += kLanes) __builtin_prefetch(row + start + at);
  }

  // The span's highest value. NaN counts as +infinity, so that broken logits are noticed.
  float peak(int64_t span) const {
    float buffer[kSpan];
    prefetch_after(span);
    const float* values = read(span, buffer);
    Floats peaks = splat(-kInfinity);
    UNROLL for (int at = 0; at < kSpan; at += kLanes) {
      peaks = maximum(peaks, minimum(load<Floats>(values + at), splat(kInfinity)));
    }
    return lane_maximum(peaks);
  }

  // The highest value that the tokens of another mask have.
  float peak_of(const uint8_t* tokens) const {
    EditedLogits part = *this;
    part.mask = tokens, part.raised = nullptr;
    float best = -kInfinity;
    for (int64_t span = 0; span * kSpan < vocabulary; ++span) {
      if (float own = part.peak(span); own > best) best = own;
    }
    return best;
  }

  void apply(const Edit& edit, float& value) const {
    const float penalty = options.repetition_penalty;
    value += edit.bias;
    const float factors[] = {1 / penalty, penalty};  // A branch on the sign would be mispredicted.
    if (edit.is_seen != 0) value *= factors[value < 0];
    if (edit.count > 0) value -= options.presence_penalty + options.frequency_penalty * edit.count;
  }
};

// `edit_starts` has room for one more than the spans.
inline EditedLogits edited_logits(const Call& call, int64_t index, int32_t* edit_starts) {
  const DrawFields& draw = static_cast<const DrawFields*>(call.inputs[1].data)[index];
  const Edit* edits = static_cast<const Edit*>(call.inputs[3].data);
  const int64_t vocabulary = call.inputs[0].shape[1], spans = ceil_div(vocabulary, kSpan);
  memset(edit_starts, 0, (spans + 1) * sizeof *edit_starts);
  // Edits beyond the vocabulary are left out, since a draft model's may be padded less.
  for (int64_t at = draw.first_edit; at < draw.end_edit && edits[at].token < vocabulary; ++at) {
    ++edit_starts[int64_t(edits[at].token) / kSpan + 1];
  }
  for (int64_t span = 0; span < spans; ++span) edit_starts[span + 1] += edit_starts[span];
  auto mask = [&](int64_t number) {
    const Tensor& masks = call.inputs[4];
    return number < 0 ? nullptr : static_cast<const uint8_t*>(masks.data) + number * masks.shape[1];
  };
  EditedLogits logits = {call.inputs[0].row(draw.row),
                         vocabulary,
                         static_cast<const DrawOptions*>(call.inputs[2].data)[index],
                         edits + draw.first_edit,
                         edit_starts,
                         mask(draw.mask),
                         mask(draw.raised),
                         0};
  if (logits.raised) {
    float gap = logits.peak_of(mask(draw.raised + 1)) - logits.peak_of(logits.raised);
    logits.raise = gap > -kInfinity && gap < kInfinity ? gap : 0;
  }
  return logits;
}

}  // namespace sampling
}  // namespace
