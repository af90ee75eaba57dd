#ifdef __x86_64__
#define WIDTH 16
#define AVX512
#define KERNELS kAvx512
#define TARGET "avx2,fma,f16c,prfchw,avx512f,avx512dq,avx512bw,avx512vl"
#include "kernels.h"
#endif
