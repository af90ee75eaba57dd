"""Tokenizers, chat templates and streaming detokenization. Only `return_tensors="pd"` imports Paddle."""
