"""Our C++ kernels, for CPUs."""
