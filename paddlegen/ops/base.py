"""What a backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from paddle import Tensor

# In the order of the kernels' enum.
ACTIVATIONS = ("identity", "relu", "gelu", "gelu_tanh", "silu")


class Norm(ABC):
    """RMS norm, or with `centered` layer norm. A weight of shape [groups, size] norms each run of `size` columns by
    itself, and leaves the columns after them as they are."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...


class Product(Protocol):
    """`activation(norm(x) @ matrix + bias) + residual`, for x of shape [tokens, inputs]."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


class Matrix(ABC):
    """Weights of shape [outputs, inputs], made of parts that lie side by side.

    A gated one has two parts, and its product is `activation(first) * second`.
    """

    inputs: int
    outputs: int
    nbytes: int

    @abstractmethod
    def product(
        self, bias: np.ndarray | None = None, norm: Norm | None = None, activation: str = "identity"
    ) -> Product:
        """The function that multiplies by this matrix."""

    @abstractmethod
    def rows(self, ids: np.ndarray | Tensor) -> Tensor:
        """The weights of these outputs, as an embedding gives them."""

    @abstractmethod
    def part(self, index: int) -> np.ndarray:
        """A copy of one part, as it was given or in a wider dtype. From int8, the values that stand for it."""


class Draw(NamedTuple):
    """How to choose a token. In a traced graph, the first three may be tensors of shape [1]."""

    temperature: Any = 0.0  # 0 takes the best token
    top_k: Any = 0  # 0 sets no limit; tokens that tie with the k-th stay
    top_p: Any = 1.0  # a token stays while the likelier ones hold less than this
    min_p: float = 0.0


class Backend(ABC):
    """Makes a model's weights, and works on float32 logits of shape [rows, vocabulary]."""

    name: str
    dtype = "float32"  # of activations
    quantize: str | None = None  # or "int8"

    @abstractmethod
    def matrix(self, parts: Sequence[np.ndarray], gated: bool = False) -> Matrix: ...

    @abstractmethod
    def norm(self, weight: np.ndarray, bias: np.ndarray | None, centered: bool, epsilon: float) -> Norm: ...

    @abstractmethod
    def logsumexp(self, logits: Tensor) -> Tensor:
        """Shape [rows, 1]."""

    @abstractmethod
    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest of each row in falling order, and their columns."""

    @abstractmethod
    def draw(self, logits: Tensor, how: Draw, keys: Tensor, step: Any, first_id: int = 0) -> tuple[Tensor, Tensor]:
        """A token for each row and its log-probability before the temperature, both of shape [rows, 1].

        The token is a function of the row's logits, its key and the step. Column 0 is the token `first_id`.
        A row that allows no draw gets a NaN.
        """
