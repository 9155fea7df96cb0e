"""Reads a CSV or JSON Lines file as columns of text."""

import csv
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from ...errors import FdgError, first_few
from ...spec.base import opened_text

IMAGE_ENDING = re.compile(r"(?i)\.(jpe?g|png|bmp|gif|tiff?|webp|heic|dcm)\b")

_MOST_BYTES = 10**9
_MOST_TITLE_ROWS = 1000
_SEPARATORS = "\t;|,"  # A comma is the likeliest to stand inside a column's name.
_FORMULA_GUARD = re.compile("^'(?=[=+@-])")  # It keeps a spreadsheet from running a cell, such as +ve.
_PADDING = " \t\n\xa0\ufeff\x1a"
_reader = partial(csv.reader, skipinitialspace=True)


@dataclass
class Table:
    file: Path
    cells: dict[str, list[str]]  # by column
    numbers: Sequence[int]  # of each row's line
    unit: str = "line"
    is_export: bool = False  # A labelling tool lists an image that has no label yet, and one that was labelled twice.

    def place(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]}"

    def fault(self, row: int, problem: str) -> FdgError:
        return FdgError(f"{self.file}, {self.place(row)}: {problem}")

    def describe(self) -> str:
        names = first_few([name[:60] for name in self.cells if name], 40)
        return f"{self.file} has the columns {names}." if names else f"{self.file} has no rows that fdg reads."


def require_small(file: Path) -> None:
    if file.stat().st_size > _MOST_BYTES:
        raise FdgError(f"{file} is above the limit of 1 GB for a table. Keep only its path, label, domain and split.")


def read_table(file: Path, rate: Callable[[list[str]], int] = lambda row: "path" in map(str.lower, row)) -> Table:
    """A CSV file's header is the line that `rate` puts highest. It may have none."""
    require_small(file)
    if file.suffix.lower() in (".jsonl", ".ndjson"):
        return table_of(file, _json_lines(file))
    with opened_text(file) as text:
        start = [line[:100_000] for line in islice(text, _MOST_TITLE_ROWS)] or ["\n"]
    rows = [_cells(re.split(f"[{_SEPARATORS}]", line)) for line in start]
    above = rows.index(max(rows, key=lambda row: (not IMAGE_ENDING.search(str(row)) and rate(row), any(row[1:]))))
    sniffer, separator = csv.Sniffer(), ","
    sniffer.preferred = list(_SEPARATORS)
    with suppress(csv.Error):  # A table of one column has none.
        separator = sniffer.sniff(re.sub('"[^"]*"', "name", start[above]), _SEPARATORS).delimiter
    header = _cells(next(_reader([start[above]], delimiter=separator)))
    if any(map(IMAGE_ENDING.search, header)):
        header, above = [f"column {at + 1}" for at in range(len(header))], above - 1
    # Two columns of one name stay two, so that neither passes for the other.
    names = [name + " " * header[:at].count(name) for at, name in enumerate(header)]
    return table_of(file, _csv_rows(file, separator, above + 1, names))


def table_of(file: Path, records: Iterable[tuple[int, Mapping[str, object]]], unit: str = "line") -> Table:
    """Takes each record with its number."""
    cells, numbers = dict[str, list[str]](), list[int]()
    for number, record in records:
        cells |= {name: [""] * len(numbers) for name in record if name not in cells}
        for name, column in cells.items():
            column.append(cell_text(record.get(name)))
        numbers.append(number)
    return Table(file, cells, numbers, unit)


def cell_text(value: object) -> str:
    """A JSON or parquet value as a CSV file would hold it."""
    if isinstance(value, list) and len(value) < 2:
        value = next(iter(value), None)
    return "" if value is None or value != value else sys.intern(str(value).strip())  # NaN differs from itself.


def _cells(row: Iterable[str]) -> list[str]:
    return [_FORMULA_GUARD.sub("", cell.strip(_PADDING).strip()) for cell in row]


def _csv_rows(file: Path, separator: str, above: int, header: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    with opened_text(file) as text:
        lines = (line.rstrip(" \n\x1a") + "\n" for line in islice(text, above, None))
        reader, number = _reader(lines, delimiter=separator, strict=True), above + 1
        try:
            for cells in map(_cells, reader):
                later = [cell.partition("\n")[2] for cell in cells if "\n" in cell]
                if any(separator in line and IMAGE_ENDING.search(line) for line in later):
                    raise csv.Error("a cell takes in the rows after it")
                if any(cells[len(header) :]):
                    raise FdgError(f"{file}, line {number}: more cells than the header has. Is a separator in a name?")
                if any(cells) and cells != header:  # Files that were joined repeat their header.
                    yield number, dict(zip(header, cells + [""] * len(header), strict=False))
                number = above + reader.line_num + 1
        except csv.Error as error:
            raise FdgError(f"{file}, line {number}: a quote is left open, or is out of place ({error}).") from None


def _json_lines(file: Path) -> Iterator[tuple[int, dict[str, object]]]:
    with opened_text(file) as text:
        for number, line in enumerate(text, 1):
            if line := line.strip(_PADDING):
                try:
                    yield number, {**json.loads(line)}
                except (ValueError, TypeError, RecursionError):
                    raise FdgError(f"{file}, line {number}: expected one whole JSON object.") from None
