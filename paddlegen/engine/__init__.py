"""Continuous batching: many requests, each with its own search, share every pass through the model."""
