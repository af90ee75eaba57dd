// All kernels for one instruction set. The including file defines WIDTH, KERNELS, the macros that instructions.h asks
// for and, for the compiler, TARGET. A set that adds one instruction to the set BASE compiles only the kernels that
// use it, which keeps the build short.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <initializer_list>
#include <tuple>

#include "instruction_sets.h"
#include "product.h"
#include "threads.h"

#if defined(AVX2) || defined(AVX512)
#include <immintrin.h>
#elif defined(NEON)
#include <arm_neon.h>
#endif

// The target is enabled only after the standard headers. The linker keeps any one copy of their inline functions, and
// that copy must not use instructions that this processor may lack.
#ifdef TARGET
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define USE_TARGET(name) PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#else
#define USE_TARGET(name) PRAGMA(GCC target(name))
#endif
USE_TARGET(TARGET)
#endif

namespace paddlegen {
namespace {
#include "simd.h"
#include "norm.h"
#include "tile.h"
#include "int8.h"
#include "grouped.h"
#include "linear.h"
#include "experts.h"
#include "cache.h"
#include "attention_tile.h"
#include "attention.h"

#ifdef BASE
// Each of these returns whether it has run the call.
template <class Call>
bool run_own(const Call&) {
  return false;
}

bool run_own(const LinearCall& call) { return linear(call), true; }
bool run_own(const ExpertLinearCall& call) { return expert_linear(call), true; }
bool run_own(const ExpertsCall& call) { return experts(call), true; }

#ifdef BF16
bool run_own(const AttendCall& call) {
  return call.format == kBfloat16Pairs && (attend_in<kBfloat16Pairs>(call), true);
}
#endif

#define X(name, Call)                    \
  void own_##name(const Call& call) {    \
    if (!run_own(call)) BASE.name(call); \
  }
FOR_EACH_KERNEL(X)
#undef X
#define X(name, Call) own_##name,
#else
#include "embed.h"
#include "int4.h"
#include "elementwise.h"
#include "recurrent.h"
#include "sampling.h"
#define X(name, Call) name,
#endif
}  // namespace

const Kernels KERNELS = {FOR_EACH_KERNEL(X) multiply};
#undef X
}  // namespace paddlegen

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
