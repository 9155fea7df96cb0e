"""Writes pixels past the file cache. Filling it costs the CPU about as much as decoding and filtering them."""

import errno
import os
from pathlib import Path

import numpy as np

from fdg_kernels.definitions import Images

PAGE = 4096
_STAGING_BYTES = 2**22


def write_at(path: Path, offset: int, pixels: Images) -> None:
    """Overwrites part of an existing file."""
    content = pixels.reshape(-1)
    written = _write_pages(path, offset, content[: len(content) // PAGE * PAGE]) if hasattr(os, "O_DIRECT") else 0
    with path.open("r+b") as file:
        file.seek(offset + written)
        file.write(content[written:].data)


def _write_pages(path: Path, offset: int, content: Images) -> int:
    """Gives the number of bytes written: none on a file system without direct writes."""
    memory = np.empty(_STAGING_BYTES + PAGE, np.uint8)
    staging, written = memory[-memory.ctypes.data % PAGE :][:_STAGING_BYTES], 0
    try:
        with open(path, "r+b", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_DIRECT)) as file:
            file.seek(offset)
            while count := min(len(staging), len(content) - written):
                staging[:count] = content[written : written + count]
                written += file.write(staging[:count].data)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return written
