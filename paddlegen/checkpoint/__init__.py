"""Read and write model weights, in the formats of transformers, PaddleNLP and PaddleFormers."""
