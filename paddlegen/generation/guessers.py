"""Cheap guesses at a row's next tokens, for speculative decoding."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from paddle import Tensor

from paddlegen.generation.decoder import RewindingDecoder, Row
from paddlegen.ops import Draw, noise
from paddlegen.ops.arrays import integers


class Guesser(ABC):
    most: int  # tokens in one guess

    @abstractmethod
    def guess(self, rows: Sequence[Row], counts: Sequence[int]) -> list[list[int]]:
        """Up to `counts[i]` tokens for each row."""


class Lookup(Guesser):
    """Guesses that what followed a row's last few tokens the last time will follow them again."""

    # A single token matches too often to be worth the wider step.
    _SIZES = (4, 3, 2)

    def __init__(self, most: int) -> None:
        self.most = most
        self._known: dict[Row, tuple[list[int], dict[tuple[int, ...], int]]] = {}

    def guess(self, rows: Sequence[Row], counts: Sequence[int]) -> list[list[int]]:
        return [self._guess(row, count) if count else [] for row, count in zip(rows, counts, strict=True)]

    def _guess(self, row: Row, count: int) -> list[int]:
        text, after = self._known.setdefault(row, ([], {}))
        source = row.prompt.source.ids if row.prompt.source else []
        for token in row.tokens[len(text) - len(source) :] if text else source + row.tokens:
            for size in self._SIZES:
                after[tuple(text[-size:])] = len(text)
            text.append(token)
        for size in self._SIZES:
            start = after.get(tuple(text[-size:]))
            if start is not None and min(text[start : start + count]) >= 0:
                # A match that runs into the end is a loop, and goes round again.
                return (text[start : start + count] * count)[:count]
        return []


class Draft(Guesser):
    """Lets a small model go ahead. It draws with the very noise that the large one will, so they mostly agree."""

    most = 8

    def __init__(self, decoder: RewindingDecoder, how: Draw, context: int | None) -> None:
        self._decoder, self._how, self._context = decoder, how, context
        self._twins: dict[Row, tuple[Row, Tensor]] = {}

    def guess(self, rows: Sequence[Row], counts: Sequence[int]) -> list[list[int]]:
        for ended in self._twins.keys() - set(rows):
            self._decoder.close(self._twins.pop(ended)[0])
        twins = [self._caught_up(row) for row in rows]
        ends = [len(row.tokens) + count for row, count in zip(rows, counts, strict=True)]
        ends = [min(end, self._context or end) for end in ends]
        while going := [(twin, key) for (twin, key), end in zip(twins, ends, strict=True) if len(twin.tokens) < end]:
            logits = self._decoder.step([twin for twin, _ in going])
            assert logits is not None
            for index, (twin, key) in enumerate(going):
                step = len(twin.tokens) - len(twin.prompt.ids)
                twin.tokens.append(
                    self._decoder.vocabulary.draw(logits[index : index + 1], self._how, key, step)[0].item()
                )
        return [twin.tokens[len(row.tokens) :] for (twin, _), row in zip(twins, rows, strict=True)]

    def _caught_up(self, row: Row) -> tuple[Row, Tensor]:
        if row not in self._twins:
            key = noise.row_keys(integers([[row.prompt.seed]]), integers([[row.stream]]))
            self._twins[row] = self._decoder.open(row.prompt), key
        twin, key = self._twins[row]
        # All but the row's last token were either guessed right or copied before.
        self._decoder.truncate(twin, len(row.tokens) - 1)
        twin.tokens += row.tokens[len(twin.tokens) :]
        return twin, key
