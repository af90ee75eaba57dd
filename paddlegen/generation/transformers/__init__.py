"""`generate` with transformers' arguments, defaults and results, for `paddlegen.hf`."""
