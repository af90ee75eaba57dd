"""Exports on the command line. One that the engine cannot run step by step serves only `paddlegen generate`."""

import glob
import os
from typing import Any

import click

from paddlegen.cli._loading import start_paddle
from paddlegen.cli._prompts import EncodedPrompt
from paddlegen.cli._writer import Job, Outputs, Writer, blaming, calls_of
from paddlegen.errors import InputError

BATCH_SIZE = 16  # small, since an export pads its batch and runs it until the last row ends


def may_be_export(path: str) -> bool:
    """A cheap check, which needs no Paddle."""
    return not os.path.isdir(path) and bool(glob.glob(glob.escape(os.path.expanduser(path)) + ".*json"))


def open_export(path: str, flags: dict[str, Any], layout: dict[str, Any]) -> Any:
    """The `ExportedModel` with this prefix, or None if there is none."""
    # First, so that a mistyped model name is reported without waiting for Paddle's import.
    if not may_be_export(path):
        return None
    start_paddle(flags.get("device"), flags.get("threads"))

    from paddlegen.export.runner import ExportedModel
    from paddlegen.hub import is_export

    if not is_export(path):
        return None
    for name in sorted(flags.keys() - {"device", "threads", "batch_size", "parse_special_tokens", "tool_format"}):
        raise click.UsageError(f"--{name.replace('_', '-')} does not apply to an export.")
    other_axes = any(layout.get(axis, 1) > 1 for axis in ("pipeline", "sequence", "data"))
    if other_axes or layout.get("sequence_mode") or layout.get("expert_parallel"):
        raise click.UsageError("Of the parallel flags, only --tensor-parallel applies to an export.")
    exported = ExportedModel(path)
    if exported._mesh.tensor.size != layout.get("tensor", 1):
        raise click.UsageError(f"{path} was exported for one process, so it does not take --tensor-parallel.")
    if exported.tokenizer is None:
        raise InputError(f"The export {path} has no tokenizer, so it takes only ids, through paddlegen.ExportedModel.")
    return exported


def export_or_name(name: str, flags: dict[str, Any], layout: dict[str, Any]) -> Any:
    """For chat and serve, where as in `LLM` a cached model outranks an export that is named after it."""
    if not may_be_export(name):
        return name
    from paddlegen.hub import names_export

    is_meant = names_export(name, flags.get("revision"), flags.get("cache_dir"))
    return open_export(name, flags, layout) if is_meant else name


def follow_export(exported: Any) -> None:
    """Runs on every rank but 0: receives rank 0's calls, and makes them too."""
    for call in exported._mesh.world.broadcast_object(None):
        exported._run(exported._read_call(**call))


class ExportWriter(Writer):
    def __init__(self, exported: Any, flags: dict[str, Any], batch_size: int) -> None:
        super().__init__(flags)
        self._exported, self._batch_size = exported, batch_size

    def prepare(self, requests: list[EncodedPrompt], streamed: bool = False) -> Job:
        samples = []
        for request in requests:
            try:
                with blaming(request):
                    call = self._exported._read_call(**self._arguments([request]))
            except InputError as error:
                raise request.prompt.refusal(error) from error
            samples.append(call.plan.config.num_return_sequences)
        return Job(samples, lambda first: self._run(requests, first))

    def _arguments(self, requests: list[EncodedPrompt]) -> dict[str, Any]:
        from paddlegen.generation.text_requests import default_length, default_strategy

        given = self._keywords(requests)
        longest = self._exported._manifest.context_length if requests[0].is_chat else None
        keywords = default_length(given, self._exported._config, longest) | default_strategy(given) | given
        # An explicit mask, since a prompt may contain the padding id.
        ids, mask = [each.ids for each in requests], [[1] * len(each.ids) for each in requests]
        return {"input_ids": ids, "mask": mask, "generation_config": None, "keywords": keywords}

    def _run(self, requests: list[EncodedPrompt], first: int) -> Outputs:
        from paddlegen.generation.text_requests import TextOptions
        from paddlegen.generation.transcript import TextRequest, Transcript
        from paddlegen.text.prompts import PromptKind

        exported, size = self._exported, self._batch_size
        batches = sorted(each[at : at + size] for each in calls_of(requests, first) for at in range(0, len(each), size))
        calls = [self._arguments([requests[index] for index in batch]) for batch in batches]
        exported._mesh.world.broadcast_object(calls)
        for batch, arguments in zip(batches, calls, strict=True):
            call = exported._read_call(**arguments)
            options = TextOptions(arguments["keywords"], call.plan, PromptKind.of(requests[batch[0]].is_chat))
            for index, prompt, done in zip(batch, call.prompts, exported._run(call), strict=True):
                transcript = Transcript(TextRequest(prompt, options), exported.tokenizer)
                transcript.read(done)
                yield index, transcript.completions[0].text, transcript.completions
