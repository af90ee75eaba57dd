"""How tokens are chosen: options, searches, logits processors, stop conditions, speculation and Quiet-STaR.

All of it runs on the host, on lists. Only the sampler, which is a backend operation, reads the logits.
"""
