"""From logits to a token: processors, constraints, and the sampler over whole or sharded vocabularies."""
