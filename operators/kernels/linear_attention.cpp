// LinearAttention: the gated delta net, or without `delta_rule` Mamba-2. Each value head keeps a
// matrix S of [key size, value size]. With step = softplus(a + step bias), each token multiplies S
// by exp(-rate x step), and then adds k d' to it:
//
//   delta net  d = sigmoid(b) (v - S'k)   y = norm(S'q) silu(z)
//   Mamba-2    d = step x v               y = norm((S'q + skip x v) silu(z))
//
// The delta net's norm covers one value head, and Mamba's all that share a key head.
//
// recurrent_inputs.h lists the first inputs. A row of `projected` holds q, k and v, which pass the
// convolution and SiLU, then z and a, and for the delta net b. The delta net gives q and k a length
// of 1, and divides q by the root of its size. There is one more input:
//
//   constants  float [3, heads]: each value head's rate, step bias and skip
//
// Prefill and decode both go token by token, and S is stored as it is. So the end of a chunk
// changes no bit. In a state, each S is [vectors of a value head][key size][16 columns].

#include "isa.h"
#include "recurrent_inputs.h"

namespace {

constexpr int64_t kMaxKeySize = 256;
// The columns of S are independent. A task takes so many vectors of them, which stay in the L1
// cache for all of a sequence's tokens.
constexpr int kVectorsOfATask = 2;
// A smaller decay counts as 0, since it would fill S with subnormal numbers, which are slow.
constexpr float kLeastDecay = 1e-12f;

// What a pass over S does beside its update.
enum Pass {
  kPlain,
  kRecallsNext,  // It sums S'k for the next token, in the order of `recall`.
  kLast,         // It writes S to memory, and prefetches the next task's columns.
};

struct LinearAttention : RecurrentInputs {
  const Tensor& constants = call.inputs[7];
  const int64_t heads = options.heads, key_heads = options.kv_heads, key_size = options.key_size;
  const bool is_delta = options.delta_rule != 0;
  int64_t keys_width = 0, values_width = 0, value_size = 0, vectors = 0;
  float* convolved = nullptr;  // [tokens, channels]: q, k and v.
  float* gates = nullptr;      // [tokens, 2, heads]: the decay, and the factor of d.
  float* y = nullptr;

  Error read() {
    if (Error error = check_taps()) return error;
    if (key_heads < 1 || heads < key_heads || heads > channels || heads % key_heads) {
      return "LinearAttention: heads must be a multiple of kv_heads, and fit in taps";
    }
    if (key_size < 1 || key_size > kMaxKeySize) {
      return "LinearAttention: key_size must be from 1 to 256";
    }
    keys_width = key_heads * key_size, values_width = channels - 2 * keys_width;
    if (values_width < 1 || values_width % heads) {
      return "LinearAttention: taps must have channels for the queries, keys and values";
    }
    value_size = values_width / heads, vectors = ceil_div(value_size, kLanes);
    if (!projected.has_shape(tokens, channels + values_width + (is_delta ? 2 : 1) * heads)) {
      return "LinearAttention: projected must hold q, k, v, z, a, and with delta_rule b";
    }
    if (!constants.has_shape(3, heads)) return "LinearAttention: constants must be [3, heads]";
    if (uintptr_t(states.data) % 16) return "LinearAttention: states must be aligned to 16 bytes";
    return check_states(matrix_offset(heads, 0));
  }

  // Where a vector of one head's columns begins in a state, in floats.
  int64_t matrix_offset(int64_t head, int64_t vector) const {
    return round_up(kept * channels, kLanes) + (head * vectors + vector) * key_size * kLanes;
  }

  Error run() {
    y = call.make_output(call.host, tokens, values_width);
    if (tokens == 0) return nullptr;
    Scratch<float> convolved_memory(tokens * channels), gates_memory(tokens * 2 * heads);
    convolved = convolved_memory.data, gates = gates_memory.data;
    if (!y || !convolved || !gates) return kOutOfMemory;

    call.parallel_for(tokens, [&](int64_t token) { prepare(token); });
    int64_t parts = ceil_div(vectors, kVectorsOfATask);
    call.parallel_for(sequences * heads * parts, [&](int64_t task) {
      int64_t sequence = task / parts / heads, head = task / parts % heads;
      int64_t first = task % parts * kVectorsOfATask;
      in_vectors(0, lesser(kVectorsOfATask, vectors - first),
                 [&]<int Vectors>(int64_t v) { scan<Vectors>(sequence, head, first + v); });
      finish_streaming();
    });
    call.parallel_for(tokens, [&](int64_t token) { finish(token); });
    return nullptr;
  }

  // Computes all that a token needs and that does not depend on S.
  void prepare(int64_t token) const {
    float* qkv = convolved + token * channels;
    convolve(
        token, [&](const float* row, int64_t at) { return load_some(row + at, channels - at); },
        [&](int64_t at, Floats x) { store_some(qkv + at, activate(x, kSilu), channels - at); });
    for (int64_t head = 0; is_delta && head < 2 * key_heads; ++head) {
      float* x = qkv + head * key_size;
      float squares = (dot(x, x, key_size) + 1e-6f) * (head < key_heads ? key_size : 1);
      multiply_row(x, key_size, 1 / __builtin_sqrtf(squares));
    }
    const float* a = projected.row(token) + channels + values_width;
    for (int64_t at = 0, left = heads; left > 0; at += kLanes, left -= kLanes) {
      Floats step = softplus(load_some(a + at, left) + load_some(constants.row(1) + at, left));
      Floats decay = exponential(-load_some(constants.row(0) + at, left) * step);
      Floats factor = is_delta ? sigmoid(load_some(a + heads + at, left)) : step;
      store_some(gates + 2 * token * heads + at, decay < kLeastDecay ? Floats{} : decay, left);
      store_some(gates + (2 * token + 1) * heads + at, factor, left);
    }
  }

  // Takes some vectors of one head's columns through a sequence's tokens.
  template <int Vectors>
  void scan(int64_t sequence, int64_t head, int64_t vector) const {
    alignas(64) float local[Vectors * kMaxKeySize * kLanes];
    const int64_t offset = matrix_offset(head, vector), end = starts[sequence + 1];
    const float* from = before[sequence] >= 0 ? state(before[sequence]) + offset : local;
    if (from == local) memset(local, 0, Vectors * key_size * sizeof(Floats));
    const float* query =
        convolved + starts[sequence] * channels + head / (heads / key_heads) * key_size;
    const float skip = constants.row(2)[head];

    Floats recalled[Vectors] = {};  // S'k, for the token at hand.
    if (is_delta) recall(from, query + keys_width, recalled);
    for (int64_t t = starts[sequence]; t < end; ++t, query += channels) {
      const float decay = gates[2 * t * heads + head], factor = gates[(2 * t + 1) * heads + head];
      const int64_t column = head * value_size + vector * kLanes;
      const int64_t left = value_size - vector * kLanes;
      Floats d[Vectors], out[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const float* values = convolved + t * channels + 2 * keys_width + column + v * kLanes;
        Floats value = load_some(values, left - v * kLanes);
        d[v] = (value - recalled[v] * decay) * factor, out[v] = value * skip;
      }
      float* to = after[t] >= 0 ? state(after[t]) + offset : local;
      if (t + 1 == end && to != local) {
        update<Vectors, kLast>(from, to, query, decay, d, out, recalled);
      } else if (t + 1 < end && is_delta) {
        update<Vectors, kRecallsNext>(from, to, query, decay, d, out, recalled);
      } else {
        update<Vectors, kPlain>(from, to, query, decay, d, out, recalled);
      }
      from = to;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        store_some(y + t * values_width + column + v * kLanes, out[v], left - v * kLanes);
      }
    }
  }

  template <int Vectors>
  INLINE void recall(const float* matrix, const float* key, Floats (&sums)[Vectors]) const {
    for (int64_t i = 0, size = key_size; i < size; ++i) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[v] += load<Floats>(matrix + (v * size + i) * kLanes) * key[i];
      }
    }
  }

  // One pass over S updates it, and adds S'q to `out`.
  template <int Vectors, Pass Kind>
  INLINE void update(const float* from, float* to, const float* query, float decay,
                     const Floats (&d)[Vectors], Floats (&out)[Vectors],
                     Floats (&recalled)[Vectors]) const {
    const float *key = query + keys_width, *next_key = Kind == kRecallsNext ? key + channels : key;
    UNROLL for (Floats& sum : recalled) sum = Floats{};
    for (int64_t i = 0, size = key_size; i < size; ++i) {
      const float q = query[i], k = key[i], next_k = next_key[i];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Floats s = load<Floats>(from + (v * size + i) * kLanes) * decay + d[v] * k;
        if constexpr (Kind == kLast) {
          store_streaming(to + (v * size + i) * kLanes, s);
          __builtin_prefetch(from + ((kVectorsOfATask + v) * size + i) * kLanes, 0, 2);
        } else {
          store(to + (v * size + i) * kLanes, s);
        }
        out[v] += s * q;
        if constexpr (Kind == kRecallsNext) recalled[v] += s * next_k;
      }
    }
  }

  // Applies the gate and the norm to a token's output.
  void finish(int64_t token) const {
    float* out = y + token * values_width;
    const float* z = projected.row(token) + channels;
    auto gate = [&] {
      for (int64_t at = 0, left = values_width; left > 0; at += kLanes, left -= kLanes) {
        Floats gated = load_some(out + at, left) * activate(load_some(z + at, left), kSilu);
        store_some(out + at, gated, left);
      }
    };
    if (!is_delta) gate();
    const int64_t size = is_delta ? value_size : values_width / key_heads;
    for (float* part = out; part < out + values_width; part += size) {
      multiply_row(part, size, inverse_rms(part, size, options.epsilon));
    }
    if (is_delta) gate();
  }
};

}  // namespace

Error ISA::linear_attention(const Call& call) {
  LinearAttention op{{call}};
  if (Error error = op.read()) return error;
  return op.run();
}
