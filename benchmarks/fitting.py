"""`fit` and `adapt` as whole commands, from an empty workspace and again. It downloads the default's weights."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from fdgcli.spec.hub import hub_file

from .harness import Options, Outcome, has_bfloat16, job_speedup

_SOURCES, _SITE = ["cartoon", "photo", "sketch"], "art_painting"
_IMAGES_OF_A_CLASS = (20, 60)  # in each domain
_FIRST_MODEL, _DEFAULT = (Path(__file__).with_name(f"{name}_model.toml") for name in ("first", "default"))
_REPOSITORY = "timm/ViT-B-16-SigLIP"
_SCRIPT = """
import sys, timm, torch
from sklearn.linear_model import RidgeClassifier
from torchvision.datasets import ImageFolder

weights = {"file": sys.argv[2]}
model = timm.create_model("vit_base_patch16_siglip_224", True, num_classes=0, pretrained_cfg_overlay=weights)
images = ImageFolder(sys.argv[1], timm.data.create_transform(**timm.data.resolve_model_data_config(model.eval())))
with torch.inference_mode():
    features = torch.cat([model(batch) for batch, _ in torch.utils.data.DataLoader(images, 32)])
RidgeClassifier(0.1).fit(torch.nn.functional.normalize(features), [path.split("/")[-2] for path, _ in images.samples])
"""


def fit_sample(options: Options) -> list[Outcome]:
    """Three domains of PACS are the sources. `fit` is given its first model or its default alone, so it ends there."""
    _first_and_again(options, 2)  # It compiles the kernels.
    outcomes = []
    for count in (2,) if options.rehearses else _IMAGES_OF_A_CLASS:
        first, again, adapted, adapted_again = _first_and_again(options, count)
        files, held = f"{21 * count:,} files", 2.5 if count == _IMAGES_OF_A_CLASS[0] else 4
        if not outcomes:
            shutil.rmtree(sources := options.scratch / "fit-sources")
            _copy(options.pacs, sources, _SOURCES, count)
            script = _seconds("-c", _SCRIPT, sources, hub_file(_REPOSITORY, "open_clip_model.safetensors"))
            early, goal = _fit(sources, _FIRST_MODEL, options.scratch / "fit-first"), 2 if has_bfloat16() else 1
            outcomes.append(job_speedup(f"From {files} to a first model", early, "A timm script", script, goal))
        outcomes += [
            job_speedup(f"fit again, with a tenth more than {files}", again, "The first call", first, 5, held),
            job_speedup(f"adapt --labels again, on {files}", adapted_again, "The first call", adapted, 5, held),
        ]
    return outcomes


def _first_and_again(options: Options, count: int) -> list[float]:
    """The seconds of `fit` from an empty workspace and with a tenth more images, and then of two calls of `adapt`."""
    sources, site, workspace = folders = [options.scratch / f"fit-{name}" for name in ("sources", "site", "workspace")]
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)

    times = []
    for images in (count, count + count // 10):
        _copy(options.pacs, sources, _SOURCES, images)
        times.append(_fit(sources, _DEFAULT, workspace))
    files, table = _copy(options.pacs, site, [_SITE], 3 * count), options.scratch / "labels.csv"
    for labelled in (files[:: len(files) // 21], files[:: len(files) // 42]):
        table.write_text("path,label\n" + "".join(f"{file},{file.parent.name}\n" for file in labelled))
        times.append(_fdg(workspace, "adapt", "last", site, "--labels", table))
    return times


def _fit(sources: Path, candidates: Path, workspace: Path) -> float:
    # With the default budget, a slow processor would take a sample the first time, and the rest the second.
    return _fdg(workspace, "fit", sources, "--budget", "1d", "--candidates", candidates)


def _fdg(workspace: Path, *words: object) -> float:
    return _seconds("-m", "fdgcli", *words, "--device", "cpu", "--workspace", workspace)


def _seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def _copy(pacs: Path, root: Path, domains: list[str], count: int) -> list[Path]:
    """The first images of each class."""
    copies = []
    for folder in (folder for domain in domains for folder in sorted(pacs.glob(f"{domain}/*/"))):
        (copy := root / folder.relative_to(pacs)).mkdir(parents=True, exist_ok=True)
        copies += [Path(shutil.copy2(file, copy)) for file in sorted(folder.iterdir())[:count]]
    return copies
