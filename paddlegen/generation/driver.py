"""The loop of plain `generate`."""

from collections import deque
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
    """With a micro-batch in flight for each stage of a pipeline, all stages work at once."""
    stages = decoder.mesh.pipeline
    shares = [stages.share(len(prompts), stage) for stage in range(stages.size)]
    search = rules.search(decoder.vocabulary)
    jobs = [Job(search, prompts[share.start : share.stop], decoder, recorder) for share in shares if share]
    for job in jobs:
        job.submit(decoder.step(job.rows))
    flying = deque(jobs)
    while flying:
        job = flying.popleft()
        turn = job.collect()
        if listener is not None:
            listener(job.places, turn)
        if rules.cancelled is not None and not decoder.mesh.is_last_stage:
            rules.cancelled()  # asking passes it on to the stage that searches
        job.follow(turn)
        if job.rows:
            job.submit(decoder.step(job.rows))
            flying.append(job)
    return [result for job in jobs for result in job.results]
