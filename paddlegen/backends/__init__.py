"""What runs a model: the program of a forward pass, and the backends that hold weights and execute it.

`native` is our C++ kernels for CPUs, and `triton` our kernels for GPUs. `paddle` is Paddle's own operators, for any
device and for exports. This file imports none of them, since `triton` must also load where there is no Paddle.
"""
