#define WIDTH 4
#define KERNELS kGeneric
#include "kernels.h"
