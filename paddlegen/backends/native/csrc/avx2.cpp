#ifdef __x86_64__
#define WIDTH 8
#define AVX2
#define KERNELS kAvx2
#define TARGET "avx2,fma,f16c,prfchw"
#include "kernels.h"
#endif
