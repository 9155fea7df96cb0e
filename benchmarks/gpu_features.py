"""A frozen transformer on an NVIDIA GPU. Its weights are random, so nothing is downloaded."""

import time

import numpy as np
import timm
import torch

from fdgcli import train_runs
from fdgcli.data.shards import Shards
from fdgcli.evaluate.classify import predict_images
from fdgcli.evaluate.trained import Trained
from fdgcli.runtime.hardware import Hardware
from fdgcli.spec.workspace import Workspace
from fdgcli.train.features import Features

from .data import crops, pacs_share, prepare
from .harness import Options, Outcome, race, speedup

_BATCH = 64


def gpu_features(options: Options) -> list[Outcome]:
    """A whole probe, and the features of `fit`, beside the bare forward passes. Then the answers beside the CPU's."""
    backbone, size, count = ("test_vit", 160, 100) if options.rehearses else ("vit_small_patch14_dinov2", 224, 2048)
    workspace, source = Workspace(options.scratch / "features"), pacs_share(options, count)
    shards = Shards(prepare(workspace, source, levels=0, size=size))
    hardware = Hardware.choose(options.gpu, "bfloat16")
    model = timm.create_model(backbone, num_classes=0, img_size=size).to(hardware.device).eval()
    batch = torch.from_numpy(crops(4 if options.rehearses else _BATCH, size))

    def forward() -> None:
        with torch.inference_mode(), torch.autocast(hardware.device.type, torch.bfloat16):
            model(batch.to(hardware.device).permute(0, 3, 1, 2) / 255).float().cpu()

    bare = race({"timm": forward}, rounds=5)["timm"] / len(batch)
    start = time.perf_counter()
    probe = {"backbone": backbone, "image_size": size, "recipe": "probe", "method": "erm", "pretrained": False}
    (run,) = train_runs(target="sketch", device=options.gpu, workspace=workspace.root, **probe)
    ours = (time.perf_counter() - start) / count
    trained = Trained.load(run.path, hardware.device)
    features = Features(workspace, trained.network, trained.spec.settings, "auto")
    features.of(shards, np.arange(1))  # Recognises the weights, and checks the precision.
    fast = race({"fdg": lambda: features.of(shards, np.arange(len(shards)))}, rounds=1, warm_ups=0)["fdg"] / len(shards)

    files, probabilities = sorted(source.glob("sketch/*/*"))[:8], []
    for device in (options.gpu, "cpu"):
        answers = predict_images(run.path, files, top=7, precision="float32", device=device)["predictions"]
        by_class = [sorted(zip(answer["classes"], answer["probabilities"], strict=True)) for answer in answers]
        probabilities.append(np.array([[value for _, value in pairs] for pairs in by_class]))
    gap = float(np.abs(probabilities[0] - probabilities[1]).max())
    return [
        speedup(f"A probe of {backbone} on {hardware.describe()}", ours, "timm's forward in bfloat16", bare, None),
        speedup("Its features at the default precision", fast, "timm's forward in bfloat16", bare, None),
        Outcome("Its probabilities, off the CPU's", f"{gap:.1e}", "0.01", gap / 0.01, 1, at_most=True),
    ]
