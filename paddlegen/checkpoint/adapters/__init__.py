"""LoRA adapters as peft and PaddleNLP save them, which are merged into the base model's weights at load."""
