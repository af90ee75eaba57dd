"""Methods, classes and functions that are kept for PaddleNLP's users."""
