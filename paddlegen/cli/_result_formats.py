"""The formats of a results file: JSON Lines, CSV and TSV. Each can read back what it wrote."""

import codecs
import csv
import io
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

Record = dict[str, Any]
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# JSON allows these inside a string, but many readers of lines split at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
# What a spreadsheet would run as a formula. Apostrophes before it match too, so that the escape can be undone.
_FORMULA = re.compile(r"'*[\t\r\n]*(?![+-]\d+([.,]\d+)?([eE][+-]?\d+)?\Z)[=+@-]")


class ResultFormat(ABC):
    header = b""

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> bytes:
        """Whole lines."""

    @abstractmethod
    def read(self, file: BinaryIO) -> Iterator[Record]:
        """Yields each whole record, with `file` positioned just after it. Raises ValueError at anything else.

        It ends quietly at a last record that is cut off.
        """

    @abstractmethod
    def differences(self, record: Record, fields: Record) -> list[str]:
        """The names in which a record that was read differs from one that is written with just these fields."""


class JsonLines(ResultFormat):
    def encode(self, records: Sequence[Record]) -> bytes:
        return _utf8("".join(json.dumps(one, ensure_ascii=False).translate(_LINE_BREAKS) + "\n" for one in records))

    def read(self, file: BinaryIO) -> Iterator[Record]:
        for line in filter(bytes.strip, file):
            try:
                record = json.loads(line.decode("utf-8-sig"))
            except (ValueError, RecursionError):
                record = None
            if isinstance(record, dict):
                yield record
            # An editor may have ended a cut-off line. A CR inside one shows that it is several lines.
            elif (line.endswith(b"\n") and (line[:1] != b"{" or any(map(bytes.strip, file)))) or b"\r" in line.strip():
                raise ValueError("it is not a JSON object")

    def differences(self, record: Record, fields: Record) -> list[str]:
        # Compared as JSON, in which NaN equals itself and 1 differs from true.
        found, wanted = ({name: json.dumps(x, sort_keys=True) for name, x in each.items()} for each in (record, fields))
        return [name for name in wanted | found if found.get(name) != wanted.get(name)]


class Table(ResultFormat):
    def __init__(self, delimiter: str, columns: Sequence[str]) -> None:
        self._delimiter, self._columns = delimiter, columns
        # Without the byte-order mark, Excel reads the file in the system's code page.
        self.header = codecs.BOM_UTF8 + self.encode([{column: column for column in columns}])

    def encode(self, records: Sequence[Record]) -> bytes:
        lines = io.StringIO()
        rows = ([_cell(record.get(column)) for column in self._columns] for record in records)
        csv.writer(lines, delimiter=self._delimiter).writerows(rows)
        return _utf8(lines.getvalue())

    def read(self, file: BinaryIO) -> Iterator[Record]:
        lines = (line.decode("utf-8-sig" if at == 0 else "utf-8") for at, line in enumerate(file) if line[-1:] == b"\n")
        rows = filter(None, csv.reader(lines, delimiter=self._delimiter, strict=True))
        try:
            header = list(map(_cell, self._columns))
            if next(rows, header) != header:
                raise ValueError(f"the columns are not {', '.join(self._columns)}")
            for cells in rows:
                if len(cells) != len(header):
                    raise ValueError(f"it has {len(cells)} cells, not {len(header)}")
                yield dict(zip(self._columns, cells, strict=True))
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8") from None
        except csv.Error as error:
            # A quoted cell may hold line ends, and so be cut off after one.
            if "end of data" not in str(error):
                raise ValueError("its quotes do not match") from None

    def differences(self, record: Record, fields: Record) -> list[str]:
        return [column for column, cell in record.items() if cell != _cell(fields.get(column))]


def format_of(path: str, columns: Sequence[str]) -> ResultFormat:
    delimiter = _DELIMITERS.get(os.path.splitext(path)[1].lower())
    return JsonLines() if delimiter is None else Table(delimiter, columns)


def _cell(value: Any) -> str:
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    # Spreadsheets, and the csv module before Python 3.11, cannot take a NUL.
    text = _utf8(text).decode().replace("\0", "\ufffd")
    return "'" + text if _FORMULA.match(text) else text


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes JSON's own escape for it
