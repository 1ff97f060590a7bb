// Chooses each row's experts, and groups those choices by expert. It is all in float32, and has no
// fused multiply-add, so every instruction set makes the same choices.
#pragma once

#include "functions.h"

namespace {

constexpr int64_t kProductsWorthATask = 16384, kRowsOfAChoosingTask = 16;

struct Choice {
  int64_t expert;
  float weight;
  int64_t slot;  // Its place when all choices are sorted by expert.
};

struct Slot {
  int64_t row, expert;
};

struct Routing {
  const Call& call;
  const Attributes& options = call.attributes;
  const Tensor &x = call.inputs[0], &router = call.inputs[1];
  const int64_t rows = x.shape[0], width = x.shape[1], experts = router.shape[0];
  const int64_t per_row = options.experts_per_token, count = rows * per_row;

  Scratch<float> norms{rows}, scores{rows * experts};
  Scratch<Choice> choices{count};  // Row after row, each with its best expert first.
  Scratch<Slot> slots{count};
  Scratch<int64_t> starts{experts + 1};  // Each expert's first slot.

  Error run() const {
    if (!norms.data || !scores.data || !choices.data || !slots.data || !starts.data) {
      return kOutOfMemory;
    }
    call.for_each(rows * experts, ceil_div(kProductsWorthATask, width), [&](int64_t at) {
      scores[at] = dot(x.row(at / experts), router.row(at % experts), width);
    });
    call.for_each(rows, kRowsOfAChoosingTask, [&](int64_t row) { choose(row); });
    group();
    return nullptr;
  }

  int64_t rows_of(int64_t expert) const { return starts[expert + 1] - starts[expert]; }

  // An insertion sort, so a tie goes to the earlier expert, and NaN still gives valid ones.
  void choose(int64_t row) const {
    const float* score = &scores[row * experts];
    Choice* best = &choices[row * per_row];
    for (int64_t expert = 0; expert < experts; ++expert) {
      int64_t at = lesser(expert, per_row);
      for (; at > 0 && score[expert] > score[best[at - 1].expert]; --at) {
        if (at < per_row) best[at].expert = best[at - 1].expert;
      }
      if (at < per_row) best[at].expert = expert;
    }

    float norm = norms[row] = options.norm ? inverse_rms(x.row(row), width, options.epsilon) : 1;
    auto odds = [&](int64_t expert) {
      return exponential(splat((score[expert] - score[best->expert]) * norm))[0];
    };
    float total = 0;
    if (options.renormalize) {
      for (int64_t n = 0; n < per_row; ++n) total += odds(best[n].expert);
    } else {
      for (int64_t expert = 0; expert < experts; ++expert) total += odds(expert);
    }
    for (int64_t n = 0; n < per_row; ++n) best[n].weight = odds(best[n].expert) / total;
  }

  // A counting sort. `starts` first holds where each expert's slots end, and is counted down.
  void group() const {
    memset(starts.data, 0, (experts + 1) * sizeof(int64_t));
    for (int64_t n = 0; n < count; ++n) ++starts[choices[n].expert];
    for (int64_t expert = 0; expert < experts; ++expert) starts[expert + 1] += starts[expert];
    for (int64_t n = count; n--;) {
      Choice& choice = choices[n];
      choice.slot = --starts[choice.expert];
      slots[choice.slot] = {n / per_row, choice.expert};
    }
  }
};

}  // namespace
