"""Sampling, greedy search and beam search."""
