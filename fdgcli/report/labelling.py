"""The page on which a person labels images, or reviews their labels, and saves the answers as a CSV file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from .markup import write_page
from .text import to_csv

_NO_LABEL = "unlabelled"  # A source's table may say this of a row, which is then left out.
_LARGEST_SIDE = 1280
_PIXELS_ON_PAGE = 300_000_000  # some 70 MB of photographs, which a browser opens in a few seconds


@dataclass(frozen=True)
class Row:
    path: str
    label: str = ""
    more: Mapping[str, str] = field(default_factory=dict)  # further columns, the same for every row


@dataclass(frozen=True, kw_only=True)
class Question(Row):
    """One that has a label already is under review."""

    picture: bytes  # from `as_jpeg`, at `picture_side`
    suggested: str = ""
    reason: str = ""


def picture_side(questions: int) -> int:
    """The longer side of a picture on a page with so many."""
    return min(_LARGEST_SIDE, math.isqrt(_PIXELS_ON_PAGE // max(questions, 1)))


def write_labelling_page(
    page: Path, table_name: str, classes: Sequence[str], questions: Sequence[Question], others: Sequence[Row] = ()
) -> None:
    """The table that the page saves has a row for each question, and then the `others` as they are."""
    is_review = any(row.label for row in (*questions, *others))
    classes = list(dict.fromkeys([*classes, *(row.label for row in questions if row.label)]))
    columns = list(next(iter((*questions, *others))).more)
    # The page only joins pieces of CSV that are made here, so that the rules for quoting stand once.
    table = {
        "name": table_name,
        "header": to_csv([("path", "label", *columns)]),
        "labels": [_cell(name) for name in classes],
        "noLabel": _NO_LABEL if is_review else "",
        "others": to_csv((path_cell(row.path), row.label, *row.more.values()) for row in others),
    }
    # Progress is kept under this name, so another page at the same address does not inherit it.
    identity = xxhash.xxh3_128_hexdigest(ascii((table, questions)).encode())
    write_page(
        page,
        "labelling.html",
        table=table,
        identity=identity,
        is_review=is_review,
        classes=classes,
        keys=_keys(classes),
        questions=[
            (row, _cell(path_cell(row.path)), "".join(f",{_cell(cell)}" for cell in row.more.values()))
            for row in questions
        ],
    )


def path_cell(path: str) -> str:
    """A spreadsheet would take =1.png for a formula, and drop the space of ' a.png'."""
    return f"./{path}" if path.startswith(("=", "+", "-", "@", "'")) or path[:1].isspace() else path


def _cell(text: str) -> str:
    return to_csv([[text]]).removesuffix("\n") if text else ""


def _keys(classes: Sequence[str]) -> list[str]:
    """What to type for each class. All are of one length, so none needs Enter. A number stands for itself."""
    numbers = [int(name) for name in classes if name.isascii() and name.isdecimal() and len(name) < 5]
    if len(set(numbers)) < len(classes):
        numbers = [number % 10 if len(classes) == 10 else number for number in range(1, len(classes) + 1)]
    return [str(number).zfill(len(str(max(numbers)))) for number in numbers]
