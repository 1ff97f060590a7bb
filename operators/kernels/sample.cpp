// Sample: chooses a token for each draw, by Hugging Face's rules and in their order.
//
// sample_inputs.h lists the inputs. The output is float [draws, 2]:
//   the token       -1 if the allowed logits have a NaN, or if their highest is not finite
//   its confidence  the token's share of the softmax of the scores with their noise, which tells
//                   how likely a similar model is to draw the same; 0 unless it was asked for
//
// One pass over the logits finds each span's peak. All that follows reads only the spans whose
// peak can matter. Top-k, top-p and min-p each become a least logit, so nothing is sorted.

#include "isa.h"
#include "sample_noise.h"

namespace {
namespace sampling {

constexpr int64_t kSpansOfATask = 128;
constexpr int64_t kSpansWorthThreads = 768;  // Fewer are read before a thread would have woken.
constexpr float kNegligibleNats = 32;        // Tokens this far below the best have no weight.
constexpr float kRivalsWithin = 6;           // Scores further behind do not lower a confidence.

template <class Task>
void run_all(const Call& call, bool on_threads, int64_t count, Task task) {
  if (on_threads) return call.parallel_for(count, task);
  for (int64_t index = 0; index < count; ++index) task(index);
}

INLINE const float* without_lower(float least, const float* values, float (&buffer)[kSpan]) {
  for (int at = 0; at < kSpan; at += kLanes) {
    Floats x = load<Floats>(values + at);
    store(buffer + at, x >= least ? x : splat(-kInfinity));
  }
  return buffer;
}

struct Weights {
  double all, above;
};

struct Winner {
  int64_t token;
  float logit, score;
};

struct Draw {
  const Call& call;
  const DrawFields& fields;
  const EditedLogits& logits;
  const int64_t spans;
  // These three have a value for each span, in whole vectors. A bound is its highest possible
  // score.
  float *const peaks, *const shortest_times, *const bounds;
  Weights* const task_weights;
  const bool has_threads;  // No other draw is using them.
  const float temperature = logits.options.temperature;
  const float inverse_temperature = 1 / (temperature > 1e-30f ? temperature : 1e-30f);
  const Noise noise = Noise::of(fields);
  float best = -kInfinity, least = kLowest;  // Only tokens from `least` up may be chosen.
  int64_t best_span = 0;

  void choose(float* output) {
    output[0] = -1, output[1] = 0;
    for (int64_t span = 0; span < spans; ++span) {
      if (peaks[span] > best) best = peaks[span], best_span = span;
    }
    if (best == kInfinity || best == -kInfinity) return;
    for (int64_t span = spans; span % kLanes; ++span) peaks[span] = -kInfinity;
    for (int64_t span = 0; span < spans; span += kLanes) {
      Floats times = temperature > 0 ? noise.shortest_times(span) : splat(1);
      store(shortest_times + span, times);
      store(bounds + span, scores(load<Floats>(peaks + span), times));
    }
    Winner winner = temperature > 0 ? sample() : race();
    output[0] = winner.token;
    if (fields.wants_confidence) output[1] = confidence(winner);
  }

  Winner sample() {
    const float top_p = logits.options.top_p, min_p = logits.options.min_p;
    if (fields.top_k > 0 && fields.top_k < logits.vocabulary) least = least_of_top(fields.top_k);
    const float least_counted = least;  // Top-p is a share of what top-k has left.
    if (min_p >= __FLT_MIN__ && min_p <= 1) {
      float bound = best + temperature * logarithm(splat(min_p))[0];
      if (bound > least) least = bound;
    }
    for (;;) {
      Winner winner = race();
      if (!(top_p > 0 && top_p < 1) || winner.logit == best) return winner;
      if (is_in_nucleus(winner.logit, least_counted)) return winner;
      // The noise stays, so the next winner is the best of the better tokens. On average, each
      // round halves the weight that is left.
      least = value_of(rank_of(winner.logit) + 1);
    }
  }

  // True if the better tokens have less than top_p of all weight. Bounds on the weights mostly
  // settle that, so it goes from the cheapest bounds to the exact sums.
  bool is_in_nucleus(float logit, float least_counted) const {
    const double top_p = logits.options.top_p, odds = top_p / (1 - top_p);
    const Weights near = weigh<true>(logit, kInfinity, least_counted, logit);
    auto is_surely_in = [&](double far) {
      return near.above * kRoughError < odds * (near.all - near.above + far);
    };
    auto is_surely_out = [&](double far) {
      return near.above > odds * (near.all - near.above + far) * kRoughError;
    };
    Floats sums = {};  // Of the peaks of the spans that have no better token.
    for (int64_t span = 0; span < spans; span += kLanes) {
      Floats x = load<Floats>(peaks + span),
             weights = rough_exponential(x - best, inverse_temperature);
      sums += x >= least_counted ? (x > logit ? Floats{} : weights) : Floats{};
    }
    if (is_surely_in(lane_sum(sums))) return true;
    if (is_surely_out(lane_sum(sums) * kSpan)) return false;
    const double far = weigh<true>(-kInfinity, logit, least_counted, logit).all;
    if (is_surely_in(far) || is_surely_out(far)) return is_surely_in(far);
    const Weights exact = weigh<false>(-kInfinity, kInfinity, least_counted, logit);
    return exact.above < top_p * exact.all;
  }

  INLINE Floats scores(Floats values, Floats times) const {
    return temperature > 0 ? values - best - temperature * logarithm(times) : values - best;
  }

  // Calls `body(first token, logits, scores)` for each vector that may score above `to_beat`, which
  // `body` may raise.
  template <class Body>
  void visit(int64_t span, const float& to_beat, Body body) const {
    if (peaks[span] < least || bounds[span] <= to_beat) return;
    float buffer[kSpan];
    const float *values = logits.read(span, buffer), shortest = shortest_times[span];
    for (int64_t at = 0, token = span * kSpan; at < kSpan; at += kLanes, token += kLanes) {
      Floats x = load<Floats>(values + at);
      float peak = lane_maximum(x);
      if (peak < least || bounds[span] + (peak - peaks[span]) <= to_beat) continue;
      Floats own = scores(x, temperature > 0 ? noise.times(token, shortest) : splat(1));
      body(token, x, x >= least ? own : splat(-kInfinity));
    }
  }

  // The allowed token with the highest score. It starts with the best logit, which prunes most.
  Winner race() const {
    Winner winner = {-1, best, -kInfinity};
    auto enter = [&](int64_t first, Floats values, Floats own) {
      if (lane_maximum(own) <= winner.score) return;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (own[lane] > winner.score) winner = {first + lane, values[lane], own[lane]};
      }
    };
    visit(best_span, winner.score, enter);
    for (int64_t span = 0; span < spans && temperature > 0; ++span) {
      if (span != best_span) visit(span, winner.score, enter);
    }
    return winner;
  }

  float confidence(const Winner& winner) const {
    Floats sums = {};
    for (int64_t span = 0; span < spans; ++span) {
      visit(span, winner.score - kRivalsWithin,
            [&](int64_t, Floats, Floats own) { sums += exponential(own - winner.score); });
    }
    return 1 / lane_sum(sums);
  }

  // A bound that the best `count` tokens reach, and beside them only those that tie with the last.
  float least_of_top(int64_t count) const {
    int64_t low = rank_of(kLowest), high = rank_of(best);
    while (low < high) {
      int64_t middle = high - (high - low) / 2, found = count_from(value_of(middle), count);
      if (found == count) return value_of(middle);
      if (found > count) low = middle;
      if (found < count) high = middle - 1;
    }
    return value_of(low);
  }

  // How many tokens reach `bound`. It stops counting once there are more than `enough`.
  int64_t count_from(float bound, int64_t enough) const {
    auto count = [&](const float* values, int64_t size) {
      Ints sums = {};
      for (int64_t at = 0; at < size; at += kLanes) sums -= load<Floats>(values + at) >= bound;
      return lane_sum(sums);
    };
    if (int64_t reaching = count(peaks, spans); reaching > enough) return reaching;
    int64_t found = 0;
    for (int64_t span = 0; span < spans && found <= enough; ++span) {
      float buffer[kSpan];
      if (peaks[span] >= bound) found += count(logits.read(span, buffer), kSpan);
    }
    return found;
  }

  // The softmax's weights in the spans whose peak is above `low` and at most `high`: of all tokens
  // from `least_counted` up, and of those above `logit`.
  template <bool IsRough>
  Weights weigh(float low, float high, float least_counted, float logit) const {
    const bool has_top_k = least_counted > kLowest;  // Forbidden tokens weigh nothing anyway.
    auto is_read = [&](float peak) {
      bool has_weight =
          peak >= least_counted && (peak - best) * inverse_temperature > -kNegligibleNats;
      return peak > low && peak <= high && has_weight;
    };
    int64_t tasks = ceil_div(spans, kSpansOfATask), to_read = 0;
    for (int64_t span = 0; has_threads && span < spans; ++span) to_read += is_read(peaks[span]);
    run_all(call, to_read > kSpansOfATask, tasks, [&](int64_t task) {
      Floats all = {}, above = {};
      const float top = best, scale = inverse_temperature, bound = logit;  // To stay in registers.
      const int64_t first = task * kSpansOfATask, end = lesser(spans, first + kSpansOfATask);
      for (int64_t span = first; span < end; ++span) {
        if (!is_read(peaks[span])) continue;
        float buffer[kSpan];
        if (span + 2 < spans && is_read(peaks[span + 2])) logits.prefetch_after(span);
        const float* values = logits.read(span, buffer);
        if (has_top_k) values = without_lower(least_counted, values, buffer);
        UNROLL for (int at = 0; at < kSpan; at += kLanes) {
          Floats x = load<Floats>(values + at);
          Floats weights =
              IsRough ? rough_exponential(x - top, scale) : exponential((x - top) * scale);
          all += weights;
          above += x > bound ? weights : Floats{};
        }
      }
      task_weights[task] = {lane_sum(all), lane_sum(above)};
    });
    Weights sum = {};
    for (int64_t task = 0; task < tasks; ++task) {
      sum.all += task_weights[task].all, sum.above += task_weights[task].above;
    }
    return sum;
  }
};

}  // namespace sampling
}  // namespace

Error ISA::sample(const Call& call) {
  namespace s = sampling;
  if (Error error = s::check(call)) return error;
  const int64_t draws = call.inputs[1].shape[0];
  float* output = call.make_output(call.host, draws, 2);
  if (draws == 0) return nullptr;
  const int64_t spans = ceil_div(call.inputs[0].shape[1], s::kSpan);
  const int64_t stride = round_up(spans, kLanes), tasks = ceil_div(spans, s::kSpansOfATask);
  Scratch<s::EditedLogits> logits(draws);
  Scratch<int32_t> edit_starts(draws * (spans + 1));
  Scratch<float> by_span(draws * 3 * stride);
  Scratch<s::Weights> weights(draws * tasks);
  if (!output || !logits.data || !edit_starts.data || !by_span.data || !weights.data)
    return kOutOfMemory;

  const auto* fields = static_cast<const s::DrawFields*>(call.inputs[1].data);
  const bool on_threads = draws * spans >= s::kSpansWorthThreads;
  auto prepare = [&](int64_t draw) {
    logits[draw] = s::edited_logits(call, draw, &edit_starts[draw * (spans + 1)]);
  };
  auto find_peaks = [&](int64_t task) {
    const int64_t draw = task / tasks, first = task % tasks * s::kSpansOfATask;
    for (int64_t span = first; span < lesser(spans, first + s::kSpansOfATask); ++span) {
      by_span[draw * 3 * stride + span] = logits[draw].peak(span);
    }
  };
  auto choose = [&](int64_t draw) {
    float *peaks = &by_span[draw * 3 * stride], *times = peaks + stride, *bounds = times + stride;
    s::Weights* own = &weights[draw * tasks];
    s::Draw{call, fields[draw], logits[draw], spans, peaks, times, bounds, own, draws == 1}.choose(
        output + 2 * draw);
  };
  if (draws >= call.enough_tasks()) {  // One task for each draw, whose row then stays in the cache.
    s::run_all(call, on_threads, draws, [&](int64_t draw) {
      prepare(draw);
      for (int64_t task = 0; task < tasks; ++task) find_peaks(draw * tasks + task);
      choose(draw);
    });
  } else {
    s::run_all(call, on_threads, draws, prepare);
    s::run_all(call, on_threads, draws * tasks, find_peaks);
    s::run_all(call, on_threads && draws > 1, draws, choose);
  }
  return nullptr;
}
