"""Writes that survive a crash, and locks between processes."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .errors import FdgError, require_format

PARTIAL = ".partial"

log = logging.getLogger(__name__)


@contextmanager
def atomic(path: Path, *, synced: bool = True) -> Iterator[Path]:
    """Gives a temporary path that becomes `path` once it is whole and, if `synced`, on the disk."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield temporary
        if synced:
            sync(temporary)
        temporary.replace(path)
        if synced:
            sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise FdgError(f"{path} is damaged ({error}). Restore it, or delete it and repeat its command.") from None


def read_versioned(path: Path, supported: int) -> Any:
    content = read_json(path)
    require_format(content.get("format") if isinstance(content, dict) else None, supported, path)
    return content


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal_of(content: object) -> str:
    """The checksum of JSON's values, whatever their layout in a file."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Holds a folder for one process, and clears what a killed one left half written."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another fdg process that is working in %s.", folder)
        lock.acquire()
    try:
        for leftover in (*folder.glob(f".*{PARTIAL}"), *folder.glob(".tmp??????")):  # The last are safetensors'.
            leftover.unlink()
        yield
    finally:
        lock.release()


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows opens no folder, and flushes only a file that may be written.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
