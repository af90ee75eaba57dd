// Matrix multiplication with int8 weights and activations.
//
// Each input channel's weights are first centered and divided by their standard deviation, and the activations make up
// for both. This is for channels with huge activations and nearly constant weights, as in GPT-2's LM head. Then each
// block of weights and of activations gets a Hadamard transform, which preserves their dot product and spreads any
// outlier over the block. Only then are they rounded.

constexpr int kInt8Rows = kRegisters > 16 ? 12 : 4;

// The butterfly steps of the Hadamard transform that combine whole vectors.
template <Int kCount>
INLINE void hadamard_across(Floats (&values)[kCount]) {
  UNROLL for (Int bit = 1; bit < kCount; bit *= 2) {
    UNROLL for (Int pair = 0; pair < kCount / 2; ++pair) {
      const Int at = pair + (pair & -bit);
      const Floats a = values[at], b = values[at + bit];
      values[at] = a + b, values[at + bit] = a - b;
    }
  }
}

template <int kBit = 1>
INLINE Floats hadamard_within(Floats value) {
  if constexpr (kBit == kWidth) return value;
  else {
    const Floats signs = (lane_numbers() & kBit) == 0 ? splat(1) : splat(-1);
    return hadamard_within<2 * kBit>(fma(value, signs, swapped<kBit>(value)));
  }
}

// One block of a row. Applying the Hadamard transform twice multiplies it by kBlock.
using BlockValues = Floats[kBlock / kWidth];

INLINE void hadamard(BlockValues& values) {
  UNROLL for (Floats& value : values) value = hadamard_within(value);
  hadamard_across(values);
}

// The smallest scale, which keeps its reciprocal finite.
constexpr float kLeastScale = 1e-30f;

// The magnitudes from which a scale of activations is made, so that `dot_bytes` cannot overflow: two neighbours whose
// sum is under 128 still add up to at most 128 once rounded, and 128 * 255 fits in 16 bits.
INLINE Floats size_with_room(Floats x) { return larger(magnitude(x + swapped<1>(x)) * (127 / 127.9f), magnitude(x)); }

struct Int8Block {
  int8_t values[kBlock];
  float scale;
  int32_t start;  // the initial value of its accumulators, which cancels the weights' offset
};

// Quantizes a row of activations into blocks `pitch` apart. Returns the row's dot product with the weights' means,
// which is NaN if the row holds a NaN.
inline float quantize_row(const Matrix& matrix, const float* x, Int8Block* out, Int pitch) {
  const Int depth = matrix.depth;
  const float *means = matrix.moments, *spreads = means + depth;
  for (Int at = 0; at < depth; at += kBlock, out += pitch) {
    BlockValues values;
    UNROLL for (Int v = 0; v < kBlock / kWidth; ++v) {
      values[v] = load(x + at + v * kWidth) * load(spreads + at + v * kWidth);
    }
    hadamard(values);
    Floats top = splat(kLeastScale * 127);
    UNROLL for (Floats value : values) top = larger(size_with_room(value), top);
    out->scale = lane_max(top) * (1.f / 127);
    const float inverse = 1 / out->scale;
    Words total = {};
    UNROLL for (Int v = 0; v < kBlock / kWidth; ++v) {
      const Words whole = rounded(values[v] * inverse);
      store(out->values + v * kWidth, low_bytes(whole));
      total += whole;
    }
    out->start = lane_sum(total) * uint32_t(-kOffsetInProducts);
  }
  return sum_over(depth, [&](Int at) { return load(x + at) * load(means + at); });
}

// `p` is passed by value, so that the compiler need not reload it after each store of a sum.
template <int kRows, int kStrips, int kStreams>
NOINLINE void multiply_int8(const TileMatmul p) {
  constexpr Int kStripBytes = kWidth * 4;
  const char* weights = p.panel + p.strip * kStripBytes;
  const char* ahead = p.ahead;
  const Int ahead_step = p.ahead_step, apart = p.bytes_apart;
  const Int8Block* x = reinterpret_cast<const Int8Block*>(p.x);
  for (const Int8Block* end = x + p.depth / kBlock * kRows; x < end; x += kRows, weights += 2 * kPanel) {
    Ints low[kRows][kStreams * kStrips], high[kRows][kStreams * kStrips];
    UNROLL for (Int r = 0; r < kRows; ++r) {
      UNROLL for (Int s = 0; s < kStreams * kStrips; ++s) low[r][s] = high[r][s] = Ints{} + x[r].start;
    }
    _Pragma("GCC unroll 1") for (Int k = 0; k < kBlock; k += 4, weights += 4 * kPanel, ahead += 4 * ahead_step) {
      UNROLL for (Int stream = 0; stream < kPrefetched<kStreams>; ++stream) {
        prefetch(ahead + stream * apart);
        prefetch(ahead + stream * apart + 2 * ahead_step);
      }
      UNROLL for (Int s = 0; s < kStreams * kStrips; ++s) {
        const char* strip = weights + s / kStrips * apart + s % kStrips * kStripBytes;
        const Words a = for_products(load<Words>(strip)), b = for_products(load<Words>(strip + 4 * kLanes));
        UNROLL for (Int r = 0; r < kRows; ++r) {
          const Words value = Words{} + load<uint32_t>(x[r].values + k);
          low[r][s] = dot_bytes(low[r][s], a, value);
          high[r][s] = dot_bytes(high[r][s], b, value);
        }
      }
    }
    UNROLL for (Int s = 0; s < kStreams * kStrips; ++s) {
      Floats a, b;
      load_strip<kBfloat16>(weights + s / kStrips * apart + s % kStrips * kStripBytes, a, b);
      UNROLL for (Int r = 0; r < kRows; ++r) {
        float* to = p.sums_of<kStrips>(r, s);
        const float scale = x[r].scale;
        store(to, fma(__builtin_convertvector(low[r][s], Floats), a * scale, load(to)));
        store(to + kLanes, fma(__builtin_convertvector(high[r][s], Floats), b * scale, load(to + kLanes)));
      }
    }
  }
}

// The weights of kWidth columns for one input, from a matrix that is not int8.
INLINE Floats load_columns(const Matrix& matrix, Int column, Int input) {
  const char* at = matrix.column(column - column % kPanel + column % kLanes) + input * row_bytes(matrix.format);
  Floats low, high;
  if (matrix.format == kBfloat16) load_strip<kBfloat16>(at, low, high);
  else if (matrix.format == kFloat16) load_strip<kFloat16>(at, low, high);
  else load_strip<kFloat32>(at, low, high);
  return column & kLanes ? high : low;
}

// Measures the mean and standard deviation of each input's weights. Weights that are not finite count as zero, so that
// they spoil only their own columns.
inline void measure_inputs(const QuantizeCall& call, Int begin, Int end) {
  typedef double Doubles __attribute__((vector_size(kWidth * 8)));
  Doubles sums[kLanes][kParts] = {}, squares[kLanes][kParts] = {};
  for (Int column = 0; column < call.panels * kPanel; column += kWidth) {
    for (Int input = begin; input < end; ++input) {
      const Floats values = load_columns(call.source, column, input);
      const Doubles wide = __builtin_convertvector(magnitude(values) < kInfinity ? values : Floats{}, Doubles);
      sums[input - begin][column / kWidth % kParts] += wide;
      squares[input - begin][column / kWidth % kParts] += wide * wide;
    }
  }
  for (Int input = begin; input < end; ++input) {
    double mean = 0, square = 0;
    for (Int lane = 0; lane < kLanes; ++lane) {
      mean += sums[input - begin][lane / kWidth][lane % kWidth];
      square += squares[input - begin][lane / kWidth][lane % kWidth];
    }
    mean /= call.columns, square /= call.columns;
    call.target.moments[input] = mean;
    call.target.moments[call.target.depth + input] = std::sqrt(std::fmax(square - mean * mean, 1e-12 * square));
  }
}

inline void quantize_block(const QuantizeCall& call, Int column, Int first) {
  const float *means = call.target.moments + first, *spreads = means + call.target.depth;
  Floats values[kBlock] = {};
  for (Int k = 0; k < least(kBlock, call.source.inputs - first); ++k) {
    const float factor = spreads[k] > kLeastScale ? 1.f / kBlock / spreads[k] : 0;
    values[k] = (load_columns(call.source, column, first + k) - means[k]) * factor;
  }
  hadamard_across(values);
  Floats top = splat(kLeastScale * 127);
  for (Floats value : values) top = larger(magnitude(value), top);
  // Scales are rounded up to bfloat16, so that no quantized value exceeds 127.
  const Words scales = ((Words)(top * (1.f / 127)) + 0xffff) & 0xffff0000;
  const Floats inverse = 1.f / (Floats)scales;
  char* out = call.target.column(column) + first * row_bytes(kInt8);
  for (Int k = 0; k < kBlock; k += 4) {
    Words quads = {};
    UNROLL for (Int byte = 0; byte < 4; ++byte) {
      quads |= ((rounded(values[k + byte] * inverse) + kWeightOffset) & 0xff) << 8 * byte;
    }
    store(out + k * kPanel, quads);
  }
  char* halves = out + kBlock * kPanel + (column & kLanes ? 2 - 4 * kLanes : 0);
  for (Int lane = 0; lane < kWidth; ++lane) {
    store(halves + 4 * lane, uint16_t(std::isfinite(values[0][lane]) ? scales[lane] >> 16 : 0x7fc0));
  }
}

inline void quantize(const QuantizeCall& call) {
  if (!call.keep_moments) {
    parallel_runs(call.source.inputs, kLanes, [&](Int begin, Int end) { measure_inputs(call, begin, end); });
  }
  parallel_for(call.panels, [&](Int panel) {
    for (Int first = 0; first < call.source.inputs; first += kBlock) {
      for (Int lane = 0; lane < kPanel; lane += kWidth) quantize_block(call, panel * kPanel + lane, first);
    }
  });
}

inline void dequantize_column(const Matrix& matrix, Int column, float* out) {
  const float *means = matrix.moments, *spreads = means + matrix.depth;
  for (Int first = 0; first < matrix.inputs; first += kBlock) {
    const char* bytes = matrix.column(column) + first * row_bytes(kInt8);
    const uint32_t half = load<uint16_t>(bytes + kBlock * kPanel + (column & kLanes ? 2 - 4 * kLanes : 0));
    const Floats scale = (Floats)(Words{} + (half << 16));
    BlockValues values = {};
    for (Int k = 0; k < kBlock; ++k) {
      values[k / kWidth][k % kWidth] = uint8_t(bytes[k / 4 * 4 * kPanel + k % 4]) - kWeightOffset;
    }
    hadamard(values);
    for (Int v = 0, at = first; v < kBlock / kWidth; ++v, at += kWidth) {
      store_some(out + at, values[v] * scale * load(spreads + at) + load(means + at), matrix.inputs - at);
    }
  }
}
