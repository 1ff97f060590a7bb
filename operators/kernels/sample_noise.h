// The random numbers of Sample. They depend only on the seed, the position and the token's id.
//
// Each token has a waiting time from the exponential distribution. The token with the highest
// logit - temperature x ln(time) is then an exact draw from the softmax (the Gumbel-max trick).
// A draft model that uses the same times tends to draw the same token as the model.
//
// A span's shortest time is drawn first, and given to one of its tokens. The others wait longer by
// a time of their own, which leaves all times independent. So that one number bounds the scores of
// the whole span, and most spans need no more.
#pragma once

#include "sample_functions.h"
#include "sample_inputs.h"

namespace {
namespace sampling {

// Each bit of the result depends on every bit of `x`. The constants are those of MurmurHash3.
template <class Unsigned>
INLINE Unsigned scrambled(Unsigned x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

struct Noise {
  // These keep a span's two numbers apart from those of the tokens, whose ids are below 2^24.
  static constexpr uint32_t kSpanTimes = 1u << 30, kSpanLeaders = 1u << 31;

  uint32_t inner_key, outer_key;

  static Noise of(const DrawFields& draw) {
    uint32_t inner = scrambled(draw.seed_low + scrambled(draw.position));
    return {inner, scrambled(draw.seed_high + inner)};
  }

  // The shortest times of 16 neighbouring spans.
  Floats shortest_times(uint32_t first_span) const {
    return exponentials(Bits(kLaneIndex) + (kSpanTimes + first_span)) * (1.f / kSpan);
  }

  // The times of 16 neighbouring tokens, given the shortest time of their span.
  Floats times(uint32_t first_token, float shortest) const {
    uint32_t span = first_token / kSpan,
             leader = span * kSpan + hashed(kSpanLeaders + span) % kSpan;
    Bits tokens = Bits(kLaneIndex) + first_token;
    return shortest + (tokens == leader ? Floats{} : exponentials(tokens));
  }

  template <class Unsigned>
  INLINE Unsigned hashed(Unsigned counter) const {
    return scrambled(scrambled(counter ^ inner_key) + outer_key);
  }

  INLINE Floats exponentials(Bits counters) const {
    return -logarithm((to_floats(hashed(counters) >> 9) + 0.5f) * 0x1p-23f);
  }
};

}  // namespace sampling
}  // namespace
