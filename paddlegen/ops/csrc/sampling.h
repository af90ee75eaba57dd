// Work on rows of logits: their normaliser, their best entries, and a seeded draw.

// NaN for a row that holds a NaN or plus infinity, or nothing above minus infinity.
inline float log_sum_exp(const float* row, Int width, float top) {
  const auto weights = [&](Int at) { return exp(load_some(row + at, width - at, -kInfinity) - top); };
  return top + std::log(sum_over(width, weights));
}

void logsumexp(const LogSumExpCall& call) {
  parallel_for(call.logits.rows, [&](Int index) {
    const float* row = call.logits.data + index * call.logits.width;
    const float top = largest(row, call.logits.width);
    call.out[index] = top == -kInfinity ? top : log_sum_exp(row, call.logits.width, top);
  });
}

struct Entry {
  float value;
  Int index;
};

// The k best entries in falling order, the earlier of two equal ones first. A NaN counts as minus infinity.
inline Entry* best_entries(const float* row, Int width, Int k) {
  const auto better = [](const Entry& a, const Entry& b) {
    return a.value > b.value || (a.value == b.value && a.index < b.index);
  };
  const Int room = 2 * k + 64;
  Entry* entries = scratch<Entry>(kTaskIndex, room + kWidth);
  for (Int at = 0; at < k; ++at) entries[at] = {row[at] == row[at] ? row[at] : -kInfinity, at};
  Int count = k;
  const auto keep_best = [&] {
    std::nth_element(entries, entries + k - 1, entries + count, better);
    count = k;
    return entries[k - 1].value;
  };
  float bar = keep_best();
  for (Int at = k; at < width; at += kWidth) {
    const Floats values = load_some(row + at, width - at, -kInfinity);
    if (!any(values > bar)) continue;
    for (Int lane = 0; lane < kWidth; ++lane) {
      if (values[lane] > bar) entries[count++] = {values[lane], at + lane};
    }
    if (count >= room) bar = keep_best();
  }
  keep_best();
  std::sort(entries, entries + k, better);
  return entries;
}

void top_k(const TopKCall& call) {
  parallel_for(call.logits.rows, [&](Int row) {
    const Entry* entries = best_entries(call.logits.data + row * call.logits.width, call.logits.width, call.k);
    for (Int rank = 0; rank < call.k; ++rank) {
      call.values[row * call.k + rank] = entries[rank].value;
      call.indices[row * call.k + rank] = entries[rank].index;
    }
  });
}

// The hash of noise.py, on one word or a vector of them.
template <class Word>
INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

struct Race {
  const float* row;
  const float* weights;  // exp((logit - top) / temperature), padded with zeros
  Int width;
  float top;
  double temperature;
  uint32_t key, first_id;

  // Among the logits from `floor` up, the one that is largest with its Gumbel noise added.
  Int winner(float floor) const {
    Int best = 0;
    double best_score = -kInfinity;
    float bar = 0;
    for (Int at = 0; at < width; at += kWidth) {
      const Ints allowed = load_some(row + at, width - at, -kInfinity) >= floor;
      if (!any(allowed)) continue;
      const Words hashes = mix(mix((Words)lane_numbers() + uint32_t(first_id + at)) ^ key);
      // The noise is at most -log(1 - u), which rules out nearly every token without a logarithm.
      const Floats rest = __builtin_convertvector((Ints)(~hashes >> 1), Floats) * 0x1p-31f;
      const Ints hopeful = allowed & (load(weights + at) > bar * rest);
      if (!any(hopeful)) continue;
      for (Int lane = 0; lane < kWidth; ++lane) {
        if (!hopeful[lane]) continue;
        const double uniform = (hashes[lane] + 0.5) * 0x1p-32;
        const double score = (double(row[at + lane]) - top) / temperature - std::log(-std::log(uniform));
        if (score > best_score) best = at + lane, best_score = score, bar = 0.999f * float(std::exp(score));
      }
    }
    return best;
  }

  float mass_from(float floor) const {
    return sum_over(width, [&](Int at) {
      return load_some(row + at, width - at, -kInfinity) >= floor ? load(weights + at) : Floats{};
    });
  }
};

inline Int sample(const DrawCall& call, Int index, const float* row, float top) {
  const Int width = call.logits.width;
  float* weights = scratch<float>(kTaskScratch, round_up(width, kLanes));
  const float coldness = float(std::fmin(1 / call.temperature, 1e38));
  for (Int at = 0; at < round_up(width, kLanes); at += kWidth) {
    const Floats values = load_some(row + at, width - at, -kInfinity);
    store(weights + at, values > -kInfinity ? exp((values - top) * coldness) : Floats{});
  }
  const uint32_t key = mix(uint32_t(call.keys[index]) ^ mix(uint32_t(call.step)));
  const Race race{row, weights, width, top, call.temperature, key, uint32_t(call.first_id)};

  float floor = -kInfinity;
  if (call.top_k > 0 && call.top_k < width) floor = best_entries(row, width, call.top_k)[call.top_k - 1].value;
  const double nucleus = call.top_p < 1 ? call.top_p * race.mass_from(floor) : kInfinity;
  if (call.min_p > 0) floor = std::fmax(floor, float(top + call.temperature * std::log(call.min_p)));
  // A winner outside the nucleus rules out itself and all below it. That finds the nucleus's own winner with no sort.
  for (;;) {
    const Int winner = race.winner(floor);
    floor = std::nextafter(row[winner], kInfinity);
    if (call.top_p >= 1 || row[winner] == top || race.mass_from(floor) < nucleus) return winner;
  }
}

inline Int first_index_of(const float* row, Int width, float value) {
  Int at = 0;
  while (!any(load_some(row + at, width - at, -kInfinity) == value)) at += kWidth;
  while (row[at] != value) ++at;
  return at;
}

void draw(const DrawCall& call) {
  parallel_for(call.logits.rows, [&](Int index) {
    const Int width = call.logits.width;
    const float* row = call.logits.data + index * width;
    const float top = largest(row, width), normaliser = log_sum_exp(row, width, top);
    // A row that allows no draw gives its first token, and says so by a NaN.
    Int token = 0;
    if (std::isfinite(normaliser)) {
      token = call.temperature > 0 ? sample(call, index, row, top) : first_index_of(row, width, top);
    }
    call.tokens[index] = call.first_id + token;
    call.logprobs[index] = row[token] - normaliser;
  });
}
