"""Checks and times the Triton backend on a GPU machine that has PyTorch, and needs no Paddle."""
