"""The two ends of a model. Each rank of a tensor group has a share of the vocabulary."""

from typing import Any

import numpy as np
from paddle import Tensor

from paddlegen.layers.weights import Part, Weights
from paddlegen.ops import Norm
from paddlegen.ops.arrays import integers
from paddlegen.ops.stock import cast


class Embedding:
    """`norm(scale * tokens[ids] + positions[position + offset])`, of which only the tokens are a must."""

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
    ) -> None:
        self._axis = weights.mesh.tensor
        self._share = self._axis.share(vocabulary)
        self._tokens = weights.matrix([Part(name, vocabulary, [self._share])], width, kind="table")
        self._positions = None
        if positions is not None:
            rows = length + offset
            self._positions = weights.matrix([Part(positions, rows, [range(rows)])], width, kind="table")
        self._scale, self._offset, self._norm = scale, offset, norm

    def lookup(self, ids: Any) -> Tensor:
        """What `inputs_embeds` stands for."""
        if self._axis.size == 1:
            x = self._tokens.rows(ids)
        else:
            local = ids - self._share.start
            own = ((local >= 0) & (local < len(self._share))).astype("int64")
            x = self._tokens.rows(local * own)
            x = self._axis.sum(x * integers(own).astype(x.dtype).unsqueeze(1))
        return x if self._scale == 1 else x * self._scale

    def __call__(self, x: Tensor, positions: Any) -> Tensor:
        if self._positions is not None:
            x = x + self._positions.rows(positions + self._offset)
        return x if self._norm is None else self._norm(x)


class Head:
    """`scale * (norm(x) @ weight + bias)`, in float32, for this rank's share of the vocabulary."""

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
    ) -> None:
        share = weights.mesh.tensor.share(vocabulary)
        kind = "head" if name.endswith("lm_head") else "table"
        matrix = weights.matrix([Part(name, vocabulary, [share])], width, kind=kind)  # type: ignore[arg-type]
        bias = None if bias is None else bias.ravel()[share.start : share.stop]
        self._fused, self._plain = matrix.product(bias, norm), matrix.product(bias)
        self._norm, self._scale = norm, scale

    def normalise(self, x: Tensor) -> Tensor:
        """The last hidden state, as the outputs show it."""
        return x if self._norm is None else self._norm(x)

    def __call__(self, x: Tensor, normalised: bool = False) -> Tensor:
        logits = cast((self._plain if normalised else self._fused)(x), "float32")
        return logits if self._scale == 1 else logits * self._scale
