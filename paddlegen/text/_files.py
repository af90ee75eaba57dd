"""Read text files in UTF-8, UTF-16 or UTF-32, with any line endings."""

import json
import os

from paddlegen.errors import InputError, PaddlegenError
from paddlegen.hub import read_bytes


def read_text(path: str | os.PathLike[str], refusal: type[PaddlegenError] = InputError) -> str:
    return decode_text(read_bytes(path, refusal), str(path), refusal)


def decode_text(data: bytes, source: str, refusal: type[PaddlegenError] = InputError) -> str:
    """Decodes `data`, without its byte-order mark and with LF line endings. `source` names it in errors."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        cause = "this is not UTF-8 or UTF-16 text. Save it as UTF-8"
    else:
        before, null, _ = text.partition("\0")
        cause = "this has a NUL character, as binary or damaged files do. Remove it"
        if not null:
            return _with_line_feeds(text)
    line = _with_line_feeds(before).count("\n") + 1
    raise refusal(f"{source}, line {line}: {cause}.")


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
