"""A user's own Layer behind PaddleNLP's hooks."""
