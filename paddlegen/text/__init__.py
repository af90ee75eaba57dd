"""Between text and token ids. Nothing here needs Paddle, unless tensors are asked for."""
