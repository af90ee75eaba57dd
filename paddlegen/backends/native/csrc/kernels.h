// All kernels for one instruction set. The including file defines WIDTH, KERNELS and, for the compiler, TARGET.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <initializer_list>

#include "threads.h"

// The target is enabled only after the standard headers. The linker keeps any one copy of their inline functions, and
// that copy must not use instructions that this processor may lack.
#ifdef TARGET
#include <immintrin.h>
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
#include "linear.h"
#include "embed.h"
#include "elementwise.h"
#include "attention.h"
#include "sampling.h"
}  // namespace

#define X(name, Call) name,
const Kernels KERNELS = {FOR_EACH_KERNEL(X)};
#undef X
}  // namespace paddlegen

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
