"""A search together with the decoder's rows that it drives."""

from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddlegen.errors import GenerationError
from paddlegen.generation.decoder import Decoder, Prompt, Row
from paddlegen.generation.history import History, repeat_rows
from paddlegen.generation.recorder import Recorder
from paddlegen.generation.search import Result, Search
from paddlegen.generation.stops import Reason
from paddlegen.ops.arrays import integers


class Turn(NamedTuple):
    """One step of a search, as a few numbers that can travel to other ranks. Each list has an entry for each row."""

    parents: list[int]  # among the rows that the decoder ran
    tokens: list[int]
    reasons: list[int]


class Job:
    """At first it has one row for each prompt, so a prompt is computed once however many rows come of it."""

    def __init__(
        self,
        search: Search,
        prompts: Sequence[Prompt],
        decoder: Decoder,
        recorder: Recorder | None = None,
        first: int = 0,
    ) -> None:
        self.rows: list[Row] = [decoder.open(prompt) for prompt in prompts]
        self.places = [(prompt.index, first + place) for prompt in prompts for place in range(search.width)]
        self.results: list[Result] = []
        self.steps = 0
        self._search, self._decoder, self._recorder = search, decoder, recorder
        self._state = search.start(History.of_prompts(prompts), integers([[prompt.seed] for prompt in prompts]))
        for row in self.rows:
            row.stream = first

    def decide(self, logits: Tensor) -> Turn:
        """Steps the search, with one read of the device unless rows end."""
        copies = len(self.places) // len(self.rows)
        self._state, move = self._search.step(self._state, repeat_rows(logits, copies))
        columns = [move.tokens, move.reasons] + ([] if move.parents is None else [move.parents])
        tokens, reasons, *parents = paddle.concat(columns, 1).numpy().T.tolist()
        if self._recorder is not None:
            self._recorder.note(self.places, [row for row in self.rows for _ in range(copies)], move.scores)
        if any(reasons):
            results = self._search.results(self._state, reasons)
            for result in results:
                if result.reason == Reason.FAILED:
                    raise GenerationError(
                        f"Prompt {result.prompt} has no token to go on with after {self.steps} new ones: every token is "
                        "banned, or the logits hold NaN or infinity (remove_invalid_values=True mends those)."
                    )
            self.results += results
            if not all(reasons):
                self._state = self._search.keep(self._state, [row for row, reason in enumerate(reasons) if not reason])
        return Turn([row // copies for row in (parents[0] if parents else range(len(tokens)))], tokens, reasons)

    def follow(self, turn: Turn) -> None:
        """Makes the decoder's rows those that go on."""
        going = [index for index, reason in enumerate(turn.reasons) if not reason]
        # A row's last heir takes the row itself, and any others get forks.
        heirs = {turn.parents[index]: index for index in going}
        rows = []
        for index in going:
            parent = self.rows[turn.parents[index]]
            row = parent if heirs[turn.parents[index]] == index else self._decoder.fork(parent)
            row.tokens.append(turn.tokens[index])
            row.stream = self.places[index][1]
            rows.append(row)
        for index, row in enumerate(self.rows):
            if index not in heirs:
                self._decoder.close(row)
        self.rows, self.places = rows, [self.places[index] for index in going]
        self.steps += 1

    def close(self) -> None:
        for row in self.rows:
            self._decoder.close(row)
        self.rows = []
