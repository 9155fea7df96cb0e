"""Picks the images that a person should label, and writes them as a table to fill in and a page to label them on."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fdg_kernels.threads import available_cores

from ..data.images import ImageReader
from ..data.subjects import groups_of
from ..errors import FdgError
from ..files import write_text
from ..report.labelling import Question, path_cell, picture_side, write_labelling_page
from ..report.markup import as_jpeg
from ..report.text import to_csv
from ..spec.runs import Result
from .site import decoded_chunks, name_unreadable, subjects_of

log = logging.getLogger(__name__)

MOST_ASKED = 2000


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
    files: Sequence[Path], labelled: Collection[Path], count: int, run: Result, table: Path, kept: Collection[int] = ()
) -> tuple[list[Path], Path]:
    """Gives the files that it asks for, and the path of their page. That shows no prediction, which would lead.

    They are drawn at random. Images that a model chose taught no more, and would say nothing of the site's accuracy.
    """
    asked = _draw(files, labelled, count, run, kept)
    if not asked:
        raise FdgError("No image is left to ask for: each is labelled already, or cannot be read.")
    if len(asked) < count:
        log.info("The site has only %d distinct images to ask for.", len(asked))
    side = picture_side(len(asked))
    reader = ImageReader(side, run.bits)
    with ThreadPoolExecutor(available_cores()) as pool:
        questions = list(pool.map(lambda file: Question(str(file), picture=as_jpeg(reader.picture(file), side)), asked))
    page = table.with_name(f"{table.stem}-sheet.html")
    table.parent.mkdir(parents=True, exist_ok=True)
    try:
        table.touch(exist_ok=False)  # Of two calls at once, one gets the name, and only that one writes.
    except FileExistsError:
        raise _taken(table) from None
    try:
        write_labelling_page(page, table.name, run.classes, questions)
        write_text(table, to_csv([("path", "label"), *((path_cell(str(file)), "") for file in asked)]))
    except BaseException:
        table.unlink()
        raise
    return asked, page


def _draw(
    files: Sequence[Path], labelled: Collection[Path], count: int, run: Result, kept: Collection[int]
) -> list[Path]:
    """No drawn file is unreadable, or a copy of a drawn or labelled one. `kept` are the checksums of earlier labels."""
    seen = {*kept} | {key for chunk in decoded_chunks(list(labelled), run) for key in chunk.checksums.tolist()}
    # Another order for each round of labels, or the images that nobody could tell would come first again.
    order = np.random.default_rng(len(seen)).permutation(len(files))
    # Each patient or recording gets a turn before any gets a second, since only those are independent tests.
    turns, groups = defaultdict[int, Iterator[int]](itertools.count), groups_of(subjects_of(files))
    order = order[np.argsort([next(turns[group]) for group in groups[order].tolist()], kind="stable")]
    waiting = [files[index] for index in order if files[index] not in labelled]
    asked: list[Path] = []
    while waiting and (missing := count - len(asked)):
        drawn, waiting = waiting[:missing], waiting[missing:]
        for chunk in decoded_chunks(drawn, run):
            if chunk.unreadable:
                log.warning("Passed over files that cannot be read: %s.", name_unreadable(chunk.unreadable))
            for file, key in zip(chunk.files, chunk.checksums.tolist(), strict=True):
                if key not in seen:
                    seen.add(key)
                    asked.append(file)
    return asked
