"""The speculative driver: guessed tokens are checked in one pass, and the search takes the steps that they got right.

The search sees the logits that plain decoding would give it, in the same order, so it returns the same tokens.
"""

from collections.abc import Sequence

from paddlegen.generation.decoder import Prompt, RewindingDecoder
from paddlegen.generation.driver import Listener
from paddlegen.generation.guessers import Guesser
from paddlegen.generation.job import Job
from paddlegen.generation.recorder import Recorder
from paddlegen.generation.request import Rules
from paddlegen.generation.search import Result


class Pace:
    """How far a row dares to guess: further after success, and less far and less often after failure."""

    def __init__(self, most: int) -> None:
        self._most, self._count = most, min(most, 3)
        self._failures = self._pause = 0

    def next_count(self) -> int:
        self._pause = max(self._pause - 1, 0)
        return 0 if self._pause else self._count

    def note(self, guessed: int, right: int) -> None:
        if not guessed:
            return
        self._count = min(2 * self._count + 1 if right == guessed else max(self._count // 2, right + 1), self._most)
        self._failures = 0 if right else self._failures + 1
        if self._failures > 2:
            self._pause = min(2 ** (self._failures - 2), 16)


def drive_guessing(
    rules: Rules,
    prompts: Sequence[Prompt],
    decoder: RewindingDecoder,
    guesser: Guesser,
    recorder: Recorder | None,
    listener: Listener | None,
) -> list[Result]:
    # Rows advance at different speeds, so each has a search of its own.
    jobs = [
        Job(rules.search(decoder.vocabulary, range(sample, sample + 1)), [prompt], decoder, recorder, sample)
        for prompt in prompts
        for sample in range(rules.width)
    ]
    paces, mesh = {job: Pace(guesser.most) for job in jobs}, decoder.mesh
    while going := [job for job in jobs if job.rows]:
        rows = [job.rows[0] for job in going]
        counts = [min(paces[job].next_count(), job.rows[0].prompt.limit - job.steps - 1) for job in going]
        # A draft model's last bits may differ between machines.
        guesses = mesh.pipeline.broadcast_object(mesh.stage.broadcast_object(guesser.guess(rows, counts)))
        for row, guess in zip(rows, guesses, strict=True):
            row.tokens += guess
        logits, at = decoder.steps(rows, [1 + len(guess) for guess in guesses]), 0
        if rules.cancelled is not None:
            rules.cancelled()  # asking passes it on to the stage that searches
        for job, row, guess in zip(going, rows, guesses, strict=True):
            del row.tokens[len(row.tokens) - len(guess) :]
            for right in range(len(guess) + 1):
                turn = job.settle(None if logits is None else logits[at + right : at + right + 1])
                if listener is not None:
                    listener(job.places, turn)
                job.follow(turn)
                if not job.rows or turn.tokens != guess[right : right + 1]:
                    break
            paces[job].note(len(guess), right)
            if job.rows:
                newest = row.tokens[-1]
                decoder.truncate(row, len(row.tokens) - 1)
                row.tokens.append(newest)
            at += 1 + len(guess)
    return [result for job in jobs for result in job.results]
