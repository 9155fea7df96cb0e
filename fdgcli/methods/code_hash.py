"""Hashes what a plug-in does: its own code, the user's modules that it uses, and the values that it reads."""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, cached_property
from importlib.machinery import PathFinder
from importlib.metadata import Distribution
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from ..spec.base import Frozen

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# Among a class's members.
_NO_BEHAVIOUR = ("__firstlineno__", "runs_on_stored_features", "runs_in_cuda_graph", "scales_its_loss")
_OUR_PACKAGES = ("fdgcli", "fdg_kernels")


def hash_of_text(code: bytes) -> str:
    return hashlib.sha256(code.replace(b"\r\n", b"\n")).hexdigest()[:16]


def hash_of_class(method: type) -> str:
    """By the code that is loaded, which its file may no longer hold. A notebook has no file at all."""
    return hash_of_text(repr([*_parts_of(method, vars(sys.modules[method.__module__]), set())]).encode())


def hash_of_module(module: ModuleType, source: bytes) -> tuple[str, bool]:
    """Comments, docstrings and layout do not count. It also says whether the module needs none of the user's others."""
    package = module.__name__.partition(".")[0]
    trees, waiting = {module.__name__: ast.parse(source)}, [(module.__name__, module.__package__ or "")]
    for name, parent in waiting:
        for imported in _imports_of(trees[name], parent):
            file = _source_file(imported)
            if imported not in trees and file and (is_users(imported, file) or imported.partition(".")[0] == package):
                trees[imported] = ast.parse(file.read_bytes())
                waiting.append((imported, imported if file.stem == "__init__" else imported.rpartition(".")[0]))
    # A value may come from a file or the environment, and then no statement shows that it has changed.
    functions = (node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    read = {getattr(node, "id", getattr(node, "attr", "")) for function in functions for node in ast.walk(function)}
    values = [*_values_of(module, sorted(name for name in read if not name.startswith("__")), set(trees), set())]
    return hash_of_text(repr([*map(_statements, trees.values()), values]).encode()), len(trees) == 1


def is_users(module_name: str, file: str | Path | None) -> bool:
    """Whether a module is the user's own code, and no library's."""
    if not file or module_name.partition(".")[0] in _OUR_PACKAGES:
        return False
    return not _is_installed(Path(file))


@cache
def _is_installed(file: Path) -> bool:
    """`pip install --target` puts a library in any folder, beside a record of its files."""
    if not _LIBRARY_FOLDERS.isdisjoint(file.parts) or file.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    return any(
        Path(listed) == file.relative_to(folder)
        for folder in file.parents
        for record in folder.glob("*.dist-info")
        for listed in Distribution.at(record).files or ()
    )


def _imports_of(tree: ast.Module, parent: str) -> Iterator[str]:
    """Each name that may be a module which the code imports, also within a function, with the packages above it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = []
            if isinstance(node, ast.ImportFrom):
                base = [parent.rsplit(".", node.level - 1)[0] if node.level else "", node.module or ""]
            for alias in node.names:
                parts = ".".join(filter(None, [*base, alias.name])).split(".")
                yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _source_file(name: str) -> Path | None:
    """Finds a module's file without running it."""
    file, folders = getattr(sys.modules.get(name), "__file__", None), None
    for part in [] if name in sys.modules else name.split("."):
        if not (spec := PathFinder.find_spec(part, folders)):
            return None
        file, folders = spec.origin, list(spec.submodule_search_locations or ())
    return Path(file) if file and file.endswith(".py") and Path(file).is_file() else None


def _statements(tree: ast.Module) -> str:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = (node.body[1:] if ast.get_docstring(node) is not None else node.body) or [ast.Pass()]
    return ast.unparse(tree)


def _values_of(holder: object, names: list[str], modules: set[str], seen: set[int]) -> Iterator[object]:
    """The plain values under these names in a module or a class, and in those of `modules` that it leads to."""
    seen.add(id(holder))
    members = vars(holder)
    for name in names:
        if name in members and not callable(members[name]) and not isinstance(members[name], ModuleType):
            yield from _parts_of(members[name], {}, set())
    for member in members.values():
        home = member.__name__ if isinstance(member, ModuleType) else getattr(member, "__module__", None)
        if isinstance(member, ModuleType | type | FunctionType) and home in modules:
            for inner in (sys.modules.get(home), member if isinstance(member, type) else None):
                if inner and id(inner) not in seen:
                    yield from _values_of(inner, names, modules, seen)


def _parts_of(value: object, scope: dict[str, object], seen: set[int]) -> Iterator[object]:
    """The bytecode and constants of a class, and of the user's classes, functions and constants that it uses."""
    value = inspect.unwrap(value) if isinstance(value, FunctionType | staticmethod | classmethod) else value  # type: ignore[arg-type]
    if isinstance(value, bool | int | float | str | bytes):
        yield value
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, dict):
        yield from _parts_of([*value.items()], scope, seen)
    elif isinstance(value, property | cached_property):
        yield from _parts_of(value.fget if isinstance(value, property) else value.func, scope, seen)
    elif callable(as_list := getattr(type(value), "tolist", None)):  # an array or a tensor
        yield as_list(value)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _parts_of(item, scope, seen)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        used = [scope.get(name) for name in value.co_names]
        yield from _parts_of([value.co_consts, used], scope, seen)
        for module in used:
            if isinstance(module, ModuleType) and _is_followed(module.__name__, scope):
                yield from _parts_of([vars(module).get(name) for name in value.co_names], vars(module), seen)
        for name in value.co_names:  # It may be imported within the function.
            if name not in scope and (file := _source_file(name)) and is_users(name, file):
                yield _statements(ast.parse(file.read_bytes()))
    elif id(value) in seen or not _is_followed(getattr(value, "__module__", None), scope):
        return
    elif isinstance(value, FunctionType):
        seen.add(id(value))
        enclosed = [*inspect.getclosurevars(value).nonlocals.values()]
        yield from _parts_of(
            [value.__code__, value.__defaults__, value.__kwdefaults__, enclosed], value.__globals__, seen
        )
    elif not (isinstance(value, type) and issubclass(value, Frozen)):  # Options are in the identity as they are.
        seen.add(id(value))
        members = [member for name, member in getattr(value, "__dict__", {}).items() if name not in _NO_BEHAVIOUR]
        yield from _parts_of([value.__bases__ if isinstance(value, type) else type(value), members], scope, seen)


def _is_followed(module_name: object, scope: dict[str, object]) -> bool:
    if not isinstance(module_name, str):
        return False
    return module_name == scope.get("__name__") or is_users(
        module_name, getattr(sys.modules.get(module_name), "__file__", None)
    )
