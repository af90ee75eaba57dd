"""`paddlegen generate` on an export."""

import glob
import os
from typing import Any

import click

from paddlegen.cli._loading import start_paddle
from paddlegen.cli._prompts import Request
from paddlegen.cli._writer import Outputs, Result, Writer
from paddlegen.errors import InputError

_BATCH_SIZE = 16  # a program pads its batch, and runs it until the last row ends


def open_export(path: str, flags: dict[str, Any], layout: dict[str, Any]) -> Any:
    """The `ExportedModel` with this prefix, or None if there is none."""
    # A glance first, so that other names need not wait for Paddle to have their mistakes found.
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
    """For the ranks other than the first, which make the calls that it makes."""
    for call in exported._mesh.world.broadcast_object(None):
        exported.generate(**call)


class ExportWriter(Writer):
    def __init__(self, exported: Any, flags: dict[str, Any], batch_size: int | None) -> None:
        from paddlegen.engine.orders import default_length, default_strategy

        super().__init__(flags)
        self._exported, self._batch_size = exported, batch_size or _BATCH_SIZE
        self._keywords = default_length(flags, exported._config) | default_strategy(flags) | flags
        self._keywords |= {"return_dict_in_generate": True, "trunc_input": True}

    def start(self, requests: list[Request], streamed: bool = False) -> Outputs:
        from paddlegen.engine.task import Options, Order

        orders = []
        for request in requests:
            try:
                read = self._exported._read_request([request.ids], [[1] * len(request.ids)], None, dict(self._keywords))
            except InputError as error:
                raise request.prompt.refusal(error) from error
            options = Options(self._keywords, read.rules.config, direct=True)
            orders.append(Order(read.prompts[0], options, continues=not request.is_chat and read.source is None))
        return self._run(orders)

    def _run(self, orders: list[Any]) -> Outputs:
        from paddlegen.engine.direct import inputs_of, outcomes
        from paddlegen.engine.transcript import Transcript

        starts = range(0, len(orders), self._batch_size)
        calls = [inputs_of(orders[start : start + self._batch_size]) | self._keywords for start in starts]
        self._exported._mesh.world.broadcast_object(calls)
        for start, call in zip(starts, calls, strict=True):
            for place, done in enumerate(outcomes(self._exported.generate(**call), len(call["input_ids"])), start):
                transcript = Transcript(orders[place], self._exported.tokenizer)
                transcript.read(done)
                yield place, transcript.completions[0].text, list(map(Result.of, transcript.completions))
