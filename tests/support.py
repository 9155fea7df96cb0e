import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images

from fdgcli.methods.registry import Registry
from fdgcli.models.backbones import blank_backbone
from fdgcli.models.network import Network
from fdgcli.spec import catalog
from fdgcli.spec.workspace import UserConfig
from fdgcli.train.resolve import resolve

ROOT = Path(__file__).parent.parent
VECTORS = ROOT / "tests" / "vectors"
SHARED = ROOT.parent / "shared"
FDG = [sys.executable, "-m", "fdgcli"]

DOMAINS, CLASSES = ("ink", "neon", "sand"), ("bar", "disc", "ring")
SINGLE_BACKBONES = [name for name, entry in catalog.backbones().items() if not entry.towers]
TINY = ("--backbone", "digits", "--recipe", "demo", "--set", "lr=5e-4", "--set", "epochs=3", "--set", "flip=true")
TINY += ("--set", "highpass.round_radius=true", "--batch-size", 8, "--device", "cpu", "--target", "sand")


def needs_shared(name):
    return pytest.mark.skipif(not (SHARED / name).exists(), reason=f"needs ../shared/{name}")


@cache
def _sample_photos():
    return [Image.fromarray(photo) for photo in load_sample_images().images]


def photos(height, width, count=2):
    pictures = [_sample_photos()[n % 2].rotate(7 * (n // 2)).resize((width, height)) for n in range(count)]
    return np.stack([np.asarray(picture) for picture in pictures])


def error(found, expected):
    return np.abs(np.asarray(found, np.float64) - np.asarray(expected, np.float64))


def draw_shape(shape, domain, rng):
    paper = np.array([(240, 240, 240), (10, 10, 40), (200, 170, 110)][domain % 3])
    picture = Image.fromarray(np.clip(paper + rng.normal(0, 6, (40, 40, 3)), 0, 255).astype(np.uint8))
    pen, ink = ImageDraw.Draw(picture), [(0, 0, 0), (60, 255, 200), (70, 30, 0)][domain % 3]
    x, y = (20 + rng.integers(-3, 4, 2)).tolist()
    if shape % 3 == 0:
        pen.rectangle((x - 15, y - 2, x + 15, y + 2), fill=ink)
    else:
        pen.ellipse((x - 12, y - 12, x + 12, y + 12), fill=ink if shape % 3 == 1 else None, outline=ink, width=2)
    return picture


def make_dataset(root, domains=DOMAINS, classes=CLASSES, count=10, seed=0, pattern="{domain}/{label}/{n:03}.png"):
    rng = np.random.default_rng(seed)
    for domain_number, domain in enumerate(domains):
        for shape, label in enumerate(classes):
            for n in range(count):
                path = root / pattern.format(domain=domain, label=label, n=n)
                path.parent.mkdir(parents=True, exist_ok=True)
                draw_shape(shape, domain_number, rng).save(path)
    return root


def encoded(picture, kind, **options):
    out = io.BytesIO()
    picture.save(out, kind, **options)
    return out.getvalue()


def stored(folder, array="original"):
    """Each stored image by its path, read without fdg."""
    images = {}
    for path in Path(folder).glob("*.h5"):
        with h5py.File(path) as shard:
            if array in shard:
                images |= dict(zip(shard["paths"].asstr()[:], shard[array][:], strict=True))
    return images


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.h5")}


def metrics(run):
    return [json.loads(line) for line in Path(run["run"], "metrics.jsonl").read_text().splitlines()]


def set_aside(run):
    """Moves a run out of the workspace, so that the same command trains it again."""
    return run | {"run": shutil.move(run["run"], "aside")}


def torchrun(*arguments):
    """The JSON of a command on two ranks, over loopback."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "fdgcli"]
    loopback = environment(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    return json.loads(finish(start(*arguments, "--json", command=command, env=loopback))[0])


def same_weights(first, second):
    one, other = (load_file(Path(run["run"], "model.safetensors")) for run in (first, second))
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def settings_for(dataset="own", **choices):
    return resolve(dataset, {key.replace("__", "."): value for key, value in choices.items()}, UserConfig())[1]


def methods_for(settings):
    return Registry().for_training(settings)


def network_for(backbone, method, size, classes=CLASSES, **choices):
    settings = settings_for(backbone=backbone, method=method, image_size=size, weights="none", **choices)
    return Network(blank_backbone(settings, len(classes)), settings, classes, methods_for(settings))


def start(*arguments, command=FDG, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell ignores Ctrl-C for the jobs that it puts in the background, and children inherit that.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen([*command, *map(str, arguments)], **pipes | options)


def finish(process, status=0):
    out, err = process.communicate(timeout=400)
    assert process.returncode == status, err
    return out, err


def wait_for(condition, process=None):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.005)


def group_is_gone(process):
    """Whether all that a process in its own session started has ended."""
    listing = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True, check=True).stdout
    return not any(
        int(group) == process.pid and state[0] != "Z" for group, state in map(str.split, listing.splitlines())
    )


def environment(**more):
    return os.environ | more
