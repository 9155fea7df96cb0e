"""A table of images to label or to review, and the page on which a person does that and saves the table again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from ..files import write_text
from .markup import write_page
from .text import to_csv

_NO_LABEL = "unlabelled"  # A source's table may say this of a row, which is then left out.
_LARGEST_SIDE = 1280
_PIXELS_ON_PAGE = 300_000_000  # some 70 MB of photographs, which a browser opens in a few seconds


@dataclass(frozen=True)
class Row:
    """One that has a label already is under review."""

    path: str
    label: str = ""
    # Further columns, the same for every row. The page shows `suggested` and `reason`.
    more: Mapping[str, str] = field(default_factory=dict)


def picture_side(questions: int) -> int:
    """The longer side of a picture on a page with so many."""
    return min(_LARGEST_SIDE, math.isqrt(_PIXELS_ON_PAGE // max(questions, 1)))


def write_labelling(file: Path, classes: Sequence[str], rows: Sequence[Row], pictures: Sequence[bytes]) -> Path:
    """Writes the CSV file, and returns the page beside it.

    The page asks about the first rows, one for each of `pictures`. Those are from `as_jpeg`, at `picture_side`.
    """
    questions, is_review = rows[: len(pictures)], any(row.label for row in rows)
    classes = list(dict.fromkeys([*classes, *(row.label for row in questions if row.label)]))
    # The page only joins pieces of CSV that are made here, so that the rules for quoting stand once.
    header, others = to_csv([("path", "label", *rows[0].more)]), _lines(rows[len(pictures) :])
    table = {
        "name": file.name,
        "header": header,
        "labels": [_cell(name) for name in classes],
        "noLabel": _NO_LABEL if is_review else "",
        "others": others,
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    write_page(
        page := file.with_name(f"{file.stem}-sheet.html"),
        "labelling.html",
        table=table,
        # Progress is kept under this name, so another page at the same address does not inherit it.
        identity=xxhash.xxh3_128_hexdigest(ascii((table, questions, pictures)).encode()),
        is_review=is_review,
        classes=classes,
        keys=_keys(classes),
        questions=[
            (row, picture, _cell(_path_cell(row.path)), "".join(f",{_cell(cell)}" for cell in row.more.values()))
            for row, picture in zip(questions, pictures, strict=True)
        ],
    )
    write_text(file, header + _lines(questions) + others)
    return page


def _lines(rows: Sequence[Row]) -> str:
    return to_csv((_path_cell(row.path), row.label, *row.more.values()) for row in rows)


def _path_cell(path: str) -> str:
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
