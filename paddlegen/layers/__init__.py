"""The layers that model families are built from. Each loads this rank's shard of its weights, on any backend."""

from paddlegen.layers.attention import Context, CrossAttention, SelfAttention
from paddlegen.layers.embedding import Embedding, Head
from paddlegen.layers.mlp import MLP
from paddlegen.layers.stack import Network, Stack
from paddlegen.layers.weights import Weights

__all__ = ["MLP", "Context", "CrossAttention", "Embedding", "Head", "Network", "SelfAttention", "Stack", "Weights"]
