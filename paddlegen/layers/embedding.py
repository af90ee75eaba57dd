"""The input embedding and the LM head. Under tensor parallelism, both are sharded along the vocabulary."""

from typing import Any

import numpy as np
from paddle import Tensor

from paddlegen.backends.operations import Norm, SoftCap
from paddlegen.backends.program import AllReduce
from paddlegen.checkpoint.source import Kind
from paddlegen.layers.weights import Part, Weights


class Embedding:
    """`norm(multiplier * scale * tokens[ids] + positions[position + offset])`. All but the tokens are optional.

    `inputs_embeds` take the place of `scale * tokens[ids]`.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        vocabulary: int,
        width: int,
        *,
        scale: float = 1.0,
        positions: str | None = None,
        length: int = 0,
        offset: int = 0,
        norm: Norm | None = None,
        multiplier: float = 1.0,
    ) -> None:
        self._multiplier = multiplier
        self.width, self._axis, self._scale, self._norm = width, weights.mesh.tensor, scale, norm
        share = self._axis.share(vocabulary)
        matrix = weights.matrix([Part(name, vocabulary, [share])], width, kind="table")
        self._tokens, self._positions = matrix.embedding(vocabulary, share.start), None
        if positions is not None:
            matrix = weights.matrix([Part.whole(positions, length + offset)], width, kind="table")
            self._positions = matrix.embedding(length, -offset)

    def lookup(self, ids: Any) -> Tensor:
        """The token embeddings, which `inputs_embeds` can replace."""
        x = self._tokens(ids) if self._axis.size == 1 else AllReduce(self._axis)(self._tokens(ids))
        return x if self._scale == 1 else x * self._scale

    def __call__(self, x: Tensor, positions: Any) -> Tensor:
        if self._multiplier != 1:
            x = x * self._multiplier
        if self._positions is not None:
            x = x + self._positions(positions)
        return x if self._norm is None else self._norm(x)


class Head:
    """`scale * (norm(x) @ weight + bias)`, in float32, for this rank's shard of the vocabulary.

    A `softcap` then bounds each logit, as `softcap * tanh(logit / softcap)`.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        vocabulary: int,
        width: int,
        *,
        norm: Norm | None = None,
        bias: np.ndarray | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        share = weights.mesh.tensor.share(vocabulary)
        kind: Kind = "head" if name.endswith("lm_head") else "table"
        matrix = weights.matrix([Part(name, vocabulary, [share])], width, kind=kind)
        bias = None if bias is None else bias.ravel()[share.start : share.stop]
        self._fused, self._plain = (matrix.linear(bias, each, gives_logits=True) for each in (norm, None))
        self._norm, self._scale = norm, scale
        self._softcap = SoftCap(weights.backend, softcap) if softcap else None

    def normalise(self, x: Tensor) -> Tensor:
        """Applies the final norm, which gives the last entry of `hidden_states`."""
        return x if self._norm is None else self._norm(x)

    def __call__(self, x: Tensor, normalised: bool = False) -> Tensor:
        logits = (self._plain if normalised else self._fused)(x)
        logits = logits if self._scale == 1 else logits * self._scale
        return logits if self._softcap is None else self._softcap(logits)
