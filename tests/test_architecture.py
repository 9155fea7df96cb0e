"""The rules of docs/architecture.md that a program can check."""

import ast
import graphlib
import importlib.util
import sys

from fdgcli.methods.built_in import built_in

from .support import ROOT, finish, start

SOURCES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in (ROOT / "fdgcli").rglob("*.py")}

# Each may import those before it.
LAYERS = [
    "version", "errors", "files", "runtime", "spec", "data", "models", "methods", "transforms", "augment", "train",
    "evaluate", "report", "fit", "adapt", "sweep", "housekeeping", "demo", "doctor", "cli",
]  # fmt: skip

UNTOUCHED = """
import logging, os, random, warnings
import numpy, timm, torch, torchvision, numba, h5py, scipy.optimize, scipy.special
from PIL import Image

def state():
    return [
        Image.MAX_IMAGE_PIXELS, list(warnings.filters), dict(os.environ), list(logging.root.handlers),
        torch.get_num_threads(), torch.get_rng_state().tolist(), random.getstate(),
    ]

before = state()
from fdgcli import *
assert not (changed := [new for old, new in zip(before, state()) if old != new]), changed
"""


def test_no_code_outside_the_methods_names_one():
    texts = {
        (str(path), node.value)
        for path, tree in SOURCES.items()
        if path.parts[1] != "methods"
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in built_in()
    }
    # The stored formats know some views by name, and a download shares one.
    assert {path for path, _ in texts} == {"fdgcli/models/hed.py", "fdgcli/spec/arrays.py", "fdgcli/spec/migrations.py"}


def test_packages_import_one_way():
    """Imports within functions and for annotations count too."""
    backward = set()
    for path, tree in SOURCES.items():
        package = path.parts[1].removesuffix(".py")
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level == len(path.parts) - 1 and package[0] != "_":
                for imported in {(node.module or alias.name).partition(".")[0] for alias in node.names}:
                    if LAYERS.index(imported) > LAYERS.index(package):
                        backward.add(f"{path} imports {imported}")
    assert not backward


def test_no_modules_import_each_other():
    """Imports that only annotations need do not count."""
    graph = {}
    for path, tree in SOURCES.items():
        blocks = (node for node in ast.walk(tree) if isinstance(node, ast.If))
        for_types = {
            inner for block in blocks if ast.unparse(block.test) == "TYPE_CHECKING" for inner in ast.walk(block)
        }
        graph[".".join(path.with_suffix("").parts)] = {
            importlib.util.resolve_name("." * node.level + (node.module or alias.name), ".".join(path.parent.parts))
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom) and node.level and node not in for_types
            for alias in node.names
        }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("fdgcli.spec.base") < order.index("fdgcli.train.run") < order.index("fdgcli.cli.train")


def test_importing_the_public_names_changes_nothing():
    finish(start(command=[sys.executable, "-c", UNTOUCHED]))
