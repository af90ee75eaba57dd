"""Weights on disk, in the forms that Hugging Face's and Paddle's libraries save."""
