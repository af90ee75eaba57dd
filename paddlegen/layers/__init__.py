"""The layers that model families are built from. Each loads this rank's shard of its weights, on any backend."""

from paddlegen import _paddle

_paddle.require()

from paddlegen.layers.attention import Context, CrossAttention, SelfAttention  # noqa: E402
from paddlegen.layers.embedding import Embedding, Head  # noqa: E402
from paddlegen.layers.mlp import MLP  # noqa: E402
from paddlegen.layers.stack import Network, Stack  # noqa: E402
from paddlegen.layers.weights import Weights  # noqa: E402

__all__ = ["MLP", "Context", "CrossAttention", "Embedding", "Head", "Network", "SelfAttention", "Stack", "Weights"]
