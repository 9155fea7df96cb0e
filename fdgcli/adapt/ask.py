"""Picks the images that a person should label, and writes them as a table to fill in and a sheet to look at."""

import base64
import csv
import html
import io
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import FdgError
from ..files import write_text
from ..spec.runs import Result
from .site import decoded_chunks, name_unreadable

log = logging.getLogger(__name__)

MOST_ASKED = 2000

_SHEET_SIDE = 320  # A person needs more pixels than a network may.
_STYLE = (
    "body{font:15px sans-serif;margin:2em}"
    "figure{display:inline-block;vertical-align:top;width:240px;margin:0 1em 1.5em 0;overflow-wrap:anywhere}"
    "img{width:100%}"
)


def require_new(table: Path) -> None:
    if table.suffix.lower() != ".csv":
        raise FdgError(f"--output names the table to fill in, so it ends in .csv, which {table} does not.")
    if table.exists() or table.is_symlink():
        raise _taken(table)


def _taken(table: Path) -> FdgError:
    return FdgError(
        f"{table} exists, and may hold labels, so it is left as it is. Give another --output; "
        f"with --labels {table} beside --ask, the images that it has labelled are not asked for again."
    )


def write_questions(
    files: Sequence[Path], labelled: Collection[Path], count: int, run: Result, table: Path
) -> tuple[list[Path], Path]:
    """Gives the files that it asks for, and the path of their contact sheet.

    They are drawn at random. Images that a model chose taught no more, and would say nothing of the site's accuracy.
    """
    pictures = _draw(files, labelled, count, run.model_copy(update={"stored_size": _SHEET_SIDE}))
    if not pictures:
        raise FdgError("No image is left to ask for: each is labelled already, or cannot be read.")
    if len(pictures) < count:
        log.warning("The site has only %d distinct images to ask for.", len(pictures))
    sheet = table.with_name(f"{table.stem}-sheet.html")
    table.parent.mkdir(parents=True, exist_ok=True)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([("path", "label"), *((_as_cell(file), "") for file in pictures)])
    try:
        table.touch(exist_ok=False)  # Of two calls at once, one gets the name, and only that one writes.
    except FileExistsError:
        raise _taken(table) from None
    try:
        write_text(sheet, _contact_sheet(pictures, run.classes, table))
        write_text(table, text.getvalue())
    except BaseException:
        table.unlink()
        raise
    return list(pictures), sheet


def _draw(files: Sequence[Path], labelled: Collection[Path], count: int, run: Result) -> dict[Path, bytes]:
    """Each drawn file with its picture as a JPEG. No file is unreadable, or a copy of a drawn or labelled one."""
    seen = {key for chunk in decoded_chunks(list(labelled), run) for key in chunk.checksums.tolist()}
    # Another order for each round of labels, or the images that nobody could tell would come first again.
    order = np.random.default_rng(len(labelled)).permutation(len(files))
    waiting = [files[place] for place in order if files[place] not in labelled]
    pictures: dict[Path, bytes] = {}
    while waiting and (missing := count - len(pictures)):
        drawn, waiting = waiting[:missing], waiting[missing:]
        for chunk in decoded_chunks(drawn, run):
            if chunk.unreadable:
                log.warning("Passed over files that cannot be read: %s.", name_unreadable(chunk.unreadable))
            for file, image, key in zip(chunk.files, chunk.images, chunk.checksums.tolist(), strict=True):
                if key not in seen:
                    seen.add(key)
                    Image.fromarray(image).save(jpeg := io.BytesIO(), "JPEG", quality=90)
                    pictures[file] = jpeg.getvalue()
    return pictures


def _as_cell(file: Path) -> str:
    """A spreadsheet would take =1.png for a formula, and drop the space of ' a.png'."""
    return f"./{file}" if str(file).startswith(("=", "+", "-", "@", "'", " ", "\t", "\r")) else str(file)


def _contact_sheet(pictures: dict[Path, bytes], classes: Sequence[str], table: Path) -> str:
    """It shows no prediction, which would lead the person who labels."""
    figures = [
        f'<figure><img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'
        f"<figcaption><b>Row {row}</b> {html.escape(str(file))}</figcaption></figure>"
        for row, (file, jpeg) in enumerate(pictures.items(), start=2)
    ]
    name = html.escape(table.name)
    return "\n".join([
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{name}</title><style>{_STYLE}</style>',
        f"<h1>Images to label in {name}</h1>",
        f"<p>The labels are: {', '.join(f'<b>{html.escape(label)}</b>' for label in classes)}.</p>",
        "<p>Go from the top, and stop where you like. Passing over the hard images makes the model look too good.</p>",
        *figures,
        "</html>",
    ])  # fmt: skip
