"""Reads and writes model weights: transformers' and Paddle's folders, GGUF files, quantized folders and adapters."""
