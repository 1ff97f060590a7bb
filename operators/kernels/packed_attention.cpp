// PackedAttention: an encoder's attention, within each of several whole sequences, with no cache.
// packed_attention_inputs.h lists the inputs. The output is float [tokens, heads x head size].
//
// A task reads only its own sequence, so no bit depends on neighbours or threads.

#include "isa.h"
#include "packed_head.h"

namespace {

// A band is the queries of one task. Each band rounds the KV again, so it must not be small.
constexpr int64_t kLeastBandPages = 8, kTokensOfARotationTask = 64;

template <class Format, int Size>
Error attend_packed(const PackedInputs& in, float* y) {
  const int64_t group = in.heads / in.kv_heads, heads = in.sequences * in.kv_heads;
  const int64_t bands = ceil_div(in.call.enough_tasks(), heads);
  bool lacks_memory = false;
  in.call.parallel_for(heads * bands, [&](int64_t task) {
    const int64_t sequence = task / bands / in.kv_heads, kv_head = task / bands % in.kv_heads;
    const int64_t pages = ceil_div(in.starts[sequence + 1] - in.starts[sequence], kPageTokens);
    const int64_t band_pages = greater(kLeastBandPages, ceil_div(pages, bands));
    const int64_t first = task % bands * band_pages, end = lesser(pages, first + band_pages);
    if (first >= end) return;
    PackedHead<Format, Size> kv(in, sequence, kv_head);
    if (!kv.has_memory()) return __atomic_store_n(&lacks_memory, true, __ATOMIC_RELAXED);
    kv.write_pages();
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      for (int64_t page = first; page < end; ++page) kv.attend(head, page, y);
    }
  });
  return lacks_memory ? kOutOfMemory : nullptr;
}

}  // namespace

Error ISA::packed_attention(const Call& call) {
  PackedInputs in{call};
  if (Error error = in.read()) return error;
  if (in.options.bits != 8 && in.options.bits != 32) return "PackedAttention: bits must be 8 or 32";
  float* y = call.make_output(call.host, in.tokens, in.heads * in.head_size);
  if (in.tokens == 0) return nullptr;
  Scratch<Rotation> rotations(in.tokens * in.pair_vectors);
  if (!y || !rotations.data) return kOutOfMemory;
  call.for_each(in.pairs ? in.tokens : 0, kTokensOfARotationTask, [&](int64_t token) {
    in.find_rotations(token, &rotations[token * in.pair_vectors]);
  });
  in.rotations = rotations.data;
  if (in.options.bits == 32) return attend_packed<WideKv<float>, 0>(in, y);
  // With a constant size, a head stays in registers while it is rounded.
  if (in.head_size == 32) return attend_packed<Int8Kv, 32>(in, y);
  return in.head_size == 64 ? attend_packed<Int8Kv, 64>(in, y) : attend_packed<Int8Kv, 0>(in, y);
}
