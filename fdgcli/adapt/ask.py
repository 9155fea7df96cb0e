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
from ..data.subjects import groups_of, hashed
from ..errors import FdgError, first_few
from ..report.labelling import Row, picture_side, write_labelling
from ..report.markup import as_jpeg
from ..spec.runs import RunFolder
from ..train.lineage import labelled_at_site
from .site import decoded_chunks, entries_of

log = logging.getLogger(__name__)

_MOST_ASKED = 2000


def write_questions(
    files: Sequence[Path], labelled: Collection[Path], count: int, run: RunFolder, table: Path
) -> dict[str, object]:
    """The page shows no prediction, which would lead."""
    if not 1 <= count <= _MOST_ASKED:
        raise FdgError(f"--ask takes a number from 1 to {_MOST_ASKED:,}, not {count}.")
    if table.suffix.lower() != ".csv":
        raise FdgError(f"--output names the table to fill in, so it ends in .csv, which {table} does not.")
    asked, result = _draw(files, labelled, count, run), run.result()
    reader = ImageReader(side := picture_side(len(asked)), result.bits)
    with ThreadPoolExecutor(available_cores()) as pool:
        pictures = list(pool.map(lambda file: as_jpeg(reader.picture(file), side), asked))
    table.parent.mkdir(parents=True, exist_ok=True)
    try:
        table.touch(exist_ok=False)  # Of two calls at once, one gets the name, and only that one writes.
    except FileExistsError:
        raise FdgError(
            f"{table} exists, and may hold labels, so it is left as it is. Give another --output; "
            f"with --labels {table} beside --ask, the images that it has labelled are not asked for again."
        ) from None
    try:
        sheet = write_labelling(table, result.classes, [Row(str(file)) for file in asked], pictures)
    except BaseException:
        table.unlink()
        raise
    return {"output": str(table), "sheet": str(sheet), "asked": [*map(str, asked)]}


def _draw(files: Sequence[Path], labelled: Collection[Path], count: int, run: RunFolder) -> list[Path]:
    """At random: images that a model chose taught no more, and would say nothing of the site's accuracy.

    No drawn file is unreadable, or a copy of a drawn or labelled one.
    """
    result, asked, unreadable = run.result(), list[Path](), list[str]()
    seen = {*labelled_at_site(run).tolist()}
    seen |= {key for chunk in decoded_chunks(list(labelled), result, unreadable) for key in chunk.checksums.tolist()}
    # Another order for each round of labels, or the images that nobody could tell would come first again.
    order = np.random.default_rng(len(seen)).permutation(len(files))
    # Each patient or recording gets a turn before any gets a second, since only those are independent tests.
    groups = groups_of(hashed(entry.group for entry in entries_of(files)))
    turns = defaultdict[int, Iterator[int]](itertools.count)
    order = order[np.argsort([next(turns[group]) for group in groups[order].tolist()], kind="stable")]
    waiting = (files[index] for index in order if files[index] not in labelled)
    while drawn := list(itertools.islice(waiting, count - len(asked))):
        for chunk in decoded_chunks(drawn, result, unreadable):
            for file, key in zip(chunk.files, chunk.checksums.tolist(), strict=True):
                if key not in seen:
                    seen.add(key)
                    asked.append(file)
    if unreadable:
        log.warning("Passed over files that cannot be read: %s.", first_few(unreadable, 3))
    if not asked:
        raise FdgError("No image is left to ask for: each is labelled already, or cannot be read.")
    if len(asked) < count:
        log.info("The site has only %d distinct images to ask for.", len(asked))
    return asked
