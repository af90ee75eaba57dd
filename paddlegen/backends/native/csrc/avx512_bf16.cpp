#ifdef __x86_64__
#define WIDTH 16
#define AVX512
#define BF16
#define BASE kAvx512Vnni
#define KERNELS kAvx512Bf16
#define TARGET "avx2,fma,f16c,prfchw,avx512f,avx512dq,avx512bw,avx512vl,avx512bf16"
#include "kernels.h"
#endif
