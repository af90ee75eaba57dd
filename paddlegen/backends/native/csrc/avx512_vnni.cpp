#ifdef __x86_64__
#define WIDTH 16
#define AVX512
#define VNNI
#define BASE kAvx512
#define KERNELS kAvx512Vnni
#define TARGET "avx2,fma,f16c,prfchw,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni"
#include "kernels.h"
#endif
