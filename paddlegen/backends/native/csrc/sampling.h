// The sampler. For each row of logits: its edits, its log-sum-exp, its best entries, and a seeded draw.

// `top` is the row's largest logit. The result is NaN for a row that holds a NaN or plus infinity.
inline float log_sum_exp(const float* row, Int width, float top) {
  if (top == -kInfinity) return std::any_of(row, row + width, [](float x) { return x != x; }) ? NAN : top;
  const auto weights = [&](Int at) { return exp(load_some(row + at, width - at, -kInfinity) - top); };
  return top + std::log(sum_over(width, weights));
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

// The hash of noise.py, on one word or a vector of them.
template <class Word>
INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

// Gumbel-max sampling from one row.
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

inline Int draw(const SamplerRow& how, const float* row, Int width, Int first_id, float top) {
  float* weights = scratch<float>(kTaskScratch, round_up(width, kLanes));
  const float inverse_temperature = float(std::fmin(1 / how.temperature, 1e38));
  for (Int at = 0; at < round_up(width, kLanes); at += kWidth) {
    const Floats values = load_some(row + at, width - at, -kInfinity);
    store(weights + at, values > -kInfinity ? exp((values - top) * inverse_temperature) : Floats{});
  }
  const Race race{row, weights, width, top, how.temperature, uint32_t(how.key), uint32_t(first_id)};

  float floor = -kInfinity;
  if (how.top_k > 0 && how.top_k < width) floor = best_entries(row, width, how.top_k)[how.top_k - 1].value;
  const double nucleus = how.top_p < 1 ? how.top_p * race.mass_from(floor) : kInfinity;
  if (how.min_p > 0) floor = std::fmax(floor, float(top + how.temperature * std::log(how.min_p)));
  // A winner outside the nucleus rules out itself and all below it. That finds the nucleus's own winner with no sort.
  for (;;) {
    const Int winner = race.winner(floor);
    floor = std::nextafter(row[winner], kInfinity);
    if (how.top_p >= 1 || row[winner] == top || race.mass_from(floor) < nucleus) return winner;
  }
}

inline Int first_index_of(const float* row, Int width, float value) {
  Int at = 0;
  while (!any(load_some(row + at, width - at, -kInfinity) == value)) at += kWidth;
  while (row[at] != value) ++at;
  return at;
}

inline void apply_edit(const SampleCall& call, const LogitEdit& edit, float* row) {
  const Int *ids = call.ids + edit.first_id, width = call.width;
  const float* values = call.values + edit.first_value;
  const auto for_each_id = [&](const auto& change) {
    for (Int at = 0; at < edit.id_count; ++at) {
      if (ids[at] >= call.first_id && ids[at] - call.first_id < width) change(row[ids[at] - call.first_id], at);
    }
  };
  const auto ban_from = [&](Int column) {
    for (; column < width; column += kWidth) store_some(row + column, splat(-kInfinity), width - column);
  };
  switch (edit.kind) {
    case kAdd: return for_each_id([&](float& x, Int at) { x += values[edit.value_count > 1 ? at : 0]; });
    case kPenalize: return for_each_id([&](float& x, Int) { x = x < 0 ? x * values[0] : x / values[0]; });
    case kForce: return ban_from(0), for_each_id([](float& x, Int) { x = 0; });
    case kLimit: return ban_from(most(ids[0] - call.first_id, 0));
    case kAllow: {
      const Int covered = most(least(edit.id_count * 64 - call.first_id, width), 0);
      for (Int column = 0, id = call.first_id; column < covered; ++column, ++id) {
        row[column] = ids[id >> 6] >> (id & 63) & 1 ? row[column] : -kInfinity;
      }
      return ban_from(covered);
    }
    case kMakeFinite:
      for (float* x = row; x < row + width; ++x) {
        *x = *x != *x ? 0 : *x > __FLT_MAX__ ? __FLT_MAX__ : *x < -__FLT_MAX__ ? -__FLT_MAX__ : *x;
      }
      return;
    case kLogSoftmax: {
      const float normalizer = edit.value_count ? values[0] : log_sum_exp(row, width, largest(row, width));
      for (Int at = 0; at < width; at += kWidth) {
        store_some(row + at, load_some(row + at, width - at) - normalizer, width - at);
      }
    }
  }
}

void sample(const SampleCall& call) {
  const Int width = call.width;
  parallel_for(call.rows, [&](Int index) {
    const SamplerRow& how = call.parameters[index];
    const float* row = call.logits + how.source * width;
    if (how.edit_count || call.edited) {
      // Edits go to a copy, since the samples of one prompt share its first logits.
      float* copy = call.edited ? call.edited + index * width : scratch<float>(kCallScratch, width);
      row = static_cast<float*>(__builtin_memcpy(copy, row, width * sizeof(float)));
      for (Int edit = 0; edit < how.edit_count; ++edit) apply_edit(call, call.edits[how.first_edit + edit], copy);
    }
    if (call.edited) return;

    const float top = largest(row, width), normalizer = log_sum_exp(row, width, top);
    Int column = 0;
    if (std::isfinite(normalizer)) {
      column = how.temperature > 0 ? draw(how, row, width, call.first_id, top) : first_index_of(row, width, top);
    }
    double* out = call.out + index * call.pitch;
    out[0] = call.first_id + column, out[1] = row[column], out[2] = normalizer;
    const Entry* best = how.top_count ? best_entries(row, width, how.top_count) : nullptr;
    for (Int at = 0; at < how.top_count; ++at) {
      out[3 + at] = call.first_id + best[at].index;
      out[3 + how.top_count + at] = best[at].value;
    }
  });
}
