"""Tells what kind of source it is given, and has it read. A table beats the names of folders."""

import logging
import posixpath
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import FdgError, first_few
from ...spec.names import domain_aliases
from ..manifest import TRAIN, VALIDATION
from .benchmarks import as_benchmark, domains_in, read_benchmark
from .columns import are_numbers, column_for, go_together
from .entries import Found, folder_of, warn_left_out
from .facts import Facts
from .folders import SILENT, read_beside_labels, read_folders, readings
from .hints import CLASS, NO_HINTS, Hints
from .masks import without_masks
from .path_index import PathIndex
from .split_lists import EVERY_DOMAIN, Lists, apply_lists, find_lists, places_around, read_list
from .tables import TABLE_ENDINGS, add_tables, any_table
from .unpack import ARCHIVE_ENDINGS, archives_of, bare_name, extract_all, in_cache
from .vocabulary import UNLABELLED_FOLDER, is_container, role_of
from .walk import all_files, files_in, image_files, subfolders

log = logging.getLogger(__name__)


@dataclass
class Source:
    path: Path
    hints: Hints = NO_HINTS
    known: str | None = None  # the benchmark that it holds
    lists_folder: Path | None = None
    classes: Collection[str] = ()  # of a run that is to score it

    def read(self) -> Found:
        if not self.path.exists():
            raise FdgError(f"{self.path} does not exist.")
        try:
            found = self._read()
            found = found._replace(entries=as_benchmark(found.entries, self.known)) if self.known else found
            if not found.entries:
                raise FdgError(f"No image of {self.path} has a label and a domain.")
            return found if found.split == "split lists" else self._with_lists(found)
        except MemoryError:
            pass  # The message is made once the handler has let go of all that was read.
        raise FdgError(f"There is too little memory to list {self.path}. Use a part of it, or more memory.")

    def _read(self) -> Found:
        if self.path.is_file() and self.path.suffix.lower() in TABLE_ENDINGS:
            self._home = self.path.parent
            return self._encoded_images([self.path]) or self._table(self.path)
        archives = archives_of(self.path)
        self._home = home = in_cache(archives, None, lambda out: extract_all(archives, out)) if archives else self.path
        if not self.known:
            return self._folder()
        tables = [] if domains_in(home, self.known) else [*home.glob("data/*.parquet")] or [*home.glob("*.parquet")]
        return self._encoded_images(sorted(tables)) or read_benchmark(home, self.known, self.hints.layout)

    def _table(self, file: Path) -> Found:
        if self.known:
            raise FdgError(f"A table is no copy of {self.known}. Run: fdg augment {shlex.quote(str(file))}")
        facts, table = Facts(self.hints.given), any_table(file, self.hints.given)
        if not (column := column_for("path", table, facts.given)):
            raise FdgError(f"{table.describe()} It needs a header row with a column of paths, or --columns path=NAME.")
        index = PathIndex(lambda: image_files(file.parent))
        facts.add(table, index.locate(table.cells[column], file, file.parent, Path.cwd()), "")
        if "label" not in facts.used:
            facts.choose_label()
        home = file.parent if file.stem.lower() == "metadata" else file
        is_review = {"suggested", "reason"} <= table.cells.keys()  # `fit --review` lists images where they lie.
        return self._labelled(file.parent, bare_name(home), facts, home != file or is_review)

    def _labelled(self, root: Path, name: str, facts: Facts, folders_name: bool = True) -> Found:
        """Folders give what the tables lack: the split, groups and, if `folders_name`, domains and class names."""
        facts.labels = {path: facts.labels[path] for path in without_masks(root, [*facts.labels])} or facts.labels
        meanings = read_beside_labels(facts.labels, self.hints.layout)
        if not facts.roles and all(meaning.role != TRAIN for meaning in meanings.values()):
            meanings = {folder: meaning._replace(role="") for folder, meaning in meanings.items()}
        if not folders_name and not self.hints.layout:
            meanings = {folder: meaning._replace(domain="", label="") for folder, meaning in meanings.items()}
        # A label beats a folder, but a bare number takes the name of the folder that it always goes with.
        names = {path: meanings.get(folder_of(path), SILENT).label for path in facts.labels}
        labels = facts.labels.values()
        if are_numbers(set(labels)) and all(names.values()) and go_together(names.values(), labels):
            facts.labels = names
        return facts.found(root, name, list(facts.labels), meanings)

    def _folder(self) -> Found:
        images, others = all_files(self._home)
        folders = [folder.split("/") for folder in set(map(folder_of, images))]
        has_domains = len({names[0] for names in folders if len(names) > 1 and not role_of(names[0])}) > 1
        parquet = [path for path in others if path.lower().endswith(".parquet") and not has_domains]
        parquet = [path for path in parquet if path.startswith("data/")] or parquet
        if found := self._encoded_images([self._home / path for path in parquet]):
            return found
        if not images:
            raise FdgError(f"No images found in {self.path}. fdg expects <domain>/<class>/<image>, or a table.")
        if unread := [path for path in others if "/" in path and not path.lower().endswith((*TABLE_ENDINGS, ".cls"))]:
            log.info("Passed over files that are not images: %s.", first_few(unread, 3))
        warn_left_out([path for path in others if path.lower().endswith(ARCHIVE_ENDINGS)], "archives lie among images")
        # People zip a dataset's folder as often as its contents, and paths count from inside it either way.
        wrappers = [] if self.hints.layout else posixpath.commonprefix([names[:-2] for names in folders])
        root, images = self._home.joinpath(*wrappers), [path.split("/", len(wrappers))[-1] for path in images]
        name = [bare_name(self.path), *(name for name in wrappers if not is_container(name) and not role_of(name))][-1]
        given, has_classes = self.hints.given, CLASS in self.hints.layout
        facts = Facts({"label": "", **given} if has_classes else given)
        beside = files_in(self.path) if self.path.is_dir() and self.path != self._home else []
        files = [*map(self._home.joinpath, others), *beside] if given or not has_classes else []
        doubts = add_tables(facts, root, files, images)
        is_flat = all(len(names) <= len(wrappers) + 1 or is_container(names[-1]) for names in folders)
        has_lists = is_flat and not self.hints.layout and not facts.labels and self._add_lists(facts, root, images)
        found = self._by_folders(root, name, images, facts, doubts)
        if not found:
            if (unlisted := [path for path in images if path not in facts.labels]) and doubts:
                raise FdgError(f"{doubts[0]} Or, to use one table alone, name it as the source.")
            warn_left_out(unlisted, "images are in no table")
            found = self._labelled(root, name, facts)
        return found._replace(split="split lists") if has_lists else found

    def _by_folders(self, root: Path, name: str, images: list[str], facts: Facts, doubts: list[str]) -> Found | None:
        """The reading whose classes are folders, or None if tables give the labels."""
        has_metadata = any(table.file.stem.lower() == "metadata" for table in facts.tables)
        if facts.labels and (has_metadata or facts.roles or all(map(facts.labels.get, images))):
            return None
        pictures = without_masks(root, images)
        unlabelled = set(filter(UNLABELLED_FOLDER.search, set(map(folder_of, pictures))))
        usable = [path for path in pictures if folder_of(path) not in unlabelled] if unlabelled else pictures
        try:
            meanings, problem = read_folders(usable, self.hints.layout, self.classes), ""
        except FdgError as unclear:
            meanings, problem = {}, str(unclear)
        labels = {path: label for path in usable if (label := meanings.get(folder_of(path), SILENT).label)}
        or_folders = f"\nOr take the classes from the folders:{readings(meanings)}" * (len(set(labels.values())) > 1)

        def agrees(stated: dict[str, str]) -> bool:
            return stated.items() <= labels.items() or go_together(stated.values(), map(str, map(labels.get, stated)))

        if facts.labels:  # A table of some of the images changes nothing where it agrees with several domains' folders.
            has_domains = len({meaning.domain for meaning in meanings.values()}) > 1
            if has_domains and not agrees(facts.labels) and 2 * len(facts.labels) < len(labels):
                doubts = [f"{facts.tables[0].file} labels a few images otherwise. To use it alone, name it."]
            elif not has_domains or not agrees(facts.labels):
                return None
            facts.labels = {}
        if doubts and CLASS not in self.hints.layout:
            raise FdgError(doubts[0] + (or_folders or f"\n{problem}" * bool(problem)))
        stated = [] if "label" in facts.used or CLASS in self.hints.layout else facts.maybe_labels().values()
        if stated and not any(map(agrees, stated)):
            facts.choose_label(or_folders)
            return None
        if not labels:
            advice = "Put them in a folder for each class, or add a table with the columns path and label."
            raise FdgError(problem or f"The {len(images):,} images of {self.path} have no labels. {advice}")
        warn_left_out([path for path in pictures if path not in labels], "images lie in no class's folder")
        return facts.found(root, name, list(labels), meanings)

    def _add_lists(self, facts: Facts, root: Path, images: Sequence[str]) -> bool:
        """Where no folders name the classes, the labels of split lists do."""
        lists, _ = self._find_lists(root, [folder.name for folder in subfolders(root)])
        index = PathIndex(lambda: images)
        for domain, role, file in ((name, *pair) for name in lists for pair in lists[name].items()):
            if "label" in (table := read_list(file)).cells:
                table.cells |= {"domain": [domain] * len(table.numbers)} if domain else {}
                facts.add(table, index.locate(table.cells["path"], root / file.name, root), role)
        return bool(facts.labels)

    def _encoded_images(self, files: Sequence[Path]) -> Found | None:
        if not files or files[0].suffix.lower() != ".parquet":
            return None
        from .parquet import extract_images  # pyarrow is slow to import.

        return extract_images(files, self._home, bare_name(self.path), self.known, self.hints.given)

    def _find_lists(self, root: Path, domains: list[str]) -> tuple[Lists, list[str]]:
        places = places_around(self.lists_folder) if self.lists_folder else places_around(root, self._home, self.path)
        return find_lists(places, domains, domain_aliases(self.known))

    def _with_lists(self, found: Found) -> Found:
        domains = sorted({entry.domain for entry in found.entries})
        lists, unused = self._find_lists(found.root, domains)
        names = [str(file) for files in lists.values() for file in files.values()]
        # A plain train.txt that merely lies nearby may be about anything.
        is_needed = self.lists_folder or (lists and EVERY_DOMAIN not in lists)
        has_split = any(entry.role == VALIDATION for entry in found.entries)
        if entries := apply_lists(found.entries, lists) if lists and (is_needed or not has_split) else []:
            log.info("Split lists: %s.", first_few(names, 2))
            split = "the official lists" if self.known else "split lists"
            found, names = found._replace(entries=entries, split=split), []
        elif is_needed:
            place = self.lists_folder or folder_of(names[0])
            raise FdgError(f"{place} holds no split lists of these images, as {domains[0]}_train.txt and _val.txt.")
        if unused := names + unused:
            log.warning("Passed over what may be split lists: %s. --splits chooses their folder.", first_few(unused, 3))
        return found
