// Mixtures of experts: each token's choice, and the products grouped by expert.

// The index of the largest value that is not NaN, and of equals the lowest. That value then becomes NaN.
inline Int take_largest(float* values, Int count) {
  const float top = largest(values, count);
  Int at = 0;
  while (values[at] != top) ++at;
  values[at] = __builtin_nanf("");
  return at;
}

// Sets the values outside the best groups to minus infinity.
inline void keep_best_groups(const RouteCall& call, float* values, float* merits) {
  const Int size = call.experts / call.groups;
  for (Int group = 0; group < call.groups; ++group) {
    float best = -kInfinity, second = size > 1 ? best : 0;
    for (Int at = group * size; at < (group + 1) * size; ++at) {
      second = std::max(second, std::min(best, values[at]));
      best = std::max(best, values[at]);
    }
    merits[group] = std::isnan(best + second) ? -kInfinity : best + second;
  }
  for (Int taken = 0; taken < call.top_groups; ++taken) take_largest(merits, call.groups);
  for (Int group = 0; group < call.groups; ++group) {
    for (Int at = group * size; !std::isnan(merits[group]) && at < (group + 1) * size; ++at) values[at] = -kInfinity;
  }
}

inline void route_row(const RouteCall& call, const float* logits, float* ids) {
  const Int count = call.experts, padded = round_up(count, kLanes);
  float *scores = scratch<float>(kTaskScratch, 3 * padded), *choices = scores + padded, *weights = ids + call.top_k;
  const float top = largest(logits, count);
  const float total = sum_over(count, [&](Int at) {
    const Floats logit = load_some(logits + at, count - at, -kInfinity);
    store(scores + at, call.sigmoid ? times_sigmoid(splat(1), logit) : exp(logit - top));
    return load(scores + at);
  });
  for (Int at = 0; at < count; at += kWidth) {
    const Floats score = call.sigmoid ? load(scores + at) : load(scores + at) / total;
    const Floats choice = call.bias ? score + load_some(call.bias + at, count - at) : score;
    store(scores + at, score);
    store(choices + at, choice == choice ? choice : splat(-kInfinity));
  }
  if (call.top_groups < call.groups) keep_best_groups(call, choices, choices + padded);
  for (Int taken = 0; taken < call.top_k; ++taken) take_largest(choices, count);
  float sum = 0;
  for (Int id = 0, k = 0; id < count; ++id) {
    if (std::isnan(choices[id])) ids[k] = id, sum += weights[k++] = scores[id];
  }
  const float divisor = call.renormalize ? std::max(sum, float(call.least_sum)) : 1;
  for (Int k = 0; k < call.top_k; ++k) weights[k] = weights[k] / divisor * float(call.scale);
}

inline void route(const RouteCall& call) {
  parallel_runs(call.rows, 8, [&](Int begin, Int end) {
    for (Int row = begin; row < end; ++row) {
      route_row(call, call.logits + row * call.experts, call.out + 2 * row * call.top_k);
    }
  });
}

// The pairs of a token and one of its experts, sorted by expert. A pair's index there is its place.
struct Assignments {
  Int* starts;  // [experts + 1]: each expert's first place
  Int* tokens;  // the token at each place
  Int* places;  // [tokens][top_k], and -1 for an expert that is not among these

  explicit Assignments(const ExpertsCall& call) {
    const Int pairs = call.rows * call.top_k;
    starts = scratch<Int>(kSharedIndex, call.count + 1 + 2 * pairs);
    tokens = starts + call.count + 1, places = tokens + pairs;
    std::fill(starts, tokens, 0);
    for (Int pair = 0; pair < pairs; ++pair) {
      const float index = call.routes[pair + pair / call.top_k * call.top_k] - call.first_id;
      places[pair] = index >= 0 && index < call.count ? Int(index) : -1;
      if (places[pair] >= 0) ++starts[places[pair]];
    }
    // A counting sort: each expert's end moves down to its start as its places are dealt.
    for (Int expert = 1; expert <= call.count; ++expert) starts[expert] += starts[expert - 1];
    for (Int pair = pairs - 1; pair >= 0; --pair) {
      if (places[pair] >= 0) places[pair] = --starts[places[pair]], tokens[places[pair]] = pair / call.top_k;
    }
  }
};

// Sums a token's weighted terms in the order of its route, and then adds the residual.
inline void combine(const ExpertsCall& call, Int token, const Int* places, const float* terms, Int pitch) {
  const float* weights = call.routes + (2 * token + 1) * call.top_k;
  for (Int at = 0, offset = token * call.outputs; at < call.outputs; at += kWidth) {
    const Int left = call.outputs - at;
    Floats sum = {};
    for (Int k = 0; k < call.top_k; ++k) {
      if (places[k] >= 0) sum = fma(splat(weights[k]), load_some(terms + places[k] * pitch + at, left), sum);
    }
    if (call.residual) sum += load_some(call.residual + offset + at, left);
    store_some(call.out + offset + at, sum, left);
  }
}

inline void experts(const ExpertsCall& call) {
  const Assignments sorted(call);
  const Int pairs = sorted.starts[call.count], inputs = call.up->inputs, width = call.down->inputs;
  const Int hidden_pitch = round_up(width, kLanes), term_pitch = round_up(call.outputs, kLanes);
  float* hidden = scratch<float>(kSharedScratch, pairs * (hidden_pitch + term_pitch));
  float* terms = hidden + pairs * hidden_pitch;
  Product *ups = scratch<Product>(kProducts, 2 * call.count), *downs = ups + call.count;
  Int chosen = 0;
  for (Int expert = 0; expert < call.count; ++expert) {
    const Int first = sorted.starts[expert], rows = sorted.starts[expert + 1] - first;
    if (rows == 0) continue;
    float* own = hidden + first * hidden_pitch;
    Product& up = ups[chosen] = plain_product(call.up[expert], call.x, inputs, rows, own, width, hidden_pitch);
    up.call.gated = true, up.call.activation = call.activation, up.sources = sorted.tokens + first;
    downs[chosen++] =
        plain_product(call.down[expert], own, hidden_pitch, rows, terms + first * term_pitch, call.outputs, term_pitch);
  }
  multiply_all(ups, chosen);
  multiply_all(downs, chosen);
  expect(*call.next);
  parallel_runs(call.rows, 4, [&](Int begin, Int end) {
    for (Int token = begin; token < end; ++token) {
      combine(call, token, sorted.places + token * call.top_k, terms, term_pitch);
    }
  });
}
