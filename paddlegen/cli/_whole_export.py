"""`paddlegen generate` on an export that the engine cannot run step by step, such as one of the first format."""

from typing import TYPE_CHECKING, Any

from paddlegen.cli._completer import Completer, Outputs, PreparedRun, blaming, calls_of
from paddlegen.cli._prompts import EncodedPrompt
from paddlegen.errors import InputError

if TYPE_CHECKING:
    from paddlegen.export.runner import ExportedModel


def follow_whole_export(exported: "ExportedModel") -> None:
    """Runs on every rank but 0: receives rank 0's calls, and makes them too."""
    for arguments in exported._mesh.world.broadcast_object(None):
        exported._run(exported._read_call(**arguments))


class WholeExportCompleter(Completer):
    """Runs the program's own loop on one batch of prompts at a time, so it streams nothing."""

    def __init__(self, exported: "ExportedModel", flags: dict[str, Any], batch_size: int) -> None:
        super().__init__(flags)
        self._exported, self._batch_size = exported, batch_size

    def prepare(self, prompts: list[EncodedPrompt], streamed: bool = False) -> PreparedRun:
        samples = []
        for prompt in prompts:
            try:
                with blaming(prompt):
                    call = self._exported._read_call(**self._arguments([prompt]))
            except InputError as error:
                raise prompt.given.refusal(error) from error
            samples.append(call.plan.config.num_return_sequences)
        return PreparedRun(samples, lambda first: self._run(prompts, first))

    def _arguments(self, prompts: list[EncodedPrompt]) -> dict[str, Any]:
        from paddlegen.generation.text_requests import default_length, default_strategy

        asked = self._keywords(prompts)
        longest = self._exported._manifest.context_length if prompts[0].is_chat else None
        keywords = default_length(asked, self._exported._config, longest) | default_strategy(asked) | asked
        # An explicit mask, since a prompt may contain the padding id.
        ids, mask = [each.ids for each in prompts], [[1] * len(each.ids) for each in prompts]
        return {"input_ids": ids, "mask": mask, "generation_config": None, "keywords": keywords}

    def _run(self, prompts: list[EncodedPrompt], first: int) -> Outputs:
        from paddlegen.generation.text_requests import TextOptions
        from paddlegen.generation.transcript import TextRequest, Transcript
        from paddlegen.text.prompts import PromptKind

        exported, size = self._exported, self._batch_size
        batches = sorted(each[at : at + size] for each in calls_of(prompts, first) for at in range(0, len(each), size))
        calls = [self._arguments([prompts[index] for index in batch]) for batch in batches]
        exported._mesh.world.broadcast_object(calls)
        for batch, arguments in zip(batches, calls, strict=True):
            call = exported._read_call(**arguments)
            options = TextOptions(arguments["keywords"], call.plan, PromptKind.of(prompts[batch[0]].is_chat))
            for index, prompt, done in zip(batch, call.prompts, exported._run(call), strict=True):
                transcript = Transcript(TextRequest(prompt, options), exported.tokenizer)
                transcript.read(done)
                yield index, transcript.completions[0].text, transcript.completions
