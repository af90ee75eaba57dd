// Linear attention by the gated delta rule. Tokens are taken one by one, so cutting a sequence changes no bit.
//
// A layer's part of a slot holds each value head's state in panels of 32 columns, as [key_dim][32], and then the
// convolution's last inputs, as [taps - 1][channels]. A state's columns do not depend on each other, so a task takes
// one panel through all of a sequence's tokens, and it stays in the L1 cache.

class DeltaRule {
 public:
  explicit DeltaRule(const RecurCall& call)
      : call_(call),
        tokens_(call.starts[call.sequences]),
        channels_(2 * call.key_heads * call.key_dim + call.value_heads * call.value_dim),
        panels_(ceil_div(call.value_dim, kPanel)),
        pitch_(round_up(most(call.key_dim, call.value_dim), kPanel)),
        mixed_(scratch<float>(kSharedScratch, tokens_ * (parts() * pitch_ + 2 * call.value_heads))),
        gates_(mixed_ + tokens_ * parts() * pitch_) {}

  // A part is the query, the key or the value of one head.
  Int parts() const { return 2 * call_.key_heads + call_.value_heads; }
  Int all_panels() const { return call_.value_heads * panels_; }

  // Convolves one part of a sequence's tokens. No other task reads or saves these channels.
  void convolve(Int sequence, Int part) const {
    const Int keyed = least(part, 2 * call_.key_heads);
    const Int channel = keyed * call_.key_dim + (part - keyed) * call_.value_dim;
    const bool is_value = part >= 2 * call_.key_heads;
    const Int size = is_value ? call_.value_dim : call_.key_dim, kept = call_.taps - 1;
    const Int first = call_.starts[sequence], count = call_.starts[sequence + 1] - first;
    const Int offset = call_.layer_offset + all_panels() * call_.key_dim * kPanel + channel;
    // A copy, since a save may go to the source.
    float* history = scratch<float>(kTaskScratch, kept * size);
    const float* source = call_.sources[sequence];
    for (Int row = 0; row < kept; ++row) {
      if (source) __builtin_memcpy(history + row * size, source + offset + row * channels_, size * sizeof(float));
      else __builtin_memset(history + row * size, 0, size * sizeof(float));
    }
    const auto input = [&](Int time) {
      return time < 0 ? history + (kept + time) * size : x_of(first + time) + channel;
    };
    for (Int time = 0; time < count; ++time) {
      float* out = mixed(part, first + time);
      for (Int at = 0; time + 4 < count && at < size; at += kLanes) prefetch(input(time + 4) + at);
      const float squares = sum_over(round_up(size, kPanel), [&](Int at) {
        Floats sum = {};
        for (Int tap = 0; tap <= kept && at < size; ++tap) {
          const Floats weight = load_some(call_.convolution + tap * channels_ + channel + at, size - at);
          sum = fma(weight, load_some(input(time - kept + tap) + at, size - at), sum);
        }
        const Floats value = activate<kSilu>(sum);
        store(out + at, value);
        return value * value;
      });
      if (is_value) {
        compute_gates(part - keyed, first + time);
        continue;
      }
      const float scale = 1 / __builtin_sqrtf((squares + 1e-6f) * (part < call_.key_heads ? size : 1));
      for (Int at = 0; at < size; at += kWidth) store(out + at, load(out + at) * scale);
    }
    for (Int index = call_.save_starts[sequence]; index < call_.save_starts[sequence + 1]; ++index) {
      const StateSave& save = call_.saves[index];
      for (Int row = 0; row < kept; ++row) {
        __builtin_memcpy(save.slot + offset + row * channels_, input(save.after - kept + row), size * sizeof(float));
      }
    }
  }

  // Takes one panel of a head's state through a sequence's tokens.
  void advance(Int sequence, Int panel) const {
    const Int floats = call_.key_dim * kPanel, offset = call_.layer_offset + panel * floats;
    const Int first = call_.starts[sequence], count = call_.starts[sequence + 1] - first;
    const StateSave* save = call_.saves + call_.save_starts[sequence];
    const StateSave* end = call_.saves + call_.save_starts[sequence + 1];
    // Working in the last save's slot spares a decoding step a copy.
    float* state = save < end && end[-1].after == count ? end[-1].slot + offset : scratch<float>(kTaskScratch, floats);
    const float* before = call_.sources[sequence] ? call_.sources[sequence] + offset : state;
    if (!call_.sources[sequence]) __builtin_memset(state, 0, floats * sizeof(float));
    for (Int time = 0;; ++time, before = state) {
      for (; save < end && save->after == time; ++save) {
        if (save->slot + offset != before) __builtin_memcpy(save->slot + offset, before, floats * sizeof(float));
      }
      if (time == count) break;
      step(first + time, panel / panels_, panel % panels_ * kPanel, before, state, time == 0);
    }
  }

 private:
  const float* x_of(Int token) const { return call_.x + token * (channels_ + 2 * call_.value_heads); }
  float* mixed(Int part, Int token) const { return mixed_ + (part * tokens_ + token) * pitch_; }
  float* gates(Int head, Int token) const { return gates_ + 2 * (head * tokens_ + token); }

  // The state's decay, and the strength of the write. They are in double precision, as the rotary angles are.
  void compute_gates(Int head, Int token) const {
    const double b = x_of(token)[channels_ + head];
    const double a = double(x_of(token)[channels_ + call_.value_heads + head]) + call_.step_biases[head];
    const double exponent = -call_.rates[head] * (a > 30 ? a : std::log1p(std::exp(a)));
    gates(head, token)[0] = exponent < -80 ? 0 : std::exp(exponent);
    gates(head, token)[1] = 1 / (1 + std::exp(-b));
  }

  // `cold` says that the state comes from memory, and so does the next panel.
  INLINE void step(Int token, Int head, Int column, const float* before, float* after, bool cold) const {
    constexpr Int kVectors = kPanel / kWidth;
    const Int key_head = head / (call_.value_heads / call_.key_heads), rows = call_.key_dim;
    const float *query = mixed(key_head, token), *key = mixed(call_.key_heads + key_head, token);
    const float* value = mixed(2 * call_.key_heads + head, token) + column;
    const float decay = gates(head, token)[0], strength = gates(head, token)[1];
    Floats change[kVectors] = {}, result[kVectors] = {};
    for (Int row = 0; row < rows; ++row) {
      UNROLL for (Int v = 0; v < kVectors; ++v) {
        change[v] = fma(splat(key[row]), load(before + row * kPanel + v * kWidth), change[v]);
      }
    }
    UNROLL for (Int v = 0; v < kVectors; ++v) change[v] = (load(value + v * kWidth) - decay * change[v]) * strength;
    for (Int row = 0; row < rows; ++row, before += kPanel, after += kPanel) {
      const Floats own_key = splat(key[row]), own_query = splat(query[row]);
      if (cold) prefetch(before + rows * kPanel), prefetch(before + rows * kPanel + kLanes);
      UNROLL for (Int v = 0; v < kVectors; ++v) {
        const Floats state = fma(own_key, change[v], decay * load(before + v * kWidth));
        store(after + v * kWidth, state);
        result[v] = fma(own_query, state, result[v]);
      }
    }
    float* out = call_.out + (token * call_.value_heads + head) * call_.value_dim + column;
    UNROLL for (Int v = 0; v < kVectors; ++v) {
      store_some(out + v * kWidth, result[v], call_.value_dim - column - v * kWidth);
    }
  }

  const RecurCall& call_;
  Int tokens_, channels_, panels_, pitch_;
  float *mixed_, *gates_;  // [parts][tokens][pitch] and [value_heads][tokens][2]
};

inline void recur(const RecurCall& call) {
  const DeltaRule rule(call);
  const Int parts = rule.parts(), panels = rule.all_panels();
  parallel_for(call.sequences * parts, [&](Int task) { rule.convolve(task / parts, task % parts); });
  parallel_for(call.sequences * panels, [&](Int task) { rule.advance(task / panels, task % panels); });
}
