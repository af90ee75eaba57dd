"""`echo`: the prompt and its log-probabilities in front of a completion, which evaluation harnesses ask for."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from paddlegen.decoding.results import Done, Token
from paddlegen.engine.request import EngineRequest
from paddlegen.generation.transcript import Delta
from paddlegen.text.incremental import IncrementalDecoder

_SLACK = 8  # characters that tokenizing may have dropped before a token


class Echo:
    """`scoring` has a request for each prompt of two tokens or more, or none if no log-probabilities are wanted.

    Those requests run before the completions, which then find their prompts in the prefix cache.
    """

    def __init__(
        self, tokenizer: Any, given: Sequence[Any], prompts: Sequence[list[int]], scoring: list[EngineRequest]
    ) -> None:
        self.scoring = scoring
        self._tokenizer, self._given, self._prompts = tokenizer, given, prompts
        self._scored_places = [place for place, ids in enumerate(prompts) if len(ids) > 1]
        self._scored: dict[int, list[Token]] = {}

    def note(self, index: int, done: Done) -> None:
        self._scored[self._scored_places[index]] = done.results[0].tokens

    def deltas(self, place: int) -> Iterator[Delta]:
        """A delta for each token of a prompt. A token without a log-probability, such as the first, has NaN."""
        ids, given, scored = self._prompts[place], self._given[place], self._scored.pop(place, [])
        decoder, offset = IncrementalDecoder(self._tokenizer, skip_special_tokens=False), 0
        for at, token in enumerate(ids):
            last = at == len(ids) - 1
            text = decoder.push([token]) + (decoder.flush() if last else "")
            if isinstance(given, str):
                # The text stays as it was sent, whatever the tokenizer has added or normalized.
                end = len(given) if last else _end_of(text, given, offset)
                text, offset = given[offset:end], end
            yield Delta(0, text, scored[at - 1] if at and scored else Token(token, math.nan, {}))


def _end_of(piece: str, text: str, offset: int) -> int:
    """Where a token's text ends in the prompt, or `offset` if it is not there."""
    if text.startswith(piece, offset):
        return offset + len(piece)
    start = text.find(piece.strip(), offset, offset + len(piece) + _SLACK)
    return offset if start < 0 else start + len(piece.strip())
