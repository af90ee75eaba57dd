// Vectors of WIDTH floats, and the arithmetic that the kernels share.
// The build forbids the compiler to fuse or reorder, so a value never depends on which loop produced it.

constexpr Int kWidth = WIDTH;
constexpr Int kParts = kLanes / kWidth;
constexpr float kInfinity = __builtin_inff();

typedef float Floats __attribute__((vector_size(WIDTH * 4)));
typedef int32_t Ints __attribute__((vector_size(WIDTH * 4)));
typedef uint32_t Words __attribute__((vector_size(WIDTH * 4)));
typedef uint16_t Halves __attribute__((vector_size(WIDTH * 2)));
typedef int16_t Shorts __attribute__((vector_size(WIDTH * 4)));
typedef uint8_t Bytes __attribute__((vector_size(WIDTH)));

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Vector>
INLINE void store(void* to, Vector value) {
  __builtin_memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// The first `count` floats, and `fill` in the other lanes. Any count is allowed.
INLINE Floats load_some(const float* from, Int count, float fill = 0) {
  if (count >= kWidth) return load(from);
  Floats value = splat(fill);
  for (Int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

INLINE void store_some(float* to, Floats value, Int count) {
  if (count >= kWidth) return store(to, value);
  for (Int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

#include "instructions.h"

// The microkernels leave a quarter of the registers for their operands.
constexpr int kAccumulators = kRegisters / 4 * 3;

// Four bytes from memory in every lane, whether they are a float or a pair of bfloat16.
INLINE Floats broadcast(const void* from) { return (Floats)(Words{} + load<uint32_t>(from)); }

// sums + a * b, where a lane of a and of b holds one number or, in kBfloat16Pairs, two.
template <Format kFormat>
INLINE Floats multiply_add(Floats a, Floats b, Floats sums) {
  if constexpr (kFormat == kBfloat16Pairs) return dot_pairs(a, b, sums);
  else return fma(a, b, sums);
}

INLINE Floats widen(Bytes signed_bytes) { return __builtin_convertvector(extend(signed_bytes), Floats); }

// Numbers that are too large become float16's largest.
INLINE Halves to_float16(Floats x) { return narrow(x > 65504.f ? splat(65504) : x < -65504.f ? splat(-65504) : x); }

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// The nearest integers, with no undefined result for a NaN.
INLINE Words rounded(Floats x) { return (Words)(x + 0x1.8p23f) - 0x4b400000; }

INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Exchanges the lanes whose numbers differ in this bit.
template <int kBit, class Vector>
INLINE Vector swapped(Vector value) {
#ifdef __clang__
  Vector result;
  UNROLL for (int lane = 0; lane < kWidth; ++lane) result[lane] = value[lane ^ kBit];
  return result;
#else
  return __builtin_shuffle(value, lane_numbers() ^ kBit);
#endif
}

template <int kBit = kWidth / 2, class Vector>
INLINE auto lane_sum(Vector value) {
  if constexpr (kBit == 0) return value[0];
  else return lane_sum<kBit / 2>(value + swapped<kBit>(value));
}

template <int kBit = kWidth / 2>
INLINE float lane_max(Floats value) {
  if constexpr (kBit == 0) return value[0];
  else return lane_max<kBit / 2>(larger(value, swapped<kBit>(value)));
}

// The sum of kLanes lanes, in one order for all register widths. It overwrites `parts`.
INLINE float sum_of_parts(Floats (&parts)[kParts]) {
  UNROLL for (Int half = kParts / 2; half > 0; half /= 2) {
    UNROLL for (Int part = 0; part < half; ++part) parts[part] += parts[part + half];
  }
  return lane_sum(parts[0]);
}

// The sum of term(i) for i = 0, kWidth, 2 kWidth, ... in kLanes lanes. Terms past `count` must be zero.
template <class Term>
INLINE float sum_over(Int count, const Term& term) {
  Floats parts[kParts] = {};
  for (Int at = 0; at < count; at += kLanes) {
    UNROLL for (Int part = 0; part < kParts; ++part) parts[part] += term(at + part * kWidth);
  }
  return sum_of_parts(parts);
}

// The maximum of `values`, ignoring NaNs.
inline float largest(const float* values, Int count) {
  Floats even = splat(-kInfinity), odd = even;
  Int at = 0;
  for (; at + 2 * kWidth <= count; at += 2 * kWidth) {
    even = larger(load(values + at), even);
    odd = larger(load(values + at + kWidth), odd);
  }
  for (; at < count; at += kWidth) even = larger(load_some(values + at, count - at, -kInfinity), even);
  return lane_max(larger(even, odd));
}

// Accurate to about one ULP, for x up to 88. Below -80 it returns zero, since denormals are slow.
INLINE Floats exp(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  const Floats shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f));
  const Floats whole = shifted - 0x1.8p23f;
  const Floats rest = fma(whole, splat(2.12194440e-4f), fma(whole, splat(-0.693359375f), x));
  Floats series = splat(1.f / 5040);
  UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = fma(series, rest, splat(term));
  }
#ifdef AVX512
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-80), _CMP_NLT_UQ), series, whole);
#else
  return x < -80.f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
#endif
}

INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (1.f + exp(of < -80.f ? splat(80.f) : -of)); }

// cap * tanh(x / cap). Near zero, where the exponential's form would cancel, it takes Cephes' polynomial.
INLINE Floats capped(Floats x, float cap) {
  const Floats size = magnitude(x * (1 / cap)), square = size * size, tail = exp(-2.f * size);
  Floats series = splat(-5.70498872745e-3f);
  UNROLL for (float term : {2.06390887954e-2f, -5.37397155531e-2f, 1.33314422036e-1f, -3.33332819422e-1f}) {
    series = fma(series, square, splat(term));
  }
  const Floats far = magnitude(cap * ((1.f - tail) / (1.f + tail)));
  return size < 0.625f ? fma(series * square, x, x) : x < 0.f ? -far : far;
}

INLINE Floats gelu(Floats x) {
  // Abramowitz and Stegun 7.1.26: erfc to within 1.5e-7.
  const Floats z = larger(x, -x) * 0.70710678f;
  const Floats t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
  Floats series = splat(1.061405429f);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = fma(series, t, splat(term));
  }
  const Floats tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.f ? tail : 1.f - tail);
}

template <Activation kActivation>
INLINE Floats activate(Floats x) {
  switch (kActivation) {
    case kRelu: return x < 0.f ? Floats{} : x;
    case kGelu: return gelu(x);
    case kGeluTanh: return times_sigmoid(x, 1.59576912f * fma(0.044715f * x, x * x, x));
    case kSilu: return times_sigmoid(x, x);
    default: return x;
  }
}

// Calls body.run<count>() for a count from 1 to kMost that is known only at run time.
template <int kMost, class Body>
INLINE void with_count(Int count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body.template run<kMost>();
}
