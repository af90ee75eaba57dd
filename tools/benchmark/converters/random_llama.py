"""A wide Llama with the given number of layers, in seeded bf16. Speed does not depend on what the weights know."""

import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

if __name__ == "__main__":
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=int(sys.argv[2]),
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
