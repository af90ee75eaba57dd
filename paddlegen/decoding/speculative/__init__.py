"""Speculative decoding: cheap draft tokens, which the search verifies in one forward pass."""
