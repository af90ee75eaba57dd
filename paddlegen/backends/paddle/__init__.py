"""Paddle's own operators: the backend for GPUs and exports, and the reference for the native kernels."""
