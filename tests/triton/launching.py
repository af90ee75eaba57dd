"""Launches a compiled kernel on each GPU of driver.c, and then as a graph."""

import ctypes
import os
import sys
from types import SimpleNamespace

from paddlegen.backends.triton.cuda import Graph
from paddlegen.backends.triton.kernels.elementwise import scale_add
from paddlegen.backends.triton.launch import Pointer

STREAM = 0xDEF00000000

sys.setdlopenflags(os.RTLD_LAZY)  # Triton's launcher names more functions than driver.c has
if sys.argv[1] == "cpu torch":
    sys.modules["torch"] = SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: False))
x, addend, out = (Pointer(number << 40, "bfloat16") for number in (1, 2, 3))
launch = scale_add(x, out, 9, 2048, 0.5, addend)
for gpu in (0, 1):
    ctypes.CDLL("libcuda.so.1").choose_gpu(gpu)
    launch.run(STREAM)
Graph([launch]).run(STREAM)
