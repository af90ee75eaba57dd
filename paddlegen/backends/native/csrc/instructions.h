// The few operations on vectors that each instruction set spells in its own way.

#if defined(AVX512)
constexpr int kRegisters = 32;
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
INLINE Floats widen(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves); }
INLINE Halves narrow(Floats x) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Ints extend(Bytes bytes) { return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)bytes); }
#elif defined(AVX2)
constexpr int kRegisters = 16;
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Floats widen(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
INLINE Halves narrow(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Ints extend(Bytes bytes) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)bytes)); }
#elif defined(NEON)
constexpr int kRegisters = 32;
INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }
INLINE Floats widen(Halves halves) { return vcvt_f32_f16((float16x4_t)halves); }
INLINE Halves narrow(Floats x) { return (Halves)vcvt_f16_f32(x); }
INLINE Ints extend(Bytes bytes) { return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32((uint32_t)bytes)))); }
#else
constexpr int kRegisters = WIDTH > 8 ? 32 : 16;
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE bool any(Ints mask) {
  int32_t bits = 0;
  UNROLL for (int lane = 0; lane < WIDTH; ++lane) bits |= mask[lane];
  return bits;
}
INLINE Floats widen(Halves halves) {
  const Words bits = __builtin_convertvector(halves, Words);
  const Words size = (bits & 0x7fff) << 13;
  // The multiplication adjusts the exponent's bias, and also normalizes subnormal numbers.
  const Words finite = (Words)((Floats)size * 0x1p112f);
  return (Floats)((size >= 0x0f800000 ? size | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}
// For a NaN, or a number within float16's range.
INLINE Halves narrow(Floats x) {
  const Words size = (Words)x & 0x7fffffff;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Adding a half rounds to a multiple of float16's smallest number, and leaves that multiple in the low bits.
  const Words subnormal = (Words)((Floats)size + 0.5f) & 0x7ff;
  const Words bits = size > 0x7f800000 ? Words{} + 0x7e00 : size < (113 << 23) ? subnormal : normal;
  return __builtin_convertvector(bits | ((Words)x >> 16 & 0x8000), Halves);
}
INLINE Ints extend(Bytes bytes) { return (Ints)(__builtin_convertvector(bytes, Words) << 24) >> 24; }
#endif

// Narrows each lane to a byte. With AVX2, GCC's own conversion would extract the lanes one by one.
INLINE Bytes low_bytes(Words x) {
#ifdef AVX2
  const __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  const __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  return load<Bytes>(&joined);
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

// Rounds to the nearest, and on a tie to the even. The instruction flushes subnormal numbers, as the product would.
INLINE Halves to_bfloat16(Floats x) {
#ifdef BF16
  return (Halves)_mm512_cvtneps_pbh(x);
#else
  const Words bits = (Words)x;
  return __builtin_convertvector((x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16, Halves);
#endif
}

// Adds to each lane the dot product of its two bfloat16 numbers in a and in b. The plain form has the instruction's
// order and rounding, except that it keeps subnormal numbers.
INLINE Floats dot_pairs(Floats a, Floats b, Floats sums) {
#ifdef BF16
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
  sums = fma((Floats)((Words)a & 0xffff0000), (Floats)((Words)b & 0xffff0000), sums);
  return fma((Floats)((Words)a << 16), (Floats)((Words)b << 16), sums);
#endif
}

// x86 multiplies unsigned bytes by signed ones, so int8 weights are stored with this added.
constexpr int32_t kWeightOffset = 128;
#ifdef NEON
// Arm multiplies signed bytes, so it takes the offset off again.
constexpr int32_t kOffsetInProducts = 0;
INLINE Words for_products(Words weights) { return weights ^ 0x80808080; }
#else
constexpr int32_t kOffsetInProducts = kWeightOffset;
INLINE Words for_products(Words weights) { return weights; }
#endif

// Where products of bytes are first summed in pairs, in 16 bits, those of small weights can stay there for longer.
#if defined(VNNI) || defined(NEON)
constexpr bool kSumsPairs = false;
#else
constexpr bool kSumsPairs = true;
#endif

// In each 16 bits, the dot product of its two bytes of w and of x.
INLINE Shorts dot_byte_pairs(Words w, Words x) {
#if defined(AVX512)
  return (Shorts)_mm512_maddubs_epi16((__m512i)w, (__m512i)x);
#elif defined(AVX2)
  return (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
#else
  const Shorts even = (Shorts)(w & 0x00ff00ff) * ((Shorts)(x << 8) >> 8);
  return even + (Shorts)(w >> 8 & 0x00ff00ff) * ((Shorts)x >> 8);
#endif
}

INLINE Shorts add_byte_pairs(Shorts sums, Words w, Words x) {
#if defined(AVX2) || defined(AVX512)
  Shorts pairs;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(w), "v"(x));
  return sums;
#else
  return sums + dot_byte_pairs(w, x);
#endif
}

// The sum of each lane's two halves.
INLINE Ints join_pairs(Shorts pairs) {
#if defined(AVX512)
  return (Ints)_mm512_madd_epi16((__m512i)pairs, (__m512i)(Shorts{} + 1));
#elif defined(AVX2)
  return (Ints)_mm256_madd_epi16((__m256i)pairs, (__m256i)(Shorts{} + 1));
#else
  return ((Ints)pairs >> 16) + ((Ints)((Words)pairs << 16) >> 16);
#endif
}

// Adds to each lane the dot product of its four bytes of w and of x. Without a dot-product instruction, each pair of
// products is first summed in 16 bits; size_with_room leaves room for that. Most forms are assembly, because with
// intrinsics GCC copies and spills the sums.
INLINE Ints dot_bytes(Ints sums, Words w, Words x) {
#if defined(VNNI)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
#elif defined(AVX2) || defined(AVX512)
  Ints pairs;
  asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(pairs)
      : "v"(w), "v"(x), "v"(Shorts{} + 1));
#elif defined(DOTPROD)
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(w), "w"(x));
#elif defined(NEON)
  const int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
  sums = vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#else
  sums += join_pairs(dot_byte_pairs(w, x));
#endif
  return sums;
}
