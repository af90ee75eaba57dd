"""Exports whose forward pass and sampler are custom operators over the C++ kernels (backends/native/csrc/export)."""
