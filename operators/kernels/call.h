// One run of an operator, in terms that know nothing of ONNX Runtime.
#pragma once

#include <stdint.h>
#include <stdlib.h>

#define INLINE inline __attribute__((always_inline))

using Error = const char*;  // Null is success.

// Its methods are INLINE: the linker would keep one instruction set's copy of each, for every CPU.
struct Tensor {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  int rank = -1;  // -1 if an optional input is left out.
  int64_t shape[kMaxRank] = {};

  INLINE bool present() const { return rank >= 0; }

  template <class... Sizes>
  INLINE bool has_shape(Sizes... sizes) const {
    int axis = 0;
    return rank == sizeof...(sizes) && ((shape[axis++] == sizes) && ...);
  }

  // Of a float matrix.
  INLINE const float* row(int64_t index) const {
    return static_cast<const float*>(data) + index * shape[1];
  }

  // One entry along the first axis, in a tensor of T.
  template <class T>
  INLINE Tensor part(int64_t index) const {
    if (!present()) return {};
    for (int axis = 1; axis < rank && axis < kMaxRank; ++axis) index *= shape[axis];
    return {static_cast<T*>(data) + index, rank - 1, {shape[1], shape[2], shape[3]}};
  }
};

enum Activation : int64_t { kIdentity, kSilu, kGelu, kGeluTanh, kRelu, kSigmoid, kClampedSwiglu };
enum Norm : int64_t { kNoNorm, kRmsNorm, kLayerNorm };

// An attribute that a node leaves out is 0.
struct Attributes {
  int64_t bits;   // Of a weight, or of a KV value. 32 is float.
  int64_t norm;   // The Norm of a row, or whether each query and key head gets an RMS norm.
  int64_t gated;  // Whether a Linear's or an attention's result is multiplied by a gate.
  // Linear and Experts
  int64_t out_features, activation, mxfp4, experts_per_token, renormalize, sigmoid_scores;
  // The operators that read other tokens
  int64_t layer, heads, kv_heads, window, shares_kv, value_norm, scale_period, key_size, delta_rule;
  int64_t causal;
  float epsilon, scale;
  float clamp;     // The bound of kClampedSwiglu.
  float soft_cap;  // If it is not 0, a Linear's y becomes soft_cap x tanh(y / soft_cap).
};

struct Call {
  static constexpr int kMaxInputs = 14;

  Attributes attributes;
  Tensor inputs[kMaxInputs];
  void* host;
  float* (*make_output)(void* host, int64_t rows, int64_t columns);  // Null if that fails.
  void (*run_tasks)(void* host, void (*task)(void*, size_t), size_t count, void* state);
  int64_t threads = 1;  // How many run the tasks. It decides how work is cut, and never a bit.

  // With several tasks for each thread, none waits long for the last one.
  INLINE int64_t enough_tasks() const { return 4 * threads; }

  template <class Task>
  void parallel_for(int64_t count, Task task) const {
    auto run = [](void* state, size_t index) { (*static_cast<Task*>(state))(index); };
    if (count == 1) task(0);
    if (count > 1) run_tasks(host, run, count, &task);
  }

  // Calls `body` for each index below `count`, with `run` neighbouring ones in a task.
  template <class Body>
  void for_each(int64_t count, int64_t run, Body body) const {
    parallel_for((count + run - 1) / run, [&](int64_t task) {
      for (int64_t at = task * run; at < count && at < (task + 1) * run; ++at) body(at);
    });
  }
};

using Kernel = Error (*)(const Call&);

inline constexpr Error kOutOfMemory = "out of memory";

// Each instruction set compiles its own copy of these, which the linker must not merge.
namespace {

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t clamped(int64_t a, int64_t least, int64_t most) {
  return lesser(greater(a, least), most);
}
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Uninitialized memory for one call, aligned to a cache line.
template <class T>
struct Scratch {
  T* const data;

  explicit Scratch(int64_t count)
      : data(static_cast<T*>(aligned_alloc(64, round_up(count * sizeof(T) + 1, 64)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(data); }
  T& operator[](int64_t index) const { return data[index]; }
};

}  // namespace
