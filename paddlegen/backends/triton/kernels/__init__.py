"""Triton kernels, each beside the function that gives its `Launch`.

No kernel is autotuned or specialized on a run-time value, and the order of each sum follows from the model's shapes
alone. That is what gives a row the same bits in any batch.

Masks are never made as `tensor & scalar`, which Triton's interpreter gives the wrong type.
"""
