"""Reads CSV and TSV files with a `prompt` column, as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from paddlegen._warnings import warn
from paddlegen.errors import InputError, suggestion

_PROMPT = "prompt"
_DELIMITERS = ",;\t|"
# For a single column, in which a comma or a semicolon is part of the cell.
_NO_DELIMITER = "\x1f"
_MOST_TITLE_LINES = 30

csv.field_size_limit(2**31 - 1)  # the default refuses a cell of over 128 KB


def is_header(line: str) -> bool:
    return _dialect_of(line) is not None


def read_table(text: str, name: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, by column name, with the number of its first line."""
    lines = [line + "\n" for line in text.split("\n")]
    start, dialect = _find_header(lines, name)
    (_, header), *rows = _rows(lines, start, dialect, name)
    # A spreadsheet saves every column that was ever formatted, so those with neither a name nor a value are dropped.
    used = {place for _, cells in [(0, header), *rows] for place, cell in enumerate(cells) if cell.strip()}
    columns = _columns(header, used, f"{name}, line {start + 1}")
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{name}, line {number}: This row has more cells than the header's {len(header)}. Name each column, "
                f"and put a cell that holds {dialect['delimiter']!r} in double quotes."
            )
        # Concatenated files repeat their header.
        if any(cell.strip() for cell in cells) and (cells != header or len(header) == 1):
            yield number, {column: cells[place] if place < len(cells) else "" for column, place in columns.items()}


def _is_prompt(cell: str) -> bool:
    return cell.strip().lower() == _PROMPT


def _dialect_of(line: str) -> dict[str, Any] | None:
    """The options of `csv.reader` under which this line has a `prompt` cell, or None if there are none."""
    for delimiter in _DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if any(map(_is_prompt, cells)):
            # Spaces after a delimiter belong to the cell, unless the header has them too.
            spaced = len(cells) > 1 and line.count(f"{delimiter} ") >= len(cells) - 1
            return {"delimiter": delimiter if len(cells) > 1 else _NO_DELIMITER, "skipinitialspace": spaced}
    return None


def _find_header(lines: list[str], name: str) -> tuple[int, dict[str, Any]]:
    filled = ((index, line) for index, line in enumerate(lines) if not re.fullmatch(r'sep=.\s*|[\s",;|]*', line))
    titles: list[str] = []
    for index, line in itertools.islice(filled, _MOST_TITLE_LINES):
        if (dialect := _dialect_of(line)) is not None:
            if titles:
                warn(f"{name}: The header is on line {index + 1}. The text above it is left out.")
            return index, dialect
        titles.append(line.strip())
    if not titles:
        raise InputError(f"{name} holds no prompts.")
    hint = max(suggestion(cell.strip(' "').lower(), [_PROMPT]) for cell in re.split(f"[{_DELIMITERS}]", titles[0]))
    raise InputError(
        f'{name} is a table with no column named "prompt": its first row is {titles[0][:60]!r}.{hint} '
        "Name the column, or pass --input-format text to use whole lines."
    )


def _rows(lines: list[str], start: int, dialect: dict[str, Any], name: str) -> list[tuple[int, list[str]]]:
    reader, rows, number = csv.reader(lines[start:], strict=True, **dialect), [], start + 1
    try:
        for cells in reader:
            rows.append((number, cells))
            number = start + reader.line_num + 1
    except csv.Error as error:
        if not _is_unquoted(lines[start:], dialect["delimiter"]) or "end of data" in str(error):
            raise InputError(
                f"{name}, line {number}: A cell begins with a double quote, but does not end with one. Put the whole "
                'cell in double quotes, and write each one inside it as "".'
            ) from None
        return [(at, line[:-1].split(dialect["delimiter"])) for at, line in enumerate(lines[start:], start + 1)]
    return rows


def _is_unquoted(lines: list[str], delimiter: str) -> bool:
    """Whether this can be a TSV in which quotes are plain characters, as Google Sheets saves it."""
    return delimiter == "\t" and len({line.count("\t") for line in lines if line.strip()}) == 1


def _columns(header: list[str], used: set[int], where: str) -> dict[str, int]:
    """Each column's name and index."""
    columns: dict[str, int] = {}
    for place, cell in enumerate(header):
        column = _PROMPT if _is_prompt(cell) else cell.strip() or f"column {place + 1}"
        if column in columns:
            raise InputError(f"{where}: Two columns are named {column!r}.")
        if place in used:
            columns[column] = place
    return columns
