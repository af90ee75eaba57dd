"""Questions about whole rows of logits, of which a rank may hold only some columns."""

from typing import Any

from paddle import Tensor

from paddlegen.ops import Backend, Draw
from paddlegen.parallel.axis import Axis


class Vocabulary:
    """All columns are here."""

    offset = 0  # the token id of column 0
    axis = Axis()

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def size(self, logits: Tensor) -> int:
        return logits.shape[1]

    def whole(self, logits: Tensor) -> Tensor:
        return logits

    def own(self, logits: Tensor) -> Tensor:
        """The inverse of `whole`."""
        return logits

    def logsumexp(self, logits: Tensor) -> Tensor:
        return self.backend.logsumexp(logits)

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self.backend.top_k(logits, k)

    def draw(self, logits: Tensor, how: Draw, keys: Tensor, step: Any) -> tuple[Tensor, Tensor]:
        return self.backend.draw(logits, how, keys, step)
