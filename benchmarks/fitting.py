"""`fit` and `adapt` as whole commands, from an empty workspace and again. It downloads SigLIP's weights."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from fdgcli.spec.hub import hub_file

from .harness import Options, Outcome, has_bfloat16, job_speedup

_IMAGES_OF_A_CLASS = 20  # in each domain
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
    """Three domains of PACS are the sources. `fit` is given its first model alone, so it ends with that."""
    count, weights = (
        2 if options.rehearses else _IMAGES_OF_A_CLASS,
        hub_file(_REPOSITORY, "open_clip_model.safetensors"),
    )
    sources, site, workspace = (options.scratch / name for name in ("fit-sources", "fit-site", "fit-workspace"))
    *domains, last = sorted(folder.name for folder in options.pacs.glob("*/"))

    def fdg(*words: object) -> float:
        return _seconds("-m", "fdgcli", *words, "--device", "cpu", "--workspace", workspace)

    _copy(options.pacs, sources, domains, 2)
    fit = ("fit", sources, "--candidates", Path(__file__).with_name("first_model.toml"))
    fdg(*fit)  # It compiles the kernels.
    _copy(options.pacs, sources, domains, count)
    shutil.rmtree(workspace)
    first, script = fdg(*fit), _seconds("-c", _SCRIPT, sources, weights)
    _copy(options.pacs, sources, domains, count + count // 10)
    again = fdg(*fit)

    files = _copy(options.pacs, site, [last], 3 * count)
    adapting = []
    for labelled in (files[::20], files[::10]):
        (table := options.scratch / "labels.csv").write_text(
            "path,label\n" + "".join(f"{file},{file.parent.name}\n" for file in labelled)
        )
        adapting.append(fdg("adapt", "last", site, "--labels", table))
    return [
        job_speedup("From 420 files to a model", first, "A timm script", script, 2 if has_bfloat16() else 1),
        job_speedup("fit again, with a tenth more images", again, "The first call", first, 5, held=2),
        job_speedup("adapt --labels again, on 420 files", adapting[1], "The first call", adapting[0], 5, held=3),
    ]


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
