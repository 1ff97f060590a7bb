// Chooses each row's experts, and groups those choices by expert. It is all in float32, and has no
// fused multiply-add, so every instruction set makes the same choices.
//
// An expert's score is a softmax of the router's logits plus its bias. With `sigmoid_scores` it is
// the sigmoid of its logit, and the bias counts only for the choice. The weights are the scores of
// the chosen experts, which `renormalize` divides by their sum.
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
  const Tensor &x = call.inputs[0], &router = call.inputs[1], &router_bias = call.inputs[11];
  const int64_t rows = x.shape[0], width = x.shape[1], experts = router.shape[0];
  const int64_t per_row = options.experts_per_token, count = rows * per_row;

  Scratch<float> norms{rows}, logits{rows * experts}, ranks{rows * experts};
  Scratch<Choice> choices{count};  // Row after row, each with its best expert first.
  Scratch<Slot> slots{count};
  Scratch<int64_t> starts{experts + 1};  // Each expert's first slot.

  Error run() const {
    if (!norms.data || !logits.data || !ranks.data || !choices.data || !slots.data ||
        !starts.data) {
      return kOutOfMemory;
    }
    call.for_each(rows * experts, ceil_div(kProductsWorthATask, width), [&](int64_t at) {
      logits[at] = dot(x.row(at / experts), router.row(at % experts), width);
    });
    call.for_each(rows, kRowsOfAChoosingTask, [&](int64_t row) { choose(row); });
    group();
    return nullptr;
  }

  int64_t rows_of(int64_t expert) const { return starts[expert + 1] - starts[expert]; }

  void choose(int64_t row) const {
    float *logit = &logits[row * experts], *rank = &ranks[row * experts];
    norms[row] = options.norm ? inverse_rms(x.row(row), width, options.epsilon) : 1;
    multiply_row(logit, experts, norms[row]);
    for (int64_t at = 0, left = experts; left > 0; at += kLanes, left -= kLanes) {
      Floats values = load_some(logit + at, left);
      if (options.sigmoid_scores) values = sigmoid(values);
      if (router_bias.present()) values += load_some(router_bias.row(0) + at, left);
      store_some(rank + at, values, left);
    }
    Choice* best = &choices[row * per_row];
    find_best(rank, best);

    auto score = [&](int64_t expert) {
      if (options.sigmoid_scores) return sigmoid(splat(logit[expert]))[0];
      return exponential(splat(rank[expert] - rank[best->expert]))[0];
    };
    float total = 0;
    if (options.renormalize) {
      for (int64_t n = 0; n < per_row; ++n) total += score(best[n].expert);
      if (options.sigmoid_scores) total += 1e-6f;  // As in LFM2, since all scores may be near 0.
    } else if (options.sigmoid_scores) {
      total = 1;
    } else {
      for (int64_t expert = 0; expert < experts; ++expert) total += score(expert);
    }
    for (int64_t n = 0; n < per_row; ++n) best[n].weight = score(best[n].expert) / total;
  }

  // An insertion sort, so a tie goes to the earlier expert, and NaN still gives valid ones.
  void find_best(const float* rank, Choice* best) const {
    for (int64_t expert = 0; expert < experts; ++expert) {
      int64_t at = lesser(expert, per_row);
      for (; at > 0 && rank[expert] > rank[best[at - 1].expert]; --at) {
        if (at < per_row) best[at].expert = best[at - 1].expert;
      }
      if (at < per_row) best[at].expert = expert;
    }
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
