"""A search together with the decoder's rows that it drives."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from paddle import Tensor

from paddlegen.errors import GenerationError
from paddlegen.generation import shortcut
from paddlegen.generation.decoder import Decoder, Prompt, Row
from paddlegen.generation.history import History, repeat_rows
from paddlegen.generation.recorder import Recorder
from paddlegen.generation.search import Result, Search
from paddlegen.generation.stops import Reason
from paddlegen.ops.arrays import columns_on_host, integers
from paddlegen.parallel.links import portable


class Turn(NamedTuple):
    """One step of a search, as a few numbers that can travel to other ranks. Each list has an entry for each row."""

    parents: list[int]  # among the rows that the decoder ran
    tokens: list[int]
    reasons: list[int]
    logprobs: list[float]  # when sampling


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
        copies = 1 if decoder.shares_prompts else search.width
        self.rows: list[Row] = [decoder.open(prompt) for prompt in prompts for _ in range(copies)]
        self.places = [(prompt.index, first + place) for prompt in prompts for place in range(search.width)]
        self.results: list[Result] = []
        self.steps = 0
        self._turn: Any = None
        self._shortcut: shortcut.Shortcut | None = None
        self._search, self._decoder, self._recorder = search, decoder, recorder
        self._state = search.start(History.of_prompts(prompts), integers([[prompt.seed] for prompt in prompts]))
        for index, row in enumerate(self.rows):
            row.stream = first + index % copies

    def settle(self, logits: Tensor | Turn | None) -> Turn:
        """One step of the search, from its logits or from what `quick_turns` made of them.

        Only the last stage of a pipeline has either, but every rank gets the turn.
        """
        self.submit(logits)
        return self.collect()

    def submit(self, logits: Tensor | Turn | None) -> None:
        """The first half of `settle`, which waits for no other stage."""
        mesh = self._decoder.mesh
        if logits is None:
            return
        if mesh.pipeline.size == 1:
            self._turn = self._decide(logits)
            return
        known = len(self.results)
        try:
            self._turn = self._decide(logits)
        except Exception as error:
            self._turn = error
            mesh.from_last_stage(portable(error))
        else:
            notes = [self._recorder.notes[place][-1] for place in self.places] if self._recorder else []
            mesh.from_last_stage((self._turn, self.results[known:], notes))

    def collect(self) -> Turn:
        """The second half."""
        news = self._turn if self._decoder.mesh.is_last_stage else self._decoder.mesh.from_last_stage(None)
        if isinstance(news, Exception):
            raise news
        if isinstance(news, Turn):
            return news
        turn, results, notes = news
        self.results += results
        if self._recorder is not None:
            for place, note in zip(self.places, notes, strict=True):
                self._recorder.notes[place].append(note)
        return turn

    def _decide(self, logits: Tensor | Turn) -> Turn:
        return logits if isinstance(logits, Turn) else quick_turns([self], logits)[0] or self._search_step(logits)

    def _search_step(self, logits: Tensor) -> Turn:
        """With one read of the device, unless rows end."""
        if self._shortcut is not None:
            self._state = self._search.catch_up(self._state, self._shortcut)
        copies = len(self.places) // len(self.rows)
        self._state, move = self._search.step(self._state, repeat_rows(logits, copies))
        sampled = move.parents is None
        tokens, reasons, third = columns_on_host(move.tokens, move.reasons, move.logprobs if sampled else move.parents)
        if self._recorder is not None:
            self._recorder.note(self.places, [row for row in self.rows for _ in range(copies)], move.scores)
        if any(reasons):
            results = self._search.results(self._state, reasons)
            for result in results:
                if result.reason == Reason.FAILED:
                    raise GenerationError(
                        f"Prompt {result.prompt} cannot go on after {self.steps} new tokens: every token is "
                        "banned, or the logits hold NaN or infinity (remove_invalid_values=True mends those)."
                    )
            self.results += results
            if not all(reasons):
                self._state = self._search.keep(self._state, [row for row, reason in enumerate(reasons) if not reason])
        self._shortcut = None if self._recorder or all(reasons) else self._search.shortcut(self._state)
        parents = [row // copies for row in (range(len(tokens)) if sampled else third)]
        return Turn(parents, tokens, reasons, third if sampled else [])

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


def quick_turns(jobs: Sequence[Job], logits: Tensor) -> list[Turn | None]:
    """The turn of each job that gets by on its shortcut. `logits` has the rows of all, end to end."""
    starts = itertools.accumulate((len(job.rows) for job in jobs), initial=0)
    shortcuts = [(job._shortcut, start) for job, start in zip(jobs, starts, strict=False) if job._shortcut]
    taken = shortcut.take(shortcuts, logits, jobs[0]._decoder.vocabulary)
    return [
        Turn(list(range(way.rows)), way.tokens[-1], [0] * way.rows, way.logprobs[-1]) if way and way in taken else None
        for way in (job._shortcut for job in jobs)
    ]
