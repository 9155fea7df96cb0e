"""Gathers what a source's tables state about each image, and fills the gaps from its folders."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import FdgError, first_few, unknown
from ..manifest import TEST, TRAIN
from . import columns, exports
from .columns import column_for, flags, has_categories, key_of
from .entries import Entry, Found, coarsest, folder_of, warn_left_out
from .folders import SILENT, Meaning
from .table_files import Table
from .vocabulary import NO_LABEL, ROLE_NAMES, role_in

log = logging.getLogger(__name__)

ByPath = dict[str, str]

_MISSING = re.compile(r"(?i)|nan|n/?a|null|<na>|\?|#(n/a|[a-z/0]+[!?])")
_NO_ID = re.compile(rf"{_MISSING.pattern}|-1?|none|unknown")
_NO_NAME = re.compile(r"""(?s)[\[{]\s*["'{].*[,:].*|\[\d+(, \d+)+\]|.*[\x00-\x08\n-\x1f].*""")


class Facts:
    def __init__(self, given: Mapping[str, str]) -> None:
        """`given` are the columns that the user named."""
        self.given, self.used, self.tables = given, dict[str, str](), list[Table]()
        self.labels, self.domains, self.roles = ByPath(), ByPath(), ByPath()
        self.others = defaultdict[str, ByPath](dict)  # the columns that may yet be groups, domains or labels

    def add_all(self, tables: Mapping[str, tuple[Table, Sequence[str | FdgError]]]) -> None:
        """Takes tables by name, each with its rows' images or why they have none. The names may give a split."""
        labelled = [name for name, (table, _) in tables.items() if column_for("label", table, self.given)]
        roles = {name: role_in(name) for name in labelled or tables if Path(name).stem.lower() != "metadata"}
        is_split = TRAIN in roles.values() or len(set(roles.values())) > 1
        for name, (table, paths) in tables.items():
            self.add(table, paths, roles.get(name, "") if is_split else "")
        if is_split and set(roles.values()) - {"", TRAIN} and (unsplit := self.labels.keys() - self.roles):
            raise FdgError(f"Some tables are named after a split, but not that of {min(unsplit)}. Rename or move it.")

    def add(self, table: Table, paths: Sequence[str | FdgError], role: str) -> None:
        """`role` is that of rows that state none."""
        kinds = ("path", "label", "domain", "split", "group")
        chosen = {kind: name for kind in kinds if (name := column_for(kind, table, self.given))}
        labels, domains, splits = (table.cells[chosen[kind]] if kind in chosen else [] for kind in kinds[1:4])
        others = {name: cells for name, cells in table.cells.items() if name not in map(chosen.get, kinds[:4])}
        if marked := [] if labels or "label" in self.given else exports.one_hot_labels(others):
            labels, chosen["label"] = marked, "a column for each class"
        roles, rows = columns.roles_of(chosen.get("split", ""), splits) | {"": role}, dict[str, int]()
        missing, omitted, spoilt = (set(filter(form.fullmatch, set(labels))) for form in (_MISSING, NO_LABEL, _NO_NAME))
        missing -= {label for label in missing if label and _has_own_folder(label, labels, paths)}
        unlabelled = []
        for row, path in enumerate(paths):
            label, domain, split = (cells[row] if cells else "" for cells in (labels, domains, splits))
            if split and not roles[split]:
                raise table.fault(row, f"{unknown('split', split, ROLE_NAMES)} For fdg's own, add --columns split=")
            if label in omitted or (label in missing and (not label or table.is_export or roles[split] == TEST)):
                unlabelled.append(table.place(row))
            elif label in missing:
                raise table.fault(row, f"the label {label} stands for none.")
            elif domains and not domain:
                raise table.fault(row, "the domain is empty.")
            elif label in spoilt:
                raise table.fault(row, f"expected one name or number, not {label!r:.80}.")
            elif isinstance(path, FdgError):
                if labels:
                    raise table.fault(row, str(path))
            elif rows.setdefault(path, row) != row and labels and not table.is_export:
                raise table.fault(row, f"{path} is listed twice. Keep one row for each image.")
            else:
                for stated, cell in ((self.labels, label), (self.domains, domain), (self.roles, roles[split])):
                    if cell and stated.setdefault(path, cell) != cell:
                        raise table.fault(row, f"another row or table disagrees on {path}. Mend it, or name one table.")
        warn_left_out(unlabelled, f"rows of {table.file.name} have no label")
        for name, cells in others.items():
            if name == chosen.get("group") or columns.GROUP.fullmatch(key_of(name)) or has_categories(cells):
                self.others[name] |= {path: cells[row] for path, row in rows.items() if cells[row]}
        self.tables.append(table)
        self.used |= chosen

    def maybe_labels(self) -> dict[str, ByPath]:
        return {name: cells for name, cells in self.others.items() if columns.may_be_label(name)}

    def choose_label(self, other_ways: str = "") -> None:
        """For tables in which no column is named like a label. The only one that could hold labels does."""
        candidates = self.maybe_labels()
        if len(candidates) != 1 or other_ways or "label" in self.given:
            choices = flags("label", {name: candidates[name].values() for name in list(candidates)[:12]})
            headers = " ".join(table.describe() for table in self.tables[:3])
            raise FdgError(f"{headers} Say which holds the labels:{choices or ' --columns label=NAME'}{other_ways}")
        ((self.used["label"], labels),) = candidates.items()
        self.labels = {path: label for path, label in labels.items() if not NO_LABEL.fullmatch(label)}

    def found(self, root: Path, name: str, paths: Sequence[str], meanings: Mapping[str, Meaning]) -> Found:
        """A table beats the `meanings` of folders. `name` is the domain where neither gives one."""
        said = [meanings.get(folder_of(path), SILENT) for path in paths]
        if joined := _lists_of_others(set(self.labels.values())):
            raise FdgError(
                f"Some images of {self.tables[0].file} have several labels, such as {first_few(joined, 3)}, and fdg "
                "takes one. Keep one for each image or, if such a label is one class, join its words with _."
            )
        ids = self._ids()
        if not self.domains and "domain" not in self.given:
            by_folder = [meaning.domain for meaning in said]
            if any(columns.go_together(by_folder, (cells.get(path, "") for path in paths)) for cells in ids):
                said, by_folder = [meaning._replace(domain="") for meaning in said], []
            elif len(set(by_folder)) > 1 and "" in by_folder:
                raise FdgError(f"{paths[by_folder.index('')]} lies in no domain's folder. Add a domain column.")
            if len(set(by_folder)) < 2:
                self._choose_domain(paths)
        for kind in (kind for kind, column in self.given.items() if column and kind not in self.used):
            headers = "".join(f" {table.describe()}" for table in self.tables[:3])
            raise FdgError(f"No table of these images has the column '{self.given[kind]}'.{headers}")
        if self.used:
            used = ", ".join(f"{kind} from '{column}'" for kind, column in self.used.items())
            log.info("Reading %s: %s.", first_few([table.file.name for table in self.tables], 3), used)
        in_folders = {path: meaning.group for path, meaning in zip(paths, said, strict=True) if meaning.group}
        groups = coarsest(ids if "group" in self.given else [*ids, in_folders])
        domains, labels, roles = self.domains.get, self.labels.get, self.roles.get
        entries = [
            Entry(domains(path, domain or name), labels(path, label), path, roles(path, role), groups.get(path, ""))
            for path, (domain, label, role, _) in zip(paths, said, strict=True)
        ]
        return Found(root, entries)

    def _ids(self) -> list[ByPath]:
        few, ids = max(3, len(set(self.labels.values()))), {}
        for name, cells in self.others.items():
            is_id = columns.is_id(name, has_many=len(set(cells.values())) > few) and name != self.used.get("label")
            if name == self.used.get("group") if "group" in self.given else is_id:
                ids[name] = {path: cell for path, cell in cells.items() if not _NO_ID.fullmatch(cell)}
        self.used |= {"group": " and ".join(ids)} if ids else {}
        return list(ids.values())

    def _choose_domain(self, paths: Sequence[str]) -> None:
        sites = {name: cells for name, cells in self.others.items() if columns.MAYBE_SITE.fullmatch(key_of(name))}
        for name, cells in sites.items():
            if len(sites) > 1 or not columns.SITE.fullmatch(key_of(name)) or not all(map(cells.get, paths)):
                choices = flags("domain", {name: cells.values() for name, cells in sites.items()})
                raise FdgError(f"A column may hold the domains. Choose:{choices}\n  --columns domain=  (one domain)")
            self.domains, self.used["domain"] = cells, name


def _has_own_folder(name: str, labels: Sequence[str], paths: Sequence[str | FdgError]) -> bool:
    """Then a label such as NA is a class."""
    return all(
        (label == name) == (name in Path(str(path)).parent.parts) for label, path in zip(labels, paths, strict=True)
    )


def _lists_of_others(labels: set[str]) -> list[str]:
    """The labels that are made of other labels, between signs or between spaces."""
    splits = ((label, re.split(separator, label)) for separator in (r"\s*[,;|+/&]\s*", r"\s+") for label in labels)
    return sorted({f"'{label}'" for label, parts in splits if len(parts) > 1 and labels.issuperset(parts)})
