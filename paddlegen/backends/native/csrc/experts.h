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

// The pairs of a token and one of its experts, sorted by expert. A pair's number is token * top_k + k.
struct Assignments {
  Int* starts;  // [count + 2] into the other two. The last run is of the experts that are not among these.
  Int *pairs, *tokens;

  explicit Assignments(const ExpertLinearCall& call) {
    const Int count = call.experts.count, size = call.rows * call.top_k;
    starts = scratch<Int>(kSharedIndex, count + 2 + 2 * size), pairs = starts + count + 2, tokens = pairs + size;
    const auto expert_of = [&](Int token, Int k) {
      const float index = call.routes[2 * token * call.top_k + k] - call.experts.first_id;
      return index >= 0 && index < count ? Int(index) : count;
    };
    // A counting sort: each expert's end moves down to its start as its pairs are dealt.
    std::fill(starts, pairs, 0);
    for (Int token = 0; token < call.rows; ++token) {
      for (Int k = 0; k < call.top_k; ++k) ++starts[expert_of(token, k)];
    }
    for (Int expert = 0; expert <= count; ++expert) starts[expert + 1] += starts[expert];
    for (Int token = call.rows - 1; token >= 0; --token) {
      for (Int k = 0; k < call.top_k; ++k) {
        const Int place = --starts[expert_of(token, k)];
        pairs[place] = token * call.top_k + k, tokens[place] = token;
      }
    }
  }
};

inline void expert_linear(const ExpertLinearCall& call) {
  const ExpertMatrices& experts = call.experts;
  const Assignments sorted(call);
  const Int inputs = experts.matrices->inputs, outputs = experts.outputs;
  Product* products = scratch<Product>(kProducts, experts.count);
  Int chosen = 0;
  for (Int expert = 0; expert < experts.count; ++expert) {
    const Int first = sorted.starts[expert], rows = sorted.starts[expert + 1] - first;
    if (rows == 0) continue;
    Product& product = products[chosen++];
    product = plain_product(experts.matrices[expert], call.x, inputs, rows, call.out, outputs, outputs);
    product.call.gated = experts.gated, product.call.activation = experts.activation;
    product.sources = (experts.gated ? sorted.tokens : sorted.pairs) + first, product.targets = sorted.pairs + first;
  }
  multiply_all(products, chosen);
  expect(*experts.next);
  const Int* absent = sorted.pairs + sorted.starts[experts.count];
  parallel_runs(sorted.tokens - absent, 32, [&](Int begin, Int end) {
    for (Int at = begin; at < end; ++at) __builtin_memset(call.out + absent[at] * outputs, 0, outputs * sizeof(float));
  });
}

// Sums a token's weighted terms in the order of its route, and then adds the residual.
inline void combine(const CombineCall& call) {
  parallel_runs(call.rows, 4, [&](Int begin, Int end) {
    for (Int token = begin; token < end; ++token) {
      const float* weights = call.routes + (2 * token + 1) * call.top_k;
      const float* terms = call.terms + token * call.top_k * call.width;
      for (Int at = 0, offset = token * call.width; at < call.width; at += kWidth) {
        const Int left = call.width - at;
        Floats sum = {};
        for (Int k = 0; k < call.top_k; ++k) {
          // An absent expert's zeros add nothing, even with a weight that is not finite.
          const Floats term = load_some(terms + k * call.width + at, left);
          sum = fma(term == 0.f ? Floats{} : splat(weights[k]), term, sum);
        }
        if (call.residual) sum += load_some(call.residual + offset + at, left);
        store_some(call.out + offset + at, sum, left);
      }
    }
  });
}

inline void experts(const ExpertsCall& call) {
  const Int pairs = call.rows * call.top_k, hidden_floats = round_up(pairs * call.up.outputs, kLanes);
  float* hidden = scratch<float>(kSharedScratch, hidden_floats + pairs * call.down.outputs);
  float* terms = hidden + hidden_floats;
  expert_linear({call.up, call.x, call.rows, call.top_k, call.routes, hidden});
  expert_linear({call.down, hidden, call.rows, call.top_k, call.routes, terms});
  combine({terms, call.rows, call.top_k, call.down.outputs, call.routes, call.residual, call.out});
}
