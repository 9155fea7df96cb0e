"""Has labelling tools write their exports with their own code, and checks the label that fdg stores for each image.

The tools are large, so this is no part of the tests. In an environment of their own, with `fdg` on the path:

    pip install webdataset label-studio-sdk datumaro fiftyone h5py
    python tests/data/check_real_exports.py [webdataset label-studio datumaro fiftyone]

FiftyOne needs a MongoDB: its own, or the one that FIFTYONE_DATABASE_URI names.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

CLASSES = ("cat", "dog", "fox")
COUNT, STEP = 18, 12  # Image n is a flat grey of n steps, so its pixels tell which it is.
LABELS = [CLASSES[n % 3] for n in range(COUNT)]
SUBSETS = ["train" if n < 12 else "val" for n in range(COUNT)]


def picture(n):
    return Image.new("RGB", (16, 16), (STEP * n,) * 3)


def saved(folder):
    folder.mkdir(parents=True)
    for n in range(COUNT):
        picture(n).save(folder / f"leaf ({n}).png")
    return [folder / f"leaf ({n}).png" for n in range(COUNT)]


def webdataset_exports(home):
    import webdataset

    samples = {
        "cls": lambda n: {"png": picture(n), "cls": LABELS[n].encode()},
        "json": lambda n: {"jpg": picture(n), "json": {"label": LABELS[n]}},
        "two endings": lambda n: {"input.png": picture(n), "output.cls": LABELS[n].encode()},
    }
    for name, sample in samples.items():
        (home / name).mkdir()
        with webdataset.ShardWriter(str(home / name / "shard-%d.tar"), maxcount=6, verbose=0) as shards:
            for n in range(COUNT):
                shards.write({"__key__": f"sample{n:04}"} | sample(n))
        yield name, home / name


def label_studio_exports(home):
    from label_studio_sdk.converter import Converter

    def task(n, question, field, answered):
        """Every fourth imported label is wrong, and an annotator has corrected it."""
        data = {"image": f"/data/upload/1/{n:08x}-leaf_{n}.png"}
        data |= {field: LABELS[n - 1] if n % 4 == 0 else LABELS[n]} if field else {}
        answer = {"from_name": question, "to_name": "image", "type": "choices", "value": {"choices": [LABELS[n]]}}
        annotation = {"id": n + 1, "completed_by": 1, "result": [answer], "lead_time": 1.5, "created_at": "2025-01-01"}
        return {"id": n + 1, "data": data, "annotations": [annotation] * (n % answered == 0)}

    for question, field, answered in (("choice", "", 1), ("choice", "label", 1), ("species", "class", 2)):
        choices = "".join(f'<Choice value="{name}"/>' for name in CLASSES)
        config = f'<View><Image name="image" value="$image"/><Choices name="{question}" toName="image">{choices}'
        (tasks := home / "tasks.json").write_text(
            json.dumps([task(n, question, field, answered) for n in range(COUNT)])
        )
        for kind in ("CSV", "TSV", "JSON_MIN", "JSON"):
            name = f"{kind}, {question} over {field or 'nothing'}"
            saved(home / name / "images")
            converter = Converter(f"{config}</Choices></View>", str(home), download_resources=False)
            converter.convert(str(tasks), str(home / name), kind, is_dir=False)
            yield name, home / name


def datumaro_exports(home):
    """CVAT writes its exports, but for its own XML, with Datumaro."""
    import datumaro

    items = [
        datumaro.DatasetItem(
            f"leaf_{n}",
            subset=SUBSETS[n],
            media=datumaro.Image.from_numpy(np.asarray(picture(n)), ext=".png"),
            annotations=[datumaro.Label(CLASSES.index(LABELS[n]))],
        )
        for n in range(COUNT)
    ]
    for kind in ("cvat", "imagenet", "imagenet_with_subset_dirs"):
        datumaro.Dataset.from_iterable(items, categories=list(CLASSES)).export(str(home / kind), kind, save_media=True)
        yield kind, home / kind


def fiftyone_exports(home):
    os.environ["FIFTYONE_DO_NOT_TRACK"] = "true"
    import fiftyone

    dataset = fiftyone.Dataset()
    dataset.add_samples(
        fiftyone.Sample(str(file), tags=[subset], ground_truth=fiftyone.Classification(label=label))
        for file, subset, label in zip(saved(home / "images"), SUBSETS, LABELS, strict=True)
    )
    kinds = {
        "FiftyOneDataset": {},
        "FiftyOneImageClassificationDataset": {"label_field": "ground_truth", "classes": list(CLASSES)},
        "ImageClassificationDirectoryTree": {"label_field": "ground_truth"},
        "CSVDataset": {"fields": ["filepath", "ground_truth.label"]},
    }
    for kind, options in kinds.items():
        dataset.export(str(home / kind), getattr(fiftyone.types, kind), progress=False, **options)
        yield kind, home / kind
    dataset.delete()


def fault_in(export, home):
    """What is wrong with fdg's reading of it, if anything is."""
    places = {"FDG_WORKSPACE": tempfile.mkdtemp(dir=home), "FDG_CACHE": str(home / "cache")}
    command = ["fdg", "augment", str(export), "--size", "8", "--levels", "0", "--json"]
    done = subprocess.run(command, env=os.environ | places, capture_output=True, text=True, check=False)
    if done.returncode:
        return f"refused: {done.stderr.strip()}"
    outcome, labels = json.loads(done.stdout), {}
    for file in Path(outcome["shards"]).glob("*.h5"):
        with h5py.File(file) as shard:
            names = shard["class_names"].asstr()[:][shard["labels"][:]]
            labels |= {round(image.mean() / STEP): name for image, name in zip(shard["original"], names, strict=True)}
    is_right = labels == dict(enumerate(LABELS)) and len(outcome["domains"]) == 1
    return "" if is_right else f"misread: the domains {outcome['domains']}, and the labels {labels}"


TOOLS = {
    "webdataset": webdataset_exports,
    "label-studio": label_studio_exports,
    "datumaro": datumaro_exports,
    "fiftyone": fiftyone_exports,
}


def main(tools):
    faults = []
    for tool in tools:
        with tempfile.TemporaryDirectory() as home:
            for name, export in TOOLS[tool](Path(home)):
                faults.append(fault_in(export, Path(home)))
                print(f"{tool}, {name}: {faults[-1] or 'right'}", flush=True)
    return any(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or TOOLS))
