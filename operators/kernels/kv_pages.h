// How a page stores one KV head.
#pragma once

#include "functions.h"

namespace {

constexpr int kPageTokens = kLanes;
constexpr int kSegmentPages = kLanes, kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int64_t kMaxHeadSize = 512;

// The 16 tokens of one head in one page: a scale for each key and each value, the keys as
// [channels / kPack][tokens][kPack], and the values as [tokens / kPack][channels][kPack].
// So both of attention's products read whole vectors, as a matrix product does.
template <class Value>
struct PageHead {
  // A lane holds this many values along the axis that is summed over.
  static constexpr int kPack = sizeof(Value) == 1 ? 4 : 1;

  uint8_t* data;
  int64_t channels;

  static constexpr int64_t bytes(int64_t channels) {
    return 2 * kPageTokens * (sizeof(float) + channels * sizeof(Value));
  }
  uint8_t* key_scales() const { return data; }
  uint8_t* value_scales() const { return data + sizeof(Floats); }
  Value* keys() const { return reinterpret_cast<Value*>(data + 2 * sizeof(Floats)); }
  Value* values() const { return keys() + kPageTokens * channels; }

  void write_key(int token, const Value* key, float scale) const {
    store(key_scales() + token * sizeof(float), scale);
    Value* to = keys() + token * kPack;
    for (int64_t c = 0, end = channels; c < end; c += kPack) {
      memcpy(to + c * kPageTokens, key + c, kPack * sizeof(Value));
    }
  }

  void write_value(int token, const Value* value, float scale) const {
    store(value_scales() + token * sizeof(float), scale);
    Value* to = values() + token / kPack * kPack * channels + token % kPack;
    for (int64_t c = 0, end = channels; c < end; ++c) store(to + c * kPack, value[c]);
  }

  // The same in whole vectors, for a page that began as zeros and that only this thread writes.
  INLINE void write_value_over_zeros(int token, const Value* value, float scale) const {
    if constexpr (kPack == 1) return write_value(token, value, scale);
    store(value_scales() + token * sizeof(float), scale);
    Value* to = values() + token / kPack * kPack * channels;
    for (int64_t c = 0; c < channels; c += kLanes) {
      Bits widened = Bits(__builtin_convertvector(load<Bytes16>(value + c), Ints)) & 0xff;
      store(to + c * kPack, load<Bits>(to + c * kPack) | widened << token % kPack * 8);
    }
  }
};

// The pages of one segment that some query of a tile sees.
template <class Value>
struct Span {
  PageHead<Value> pages[kSegmentPages];
  int64_t count = 0, start = 0, end = 0;  // `start` and `end` are positions.

  // Pages lie anywhere, so the hardware cannot guess them. These fetch 16 channels of a page's
  // keys or values, so that the next span arrives evenly while this one is multiplied.
  INLINE void prefetch_keys(int64_t page, int64_t channel) const {
    if (page >= count) return;
    if (channel == 0) prefetch(pages[page].key_scales(), 2 * sizeof(Floats));
    prefetch(pages[page].keys() + channel * kPageTokens, kLanes * kPageTokens * sizeof(Value));
  }
  INLINE void prefetch_values(int64_t page, int64_t channel) const {
    if (page >= count) return;
    prefetch(pages[page].values() + channel * kPageTokens, kLanes * kPageTokens * sizeof(Value));
  }

 private:
  static INLINE void prefetch(const void* from, int bytes) {
    UNROLL for (int at = 0; at < bytes; at += 64) {
      __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
    }
  }
};

}  // namespace
