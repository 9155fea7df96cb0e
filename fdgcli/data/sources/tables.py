"""Finds the tables that are about a folder's images. One that looks like labels is never passed over."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from ...errors import FdgError
from . import exports
from .columns import column_for, has_categories, is_id, may_be_label, rate_header
from .facts import Facts
from .path_index import PathIndex
from .table_files import IMAGE_ENDING, Table, read_table

TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", *exports.ENDINGS)

_ABOUT_LABELS = re.compile(r"(?i)label|metadata|annotation|ground.?truth")


def any_table(file: Path, given: Mapping[str, str]) -> Table:
    if file.suffix.lower() == ".parquet":
        from .parquet import parquet_table  # pyarrow is slow to import.

        return parquet_table(file)
    if file.suffix.lower() in exports.ENDINGS:
        return exports.read_export(file, given)
    table = read_table(file, partial(rate_header, given=given))
    is_roboflow = file.name == "_classes.csv" and len(table.cells) > 2 and "label" not in given
    return exports.as_roboflow(table) if is_roboflow else exports.as_label_studio(table, given)


def add_tables(facts: Facts, root: Path, files: Sequence[Path], images: Sequence[str]) -> list[str]:
    """Adds those `files` that are tables of the `images`. Returns a sentence for each other that may hold labels."""
    sidecars, files = exports.read_sidecars(root, files, images)
    index, doubts, tables = PathIndex(lambda: images), [], {}
    for file in files:
        table, problem = None, f"{file} may hold labels, in a form that fdg does not read."
        is_named = _ABOUT_LABELS.search(file.name)
        try:
            if file.suffix.lower() in TABLE_ENDINGS and "submission" not in file.name:
                table = any_table(file, facts.given)
            matters = file.parent.name == "labels" or (is_named and IMAGE_ENDING.search(_start_of(file)))
        except FdgError as error:
            problem, start = str(error), _start_of(file)
            matters = is_named or IMAGE_ENDING.search(start) or _ABOUT_LABELS.search(start[:200])
        if not table or not table.cells:
            doubts += [problem] if matters else []
            continue
        path, label = (table.cells.get(column_for(kind, table, facts.given) or "\0", []) for kind in ("path", "label"))
        paths = index.locate(path, file, root)
        if any(isinstance(path, str) for path in paths):
            tables[os.path.relpath(file, root)] = table, paths
            continue
        has_labels = has_categories(label) and not {name for path in images for name in path.split("/")} >= set(label)
        has_kinds = any(may_be_label(name) and has_categories(cells) for name, cells in table.cells.items())
        has_all_rows = len(table.numbers) >= 0.9 * len(images) or any(is_id(name, False) for name in table.cells)
        if has_labels or (has_kinds and has_all_rows):
            advice = table.fault(0, str(paths[0])) if IMAGE_ENDING.search("".join(path[:1])) else "Add 'path'."
            doubts.append(f"{table.describe()} It may hold labels, but none of them names these images. {advice}")
    facts.add_all(tables | ({"": (sidecars, sidecars.cells["path"])} if sidecars else {}))
    return doubts


def _start_of(file: Path) -> str:
    """Enough of a file, in any encoding, to see whether it speaks of images."""
    with file.open("rb") as stream:
        return stream.read(2**16).replace(b"\0", b"").decode("latin-1")
