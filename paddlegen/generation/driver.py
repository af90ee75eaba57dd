"""The loop of plain `generate`."""

from collections.abc import Callable, Sequence

from paddlegen.generation.decoder import Decoder, Prompt
from paddlegen.generation.job import Job, Turn
from paddlegen.generation.recorder import Place, Recorder
from paddlegen.generation.request import Rules
from paddlegen.generation.search import Result

Listener = Callable[[Sequence[Place], Turn], None]


def drive(
    rules: Rules, prompts: Sequence[Prompt], decoder: Decoder, recorder: Recorder | None, listener: Listener | None
) -> list[Result]:
    job = Job(rules.search(decoder.vocabulary), prompts, decoder, recorder)
    while job.rows:
        turn = job.decide(decoder.step(job.rows))
        if listener is not None:
            listener(job.places, turn)
        job.follow(turn)
    return job.results
