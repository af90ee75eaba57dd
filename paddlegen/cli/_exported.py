"""`paddlegen generate` on an export."""

import glob
import os
from typing import Any

import click

from paddlegen.cli._loading import start_paddle
from paddlegen.cli._prompts import EncodedPrompt
from paddlegen.cli._writer import Outputs, ResultRecord, Writer
from paddlegen.errors import InputError

_BATCH_SIZE = 16  # small, since an export pads its batch and runs it until the last row ends


def open_export(path: str, flags: dict[str, Any], layout: dict[str, Any]) -> Any:
    """The `ExportedModel` with this prefix, or None if there is none."""
    # A cheap check first, so that a mistyped model name is reported without waiting for Paddle's import.
    if os.path.isdir(path) or not glob.glob(glob.escape(os.path.expanduser(path)) + ".*json"):
        return None
    start_paddle(flags.get("device"), flags.get("threads"))

    from paddlegen.export.runner import ExportedModel, is_export

    if not is_export(path):
        return None
    for name in sorted(flags.keys() - {"device", "batch_size"}):
        raise click.UsageError(f"--{name.replace('_', '-')} does not apply to an export.")
    if any(layout.get(axis, 1) > 1 for axis in ("pipeline", "sequence", "data")) or layout.get("sequence_mode"):
        raise click.UsageError("Of the parallel flags, only --tensor-parallel applies to an export.")
    exported = ExportedModel(path)
    if exported._mesh.tensor.size != layout.get("tensor", 1):
        raise click.UsageError(f"{path} was exported for one process, so it does not take --tensor-parallel.")
    if exported.tokenizer is None:
        raise InputError(f"The export {path} has no tokenizer, so it takes only ids, through paddlegen.ExportedModel.")
    return exported


def follow_export(exported: Any) -> None:
    """Runs on every rank but 0: receives rank 0's calls, and makes them too."""
    for call in exported._mesh.world.broadcast_object(None):
        exported._run(exported._read_call(**call))


class ExportWriter(Writer):
    def __init__(self, exported: Any, flags: dict[str, Any], batch_size: int | None) -> None:
        from paddlegen.generation.text_requests import default_length, default_strategy

        super().__init__(flags)
        self._exported, self._batch_size = exported, batch_size or _BATCH_SIZE
        self._keywords = default_length(flags, exported._config) | default_strategy(flags) | flags

    def start(self, requests: list[EncodedPrompt], streamed: bool = False) -> Outputs:
        for request in requests:
            try:
                self._exported._read_call(**self._arguments([request]))
            except InputError as error:
                raise request.prompt.refusal(error) from error
        return self._run(requests)

    def _arguments(self, requests: list[EncodedPrompt]) -> dict[str, Any]:
        # An explicit mask, since a prompt may contain the padding id.
        ids, mask = [each.ids for each in requests], [[1] * len(each.ids) for each in requests]
        return {"input_ids": ids, "mask": mask, "generation_config": None, "keywords": dict(self._keywords)}

    def _run(self, requests: list[EncodedPrompt]) -> Outputs:
        from paddlegen.generation.transcript import Transcript

        exported, starts = self._exported, range(0, len(requests), self._batch_size)
        batches = [self._arguments(requests[start : start + self._batch_size]) for start in starts]
        exported._mesh.world.broadcast_object(batches)
        for start, arguments in zip(starts, batches, strict=True):
            call = exported._read_call(**arguments)
            for index, (prompt, done) in enumerate(zip(call.prompts, exported._run(call), strict=True), start):
                transcript = Transcript(prompt, call.plan.config, requests[index].is_chat, exported.tokenizer)
                transcript.read(done)
                yield index, transcript.completions[0].text, list(map(ResultRecord.of, transcript.completions))
