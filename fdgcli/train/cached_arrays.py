"""A file of arrays that can be computed again, so that damage to it costs only time."""

import io
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..files import write_bytes

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = 16


def write_arrays(file: Path, arrays: Mapping[str, Any]) -> None:
    """NumPy's .npz, followed by its checksum, which readers of zip files pass over."""
    np.savez(content := io.BytesIO(), **arrays)
    write_bytes(file, content.getvalue() + xxhash.xxh3_128_digest(content.getbuffer()))


def read_arrays(file: Path) -> dict[str, NDArray[Any]] | None:
    """None if the file is missing or damaged."""
    if not file.exists():
        return None
    stored = file.read_bytes()
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    if xxhash.xxh3_128_digest(content) != checksum:
        log.warning("%s is damaged, so it is computed again.", file)
        file.unlink(missing_ok=True)
        return None
    return dict(np.load(io.BytesIO(content)))
