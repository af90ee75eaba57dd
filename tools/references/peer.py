"""What the recorders need from another library's model."""

import abc
from typing import Any

import numpy as np

Tokens = list[int]
Options = dict[str, Any]


class Peer(abc.ABC):
    """One model in float32. It gets every prompt alone, so its own handling of padding plays no part."""

    seq2seq: bool
    decoder_start: int | None
    _noise = 0.0
    _random: np.random.RandomState

    @abc.abstractmethod
    def logits(self, prompt: Tokens, decoder_ids: Tokens | None) -> np.ndarray:
        """[length, vocabulary]"""

    @abc.abstractmethod
    def _generate(self, prompt: Tokens, options: Options) -> tuple[list[Tokens], list[float] | None]:
        """New tokens through the end token, and their scores where the library means the same by them as we do."""

    def generate(self, prompt: Tokens, options: Options, noise: float = 0.0) -> tuple[list[Tokens], list[float] | None]:
        """Takes paddlegen's options. Each logit is moved by up to `noise`, and the opposite way by `-noise`."""
        self._noise, self._random = noise, np.random.RandomState(0)
        try:
            return self._generate(prompt, options)
        finally:
            self._noise = 0.0

    def _jitter(self, shape: list[int]) -> np.ndarray:
        return (self._random.uniform(-1, 1, shape) * self._noise).astype(np.float32)
