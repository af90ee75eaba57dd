"""The key-value cache of an exported graph: padded, unpaged tensors that a traced loop can carry."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.attention import Rope
from paddlegen.backends.paddle.attention import PaddedBatch


class DenseBatch(PaddedBatch):
    """Every row has as many tokens as `query_places` has columns. `tensors` are each layer's keys, then its values."""

    def __init__(
        self,
        positions: Tensor,
        query_places: Tensor,
        key_places: Tensor,
        dtype: str,
        tensors: Sequence[Tensor],
        dynamic_after: int | None = None,
    ) -> None:
        super().__init__(positions, query_places, key_places, dtype)
        self._dynamic_after = dynamic_after
        self._past = list(tensors)
        self._tensors = dict(enumerate(tensors))

    @property
    def tensors(self) -> list[Tensor]:
        return [self._tensors[index] for index in range(len(self._tensors))]

    def _angles(self, rope: Rope) -> Tensor:
        if self._dynamic_after is None or not rope.growth:
            return super()._angles(rope)
        lengths = self._key_places.max(1, keepdim=True) + 1 + paddle.zeros_like(self._query_places)
        excess = paddle.clip(lengths - self._dynamic_after, min=0).astype("float32").reshape([-1, 1, 1])
        return super()._angles(rope) * (1 + rope.growth * excess) ** to_tensor(rope.exponents.astype("float32"))

    def _write(self, layer: int, *parts: Tensor) -> None:
        for index, new in enumerate(parts, 2 * layer):
            new = new.unsqueeze(2) if self._single else self._by_row(new).transpose([0, 2, 1, 3])
            self._tensors[index] = paddle.concat([self._past[index], new], 2) if self._past else new

    def _gather(self, layer: int, heads_first: bool) -> tuple[Tensor, Tensor]:
        keys, values = self._tensors[2 * layer], self._tensors[2 * layer + 1]
        return (keys, values) if heads_first else (keys.transpose([0, 2, 1, 3]), values.transpose([0, 2, 1, 3]))
