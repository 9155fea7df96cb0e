"""Reads the labels that a person gave to some of a site's images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..data.sources.table_files import Table, read_table
from ..data.sources.vocabulary import class_key
from ..errors import FdgError, first_few, unknown
from ..spec.names import closest_names, composed

_MOST_PROBLEMS = 10


@dataclass(frozen=True)
class Label:
    file: Path  # one of the site's
    output: int  # the class, as the network numbers it
    origin: str  # the table and its line


def read_labels(
    tables: Sequence[Path], files: Sequence[Path], places: Sequence[Path], classes: Sequence[str]
) -> list[Label]:
    """The filled rows of tables with the columns `path` and `label`. Every faulty row is named at once.

    `files` are the site's, which were found in `places`.
    """
    by_key = {_path_key(file): file for file in files} if tables else {}
    labels, problems = [], []
    for table in map(read_table, tables):
        # `--ask` wrote the paths from the folder that it ran in, which may not be today's.
        bases = [Path(), table.file.parent, *places, *(base for place in places for base in place.absolute().parents)]
        for row, (path, name) in enumerate(zip(_column(table, "path"), _column(table, "label"), strict=True)):
            if name:
                origin = f"{table.file}, {table.place(row)}"
                try:
                    labels.append(Label(_find_file(path, bases, by_key), find_class(name, classes), origin))
                except FdgError as problem:
                    problems.append(f"{origin}: {problem}")
    if problems:
        more = [f"And {len(problems) - _MOST_PROBLEMS:,} more rows."] * (len(problems) > _MOST_PROBLEMS)
        raise FdgError("\n".join([*problems[:_MOST_PROBLEMS], *more, "Mend each such row, or leave its label empty."]))
    if tables and not labels:
        raise FdgError(
            f"No label is filled in, in {first_few([str(table) for table in tables])}. Write one of "
            f"{first_few(classes, 24)} beside each image that you can tell, and save the file as CSV. "
            "The labelling page saves its table in the browser's folder for downloads."
        )
    return labels


def by_image(labels: Sequence[Label], checksum_of: Mapping[Path, int]) -> dict[int, int]:
    """Each labelled image's class, by the checksum of its pixels."""
    found: dict[int, Label] = {}
    for label in labels:
        if label.file not in checksum_of:
            raise FdgError(f"{label.origin}: {label.file} cannot be read. Empty its label.")
        if (first := found.setdefault(checksum_of[label.file], label)).output != label.output:
            raise FdgError(f"{first.origin} and {label.origin} give the same image two labels. Mend or empty one.")
    return {checksum: label.output for checksum, label in found.items()}


def _column(table: Table, name: str) -> list[str]:
    found = [cells for heading, cells in table.cells.items() if heading.strip().casefold() == name]
    if not table.numbers:
        return []
    if len(found) != 1:
        raise FdgError(
            f"{table.file} needs one column called '{name}', and has {len(found)}. Its first line should be: path,label"
        )
    return found[0]


def _path_key(path: Path) -> str:
    """What a path keeps on its way through a text file, a spreadsheet and another system."""
    text = str(Path(str(path).replace("\\", "/").replace("\0", "")).resolve())
    lines = text.encode(errors="backslashreplace").decode().replace("\\", "/").splitlines()
    return composed("\n".join(line.strip() for line in lines))


def _find_file(path: str, bases: Sequence[Path], by_key: dict[str, Path]) -> Path:
    if not path:
        raise FdgError("the label has no path.")
    for base in bases:
        if file := by_key.get(_path_key(base / path)):
            return file
    raise FdgError(f"'{path}' is not one of the site's images.")


def find_class(name: str, classes: Sequence[str]) -> int:
    """A spreadsheet changes capitals, and turns 07 into 7."""
    matches = closest_names(name, classes) or [known for known in classes if class_key(known) == class_key(name)]
    if not matches:
        raise unknown("label", name, classes)
    if len(matches) > 1:
        raise FdgError(f"the label '{name}' could be any of {first_few(matches)}. Spell it exactly.")
    return classes.index(matches[0])
