"""Read text files however they were saved."""

import codecs
import os

from paddlegen.errors import InputError, PaddlegenError
from paddlegen.hub import read_bytes

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: str | os.PathLike[str], refusal: type[PaddlegenError] = InputError) -> str:
    return decode_text(read_bytes(path, refusal), str(path), refusal)


def decode_text(data: bytes, source: str, refusal: type[PaddlegenError] = InputError) -> str:
    """UTF-8, UTF-16 or UTF-32 as text with no byte-order mark, in which every line ends with a line feed alone."""
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, "replace")
    else:
        before, null, _ = text.partition("\0")
        if not null:
            return _with_line_feeds(text.removeprefix("\ufeff"))
    line = _with_line_feeds(before).count("\n") + 1
    raise refusal(f"{source}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.")


def _encoding_of(data: bytes) -> str:
    for encoding, marks in _MARKS.items():
        if data.startswith(marks):
            return encoding
    # Without a mark, UTF-16 shows in the zero halves of its spaces, line ends and Latin letters.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and abs(even - odd) * 20 > len(data):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
