// RMS norm and layer norm.

// Writes the normed row in runs of kLanes floats, `pitch` apart. With `padded`, zeros fill the last run.
inline void norm_row(const Norm& norm, const float* x, Int count, float* out, Int pitch, bool padded) {
  float mean = 0, scale = 1;
  if (norm.weight) {
    if (norm.centered) mean = sum_over(count, [&](Int at) { return load_some(x + at, count - at); }) / count;
    const float squares = sum_over(count, [&](Int at) {
      const Floats value = load_some(x + at, count - at, mean) - mean;
      return value * value;
    });
    scale = 1 / __builtin_sqrtf(squares / count + float(norm.epsilon));
  }
  for (Int at = 0; at < round_up(count, kLanes); at += kWidth) {
    const Int left = count - at;
    Floats value = load_some(x + at, left);
    if (norm.weight) value = (value - mean) * scale * load_some(norm.weight + at, left);
    if (norm.bias) value += load_some(norm.bias + at, left);
    store_some(out + at / kLanes * pitch + at % kLanes, value, padded ? kWidth : left);
  }
}

inline void norm(const NormCall& call) {
  parallel_runs(call.rows, 8, [&](Int begin, Int end) {
    for (Int row = begin; row < end; ++row) {
      const float* x = call.x + row * call.width;
      float* out = call.out + row * call.width;
      const Int normed = call.groups * call.group;
      for (Int at = 0; at < normed; at += call.group) {
        Norm part = call.norm;
        part.weight += at;
        if (part.bias) part.bias += at;
        norm_row(part, x + at, call.group, out + at, kLanes, false);
      }
      __builtin_memcpy(out + normed, x + normed, (call.width - normed) * sizeof(float));
    }
  });
}
