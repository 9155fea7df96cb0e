"""Takes out of folders' paths the levels that name a split, and those that only wrap the next."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ..manifest import TRAIN, VALIDATION
from .vocabulary import CONTAINERS, class_key, is_container, role_in, role_of, without_role

Tree = dict[str, "Tree"]

_LEFT_OUT = "-"


class Place(NamedTuple):
    names: tuple[str, ...] = ()  # of the levels that may be a domain, a class or a group
    role: str = ""
    wrapper: str = ""  # the folder above the first name, which names a lone domain


def places_of(sizes: Mapping[str, int], labels: Collection[str] = ()) -> dict[str, Place]:
    """Takes the number of images in each folder. `labels` are given where a table states them."""
    tree: Tree = {}
    for folder in filter(None, sizes):
        inner = tree
        for name in folder.split("/"):
            inner = inner.setdefault(name, {})
    places = {folder: place for folder, place in _without_splits(tree, "", Place(), labels) if folder in sizes}
    children, surplus = defaultdict[object, set[str]](set), Counter[object]()  # images within, less those further in
    for folder, (names, _, _) in places.items():
        surplus[names] += sizes[folder]
        for depth, name in enumerate(names):
            children[names[:depth]].add(name)
            surplus[names[:depth]] -= sizes[folder]
    # A name that never stands beside another tells no images apart.
    telling = {name for names in children.values() if len(names) > 1 for name in names}
    for folder, (names, role, wrapper) in places.items():
        kept = [at for at, name in enumerate(names) if name in telling or surplus[names[: at + 1]] > 0]
        places[folder] = Place(tuple(names[at] for at in kept), role, (wrapper, *names)[min(kept, default=0)])
    return places


def _without_splits(tree: Tree, folder: str, place: Place, labels: Collection[str]) -> Iterator[tuple[str, Place]]:
    yield folder, place
    roles = {} if place.role else _roles(tree, labels)
    says_more = len({without_role(name) for name in roles if role_in(name)}) > 1  # as lab_train and ward_train do
    for name, inner in tree.items():
        is_repeat = class_key(name) == class_key(folder.rpartition("/")[2]) and (inner or name != "train")
        if name in roles:
            found = place._replace(names=place.names + (without_role(name),) * says_more, role=roles[name])
        elif (len(tree) == 1 and (is_repeat or name.lower() in CONTAINERS)) or (labels and is_container(name)):
            found = place if place.names or place.role or labels else place._replace(wrapper=name)
        else:
            found = place._replace(names=(*place.names, name))
        if found.role != _LEFT_OUT:
            yield from _without_splits(inner, f"{folder}/{name}".lstrip("/"), found, labels)


def _roles(tree: Tree, labels: Collection[str]) -> dict[str, str]:
    """The role of each subfolder, or nothing if they are no split."""
    if {"full"} <= set(map(str.lower, tree)) <= {"full", "train", "crossval", "test"} and all(tree.values()):
        # In classic VLCS, `full` repeats train and crossval. The papers train on it and validate on test.
        return {name: {"full": TRAIN, "test": VALIDATION}.get(name.lower(), _LEFT_OUT) for name in tree}
    roles = {name: role for name in tree if (role := role_of(name) or role_in(name))}
    rests, trained = set(map(without_role, roles)), {without_role(name) for name in roles if roles[name] == TRAIN}
    is_split = len(set(roles.values())) > 1 and (len(rests) == 1 or rests == trained)
    if is_split and len(roles) == len(tree):
        return roles
    if labels:
        roles = {name: role_of(name) for name in tree if role_of(name) and (name not in labels or name in tree[name])}
        return roles | ({"default": TRAIN} if roles and "default" in tree else {})  # CVAT's tasks without a subset
    if is_split and set() < {name for name in tree if _branches(tree[name])} <= roles.keys():
        return dict.fromkeys(tree, _LEFT_OUT) | roles  # The others hold images that are still to be labelled.
    return roles if len(tree) == 1 and all(role_of(name) and tree[name] for name in tree) else {}


def _branches(tree: Tree) -> bool:
    return len(tree) > 1 or any(map(_branches, tree.values()))
