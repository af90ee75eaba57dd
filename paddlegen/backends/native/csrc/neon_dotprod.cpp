#ifdef __aarch64__
#define WIDTH 4
#define NEON
#define DOTPROD
#define BASE kNeon
#define KERNELS kNeonDotprod
#ifdef __clang__
#define TARGET "dotprod"
#else
#define TARGET "arch=armv8.2-a+dotprod"
#endif
#include "kernels.h"
#endif
