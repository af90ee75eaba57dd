"""Paddle's own operators: the backend for exports and for devices without our kernels, and the kernels' reference."""
