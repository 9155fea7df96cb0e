"""Reads parquet files as the Hugging Face Hub has them: each row holds an encoded image, or the path of one."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import FdgError
from ...spec import catalog
from ..manifest import TEST, VALIDATION
from .columns import are_numbers, go_together
from .entries import Entry, Found
from .facts import Facts
from .folders import Meaning
from .table_files import Table, cell_text
from .unpack import contained, in_cache
from .vocabulary import CONTAINERS, ROLE_NAMES

_PLAIN_WORDS = {*ROLE_NAMES, *CONTAINERS, "of", "part", "shard", "snappy"}


def parquet_table(file: Path, dataset: catalog.Dataset | None = None) -> Table:
    """Every column but the pixels, which keeps a second look at a large file quick."""
    with _opened(file) as content:
        described = json.loads((content.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {})
        usual = {"label": dataset.classes, "domain": tuple(dataset.domains)} if dataset else {}
        cells = {}
        for field in content.schema_arrow:
            name = field.name
            if pa.types.is_struct(field.type) and field.type.get_field_index("path") >= 0:
                values = content.read([f"{name}.path"]).flatten().column(0).to_pylist()
            elif not _can_hold_images(field.type) and (not pa.types.is_nested(field.type) or "label" in name):
                values = content.read([name]).column(0).to_pylist()
            else:
                continue
            stated = features.get(name, {}).get("names") if isinstance(features.get(name), dict) else None
            names: dict[object, str] = dict(enumerate(stated or usual.get(name, ())))
            names |= {-1: ""} if stated else {}  # The Hub's mark for no label.
            cells[name] = [cell_text(names.get(value, value) if isinstance(value, int) else value) for value in values]
        return Table(file, cells, range(content.metadata.num_rows), "row")


def extract_images(
    files: Sequence[Path], home: Path, name: str, known: str | None, given: Mapping[str, str]
) -> Found | None:
    """Writes the images, if the files hold any, into the cache as `<domain>/<class>/<name>`, bytes unchanged."""
    if not any(next(_encoded_images(file), None) is not None for file in files):
        return None
    facts, tables, paths = Facts(given), {}, dict[str, PurePosixPath]()
    for at, file in enumerate(files):
        table = parquet_table(file, catalog.datasets().get(known or ""))
        names = [Path(cell).name for cell in table.cells.pop(_image_column(file) or "", [""] * len(table.numbers))]
        for row, path in enumerate(table.cells.get("image_path", names)):
            paths[f"{at}/{row}"] = PurePosixPath(path.replace("\\", "/") or names[row] or f"{file.stem}-{row:07}")
        tables[file.relative_to(home).with_suffix("").as_posix()] = table, [f"{at}/{row}" for row in table.numbers]
    facts.add_all(tables)
    if not facts.labels:
        facts.choose_label()
    domains = [_domain_in(stem) for stem in tables]
    meanings = {str(at): Meaning(domain or name) for at, domain in enumerate(domains) if len(set(domains)) > 1}
    rows = facts.found(home, name, list(facts.labels), meanings).entries
    labels, parents = [row.label for row in rows], [paths[row.path].parent.name for row in rows]
    if (known or are_numbers(set(labels))) and all(parents) and go_together(labels, parents):
        labels = parents
    entries, stored, taken = [], dict[str, str](), set[str]()
    for number, (entry, label) in enumerate(zip(rows, labels, strict=True)):
        at, row = map(int, entry.path.split("/"))
        domain, label = entry.domain.replace("/", "_"), label.replace("/", "_")
        place = contained(f"{domain}/{label}/{paths[entry.path].name}", files[at])
        for ending in (f"{files[at].stem}-{row}", number):  # Tables in different folders may have one name.
            place = place.with_stem(f"{place.stem}-{ending}") if str(place).lower() in taken else place
        taken.add(stored.setdefault(entry.path, str(place)).lower())  # Some disks ignore case.
        # DomainNet's files are named after the official lists that they hold, of which `test` validates.
        role = VALIDATION if (known, entry.role) == ("domainnet", TEST) else entry.role
        entries.append(Entry(domain, label, str(place), role, entry.group))

    def write(out: Path) -> None:
        for at, file in enumerate(files):
            for row, image in enumerate(_encoded_images(file)):
                if path := stored.get(f"{at}/{row}"):
                    if image is None:
                        raise FdgError(f"{file}, row {row}: there is no encoded image, though other rows have one.")
                    (out / path).parent.mkdir(parents=True, exist_ok=True)
                    (out / path).write_bytes(image)

    split = "the official lists" if known == "domainnet" else "the parquet files' own"
    return Found(in_cache(files, stored, write), entries, split)


def _domain_in(name: str) -> str:
    """What is left of "sketch/train-00000-of-00002" without its role and its numbering."""
    *folders, stem = name.split("/")
    parts = [*folders, *(word for word in re.split(r"[_.-]", stem) if word.isalpha())]
    return "_".join(part for part in parts if part.lower() not in _PLAIN_WORDS)


def _image_column(file: Path) -> str | None:
    with _opened(file) as content:
        names: list[str] = [field.name for field in content.schema_arrow if _can_hold_images(field.type)]
    if len(names) > 1 and "image" not in names:
        raise FdgError(f"The parquet columns {', '.join(names)} could each hold the images. Call one 'image'.")
    return "image" if "image" in names else next(iter(names), None)


def _encoded_images(file: Path) -> Iterator[bytes | None]:
    """Each row's image, or None for a row that has only a path."""
    column = _image_column(file)
    with _opened(file) as content:
        for batch in content.iter_batches(batch_size=64, columns=[column]) if column else ():
            yield from (cell.get("bytes") if isinstance(cell, dict) else cell for cell in batch.column(0).to_pylist())


def _can_hold_images(kind: Any) -> bool:
    has_bytes = pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
    return bool(has_bytes or pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        # pyarrow never frees what it has read ahead, and without a buffer size it reads a row group at once.
        with pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20) as content:
            yield content
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise FdgError(f"{file} is cut short or damaged ({error}). Fetch it again.") from None
