// Rounds weights to integers in groups of 32, with a search for each group's scale and offset. Each lane works on one
// group. No multiply-add is fused, so that all instruction sets choose the same integers.

constexpr Int kSpan = kLanes * kWord;

inline Floats load_plain(const RoundCall& call, Int row, Int at) {
  const Int count = least(kWidth, call.inputs - at), bytes = element_bytes(call.format);
  const char* from = call.plain + (row * call.inputs + at) * bytes;
  if (call.format == kFloat32) return load_some(reinterpret_cast<const float*>(from), count);
  Halves halves = {};
  if (count == kWidth) halves = load<Halves>(from);
  else __builtin_memcpy(&halves, from, count * bytes);
  return call.format == kFloat16 ? widen(halves) : (Floats)(__builtin_convertvector(halves, Words) << 16);
}

// Each input's sum of squares, in which weights that are not finite count as zero.
inline void measure_squares(const RoundCall& call) {
  parallel_runs(call.inputs, kSpan, [&](Int begin, Int end) {
    Floats sums[kSpan / kWidth] = {};
    for (Int row = 0; row < call.rows; ++row) {
      for (Int at = begin; at < end; at += kWidth) {
        const Floats x = load_plain(call, row, at);
        sums[(at - begin) / kWidth] += magnitude(x) < kInfinity ? x * x : Floats{};
      }
    }
    __builtin_memcpy(call.squares + begin, sums, (end - begin) * sizeof(float));
  });
}

INLINE Floats nearest(Floats x) { return x + 0x1.8p23f - 0x1.8p23f; }

INLINE Floats clamp(Floats x, float low, float high) {
  x = larger(x, splat(low));
  return x < high ? x : splat(high);
}

// A scale and an offset for each lane, and the weighted squared error that they leave.
struct Fit {
  Floats scale, offset, error;

  INLINE void improve(const Fit& other) {
    const Ints better = other.error < error;
    *this = {better ? other.scale : scale, better ? other.offset : offset, better ? other.error : error};
  }
};

struct GroupSearch {
  const float *weights, *importance;  // [kWord][kLanes]
  float top;                          // the largest integer

  Floats weight(Int k) const { return load(weights + k * kLanes); }
  Floats share(Int k) const { return load(importance + k * kLanes); }
  Floats integer(Int k, Floats inverse, Floats offset) const {
    return nearest(clamp((weight(k) - offset) * inverse, 0, top));
  }

  // Rounds on several grids that are a little wider or narrower than the group, and fits each by least squares.
  Fit best_fit() const {
    Floats low = weight(0), high = low, total = splat(kLeastScale), mean = {};
    for (Int k = 0; k < kWord; ++k) {
      low = -larger(-low, -weight(k)), high = larger(high, weight(k));
      total += share(k), mean += share(k) * weight(k);
    }
    mean /= total;
    Fit best{(high - low) / top, low, Floats{}};
    for (float extra : {-1.f, -0.5f, 0.f, 0.4f, 0.8f, 1.2f, 1.7f, 2.4f}) {
      const Floats step = larger((high - low) / (top + extra), splat(kLeastScale)), inverse = 1 / step;
      for (float shift : {0.f, 0.5f, 1.f}) {
        const Floats offset = low + shift * extra * step;
        Floats sum = {}, squares = {}, products = {};
        for (Int k = 0; k < kWord; ++k) {
          const Floats centered = integer(k, inverse, offset) - top / 2, weighted = share(k) * centered;
          sum += weighted, squares += weighted * centered, products += weighted * (weight(k) - mean);
        }
        const Floats scale = products / larger(squares - sum * sum / total, splat(1e-3f));
        // The error less a term that all grids share.
        best.improve({scale, mean - scale * (sum / total + top / 2), -scale * products});
      }
    }
    return best;
  }

  // The best multiples of these two units that lie near `fit`. The result holds the multipliers.
  Fit best_factors(const Fit& fit, float scale_unit, float offset_unit) const {
    Fit best{Floats{}, Floats{}, splat(kInfinity)};
    for (float more_scale : {0.f, -1.f, 1.f}) {
      const Floats scale_factor = clamp(nearest(fit.scale / scale_unit) + more_scale, 1, 127);
      const Floats scale = scale_factor * scale_unit, inverse = 1 / scale;
      // The grid's middle stays where the fit has it.
      const Floats wanted = fit.offset + (fit.scale - scale) * (top / 2);
      for (float more_offset : {0.f, -1.f, 1.f}) {
        const Floats offset_factor = clamp(nearest(wanted / offset_unit) + more_offset, -127, 127);
        const Floats offset = offset_factor * offset_unit;
        Floats error = {};
        for (Int k = 0; k < kWord; ++k) {
          const Floats gap = integer(k, inverse, offset) * scale + offset - weight(k);
          error += share(k) * gap * gap;
        }
        best.improve({scale_factor, offset_factor, error});
      }
    }
    return best;
  }
};

// Stores the float16 number of which 127 reach `most`, and returns it. Weights that are not finite make it a NaN.
inline float store_unit(uint16_t* to, float most, bool finite) {
  const Halves unit = to_float16(splat(finite ? most / 126.8f + 0x1p-24f : __builtin_nanf("")));
  *to = unit[0];
  return widen(unit)[0];
}

inline void round_span(const RoundCall& call, Int row, Int span, const float* importance) {
  const Int first = span * kSpan, count = least(kSpan, call.inputs - first), groups = ceil_div(count, kWord);
  float weights[kWord * kLanes] = {};
  Floats nans = {};
  for (Int at = 0; at < count; at += kWidth) {
    const Floats x = load_plain(call, row, first + at) / load_some(call.input_scales + first + at, count - at, 1);
    nans += x * 0;
    spread<4>(&x, kWidth, weights + at % kWord * kLanes + at / kWord, kLanes);
  }
  const auto search = [&](Int part) {
    return GroupSearch{weights + part * kWidth, importance + part * kWidth, float((1 << call.bits) - 1)};
  };
  Fit fits[kParts];
  Floats most_scale = {}, most_offset = {};
  for (Int part = 0; part * kWidth < groups; ++part) {
    fits[part] = search(part).best_fit();
    most_scale = larger(fits[part].scale, most_scale), most_offset = larger(magnitude(fits[part].offset), most_offset);
  }
  const Int index = row * ceil_div(call.inputs, kSpan) + span;
  const float scale_unit = store_unit(call.scales + index, lane_max(most_scale), !any(nans != nans));
  const float offset_unit = store_unit(call.offsets + index, lane_max(most_offset), true);
  for (Int part = 0; part * kWidth < groups; ++part) {
    const Fit factors = search(part).best_factors(fits[part], scale_unit, offset_unit);
    const Floats inverse = 1 / (factors.scale * scale_unit), offset = factors.offset * offset_unit;
    Words words[8] = {};
    for (Int k = 0; k < kWord; ++k) {
      const Words integer = rounded(search(part).integer(k, inverse, offset));
      const Int step = k / 4, byte = 8 * (k % 4);
      words[step % 4] |= (integer & 15) << (byte + step / 4 * 4);
      for (Int bit = 4; bit < call.bits; ++bit) words[bit] |= (integer >> bit & 1) << (byte + step);
    }
    for (Int lane = 0; lane < least(kWidth, groups - part * kWidth); ++lane) {
      const Int group = row * ceil_div(call.inputs, kWord) + span * kLanes + part * kWidth + lane;
      call.scale_factors[group] = factors.scale[lane], call.offset_factors[group] = factors.offset[lane];
      for (Int word = 0; word < call.bits; ++word) call.words[group * call.bits + word] = words[word][lane];
    }
  }
}

inline void round_groups(const RoundCall& call) {
  if (call.squares) return measure_squares(call);
  parallel_runs(call.rows, 16, [&](Int begin, Int end) {
    for (Int first = 0; first < call.inputs; first += kSpan) {
      float importance[kWord * kLanes] = {};
      for (Int at = 0; at < least(kSpan, call.inputs - first); ++at) {
        importance[at % kWord * kLanes + at / kWord] = call.importance[first + at];
      }
      for (Int row = begin; row < end; ++row) round_span(call, row, first / kSpan, importance);
    }
  });
}
