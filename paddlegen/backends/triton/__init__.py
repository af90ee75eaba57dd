"""The GPU backend: Triton kernels, and what launches them.

Only `paddle_device.py`, `check.py` and the layers that have no kernel need Paddle. The rest reaches memory, streams and
graphs through a `Device`, so it also runs on a machine that has PyTorch in Paddle's place.
"""
