"""How activations move between ranks around a block's products."""

from paddle import Tensor

from paddlegen.ops import Product


class Flow:
    """A single process: nothing moves."""

    def expand(self, product: Product, x: Tensor) -> Tensor:
        """A product whose outputs are shared out among the ranks."""
        return product(x)

    def contract(self, product: Product, x: Tensor, residual: Tensor) -> Tensor:
        """A product whose inputs are."""
        return product(x, residual)

    def enter(self, x: Tensor) -> Tensor:
        """From all tokens to those that this rank holds between blocks."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        return x
