"""Finds how far an earlier run came, from its results file alone."""

import codecs
import io
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from paddlegen.cli._result_formats import Record, ResultFormat

_GENERATED = ("text", "finish_reason", "new_tokens")


class ExpectedRecord(NamedTuple):
    """What is known of a result before the model has run."""

    fields: Record  # all but those in _GENERATED, with the input's own first
    where: str  # the line of its prompt
    is_last: bool  # of its prompt's samples


class Finished(NamedTuple):
    prompts: int = 0  # from the start of the input, each with all its samples
    size: int = 0  # the bytes of the file that hold them
    mismatch: str | None = None  # why what follows is not this input's. None if it is, or is only cut off


def find_finished(file: BinaryIO, form: ResultFormat, expected: Iterable[ExpectedRecord]) -> Finished:
    """Checks each record in `file` against the input. A prompt whose results are cut off does not count."""
    finished, due, count, end = Finished(), iter(expected), 0, 0
    wanted = next(due, None)
    try:
        for record in form.read(file):
            if wanted is None:
                break
            _check(form, record, wanted)
            file.seek(-1, io.SEEK_CUR)
            if file.read(1) != b"\n":
                return finished
            count, end = count + 1, file.tell()
            if wanted.is_last:
                finished = Finished(finished.prompts + 1, end)
            wanted = next(due, None)
        file.seek(end)
        _check_rest(form, file.read(1 << 16), wanted, count)
    except ValueError as error:
        return finished._replace(mismatch=f"at result {count + 1}, {error}")
    return finished


def _check(form: ResultFormat, record: Record, wanted: ExpectedRecord) -> None:
    for name in (name for name in _GENERATED if name not in record):
        raise ValueError(f"the field {name!r} is missing")
    known = {name: value for name, value in record.items() if name not in _GENERATED}
    names = form.differences(known, wanted.fields)
    if own := [name for name in names if name not in ("sample", "prompt_tokens")]:
        raise ValueError(f"the field {own[0]!r} is not that of {wanted.where or 'the prompt'}")
    if "sample" in names:
        raise ValueError("the prompt has another number of samples")
    if names:
        raise ValueError("the prompt has another number of tokens, as under another model, --chat or --system")


def _check_rest(form: ResultFormat, rest: bytes, wanted: ExpectedRecord | None, count: int) -> None:
    """`rest` follows the last of `count` whole records. It will be dropped, so it must not be someone's other file."""
    rest = rest.strip(b"\0 \r\n")  # a crash may leave zeros at a file's end
    if rest and wanted is None:
        raise ValueError("the input has no more prompts")
    if wanted is not None and not count:
        own = {name: value for name, value in wanted.fields.items() if name != "prompt_tokens"}
        opening = (form.header + form.encode([own])).rstrip(b"},\t\r\n")
        rest, opening = (each.replace(b"\r", b"").lstrip(codecs.BOM_UTF8) for each in (rest, opening))
        if not rest.startswith(opening) and not opening.startswith(rest):
            raise ValueError("the text is not the start of a result for the first prompt")
