"""Small files in the benchmarks' real formats."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .support import draw_shape, encoded

PACS_DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
PACS_CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
PACS_FILE = "data/train-00000-of-00001.parquet"


def pacs_lists(first_label=1):
    return {
        f"{domain}_{part}_kfold.txt": "".join(
            f"{domain}/{name}/pic_{n}.jpg {label}\n"
            for label, name in enumerate(PACS_CLASSES, first_label)
            for n in numbers
        )
        for domain in PACS_DOMAINS
        for part, numbers in (("train", (0, 1)), ("crossval", (2,)))
    }


def parquet_of(rows, classes=None):
    table, out = pa.Table.from_pylist(rows), io.BytesIO()
    if classes:
        features = {"info": {"features": {"label": {"names": classes, "_type": "ClassLabel"}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    pq.write_table(table, out)
    return out.getvalue()


def serve_pacs(server, host=None):
    """Puts a tiny PACS on the server, and gives the mirrors for fdg.toml."""
    rng = np.random.default_rng(0)
    rows = [
        {
            "image": {"bytes": encoded(draw_shape(label, number, rng), "JPEG"), "path": f"pic_{n}.jpg"},
            "domain": domain,
            "label": label,
        }
        for number, domain in enumerate(PACS_DOMAINS)
        for label in range(7)
        for n in range(3)
    ]
    server.files |= {PACS_FILE: parquet_of(rows)} | {name: text.encode() for name, text in pacs_lists().items()}
    lists = "".join(f'files."{name}" = ""\n' for name in pacs_lists())
    url = f'url = "{server.url}"'
    return f'[mirrors.pacs]\n{host or url}\nfiles."{PACS_FILE}" = ""\n[mirrors.pacs-splits]\n{url}\n{lists}'
