#ifdef __aarch64__
#define WIDTH 4
#define NEON
#define KERNELS kNeon
#include "kernels.h"
#endif
