"""Walks the registry: on a GPU, no method waits for the device or loops over images, and each runs in float16.

Without a GPU, torch's meta device stands in. Any read of a value raises there, and `Watcher` finds the other waits.
"""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from fdgcli.data.shards import Shards
from fdgcli.data.splits import split_for
from fdgcli.methods import hed
from fdgcli.methods.base import Training
from fdgcli.methods.built_in import built_in
from fdgcli.models.backbones import blank_backbone
from fdgcli.models.hed import Hed
from fdgcli.models.network import Network
from fdgcli.runtime.hardware import Hardware
from fdgcli.spec.workspace import Workspace
from fdgcli.train import batches
from fdgcli.train.feeds import ResidentFeed
from fdgcli.train.learner import Learner

from ..support import TINY, methods_for, set_aside, settings_for
from .test_every_method import ALWAYS

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


class Watcher(TorchFunctionMode):
    """Counts the calls that give a tensor on the device, and names those that bring it host memory and wait."""

    def __init__(self):
        super().__init__()
        self.calls, self.waits = 0, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        written = args[0] if function is torch.Tensor.__setitem__ else result
        if isinstance(written, torch.Tensor) and not written.is_cpu:
            self.calls += 1
            from_host = any(isinstance(given, torch.Tensor) and given.is_cpu and given.ndim for given in args)
            from_host |= function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
            if from_host and not (kwargs or {}).get("non_blocking"):
                self.waits.append(function.__name__)
        return result


@pytest.fixture
def stepper(prepared, monkeypatch):
    """Gives a function that takes a whole step, from the stored images to the update, with no value read."""
    monkeypatch.setattr(hed.HedEdges, "load", lambda view, _, device: setattr(view, "_network", Hed().to(device)))
    monkeypatch.setattr(batches, "choose_feed", lambda *given: ResidentFeed(*given[:3], given[3].device))

    def make(name, device, batch_size, precision="float32"):
        choices = {"backbone": "digits", "target": "sand", "batch_per_domain": True, "batch_size": batch_size}
        settings = settings_for(method=name, momentum=0, **choices, **ALWAYS)
        shards, methods, hardware = Shards(prepared), methods_for(settings), Hardware(torch.device(device), precision)
        split = split_for(shards, settings)
        network = Network(blank_backbone(settings, 3), settings, split.classes, methods).to_device(hardware.device)
        for method in methods:
            method.setup(Training(network, settings, split.sources, 10, 32, hardware.device))
        learner = Learner(network, methods, settings, hardware)
        stream = batches.Batches(shards, split, settings, methods, hardware, Workspace.locate())(range(10))
        return lambda: learner.step(next(stream), 1e-3)

    return make


@pytest.fixture
def prepared(fdg, shapes, workspace):
    """`canny` is computed on the host, ahead of the step, unless it is stored."""
    fdg("augment", shapes, "--size", 32, "--levels", 0, "--views", "canny", "--decoder", "cpu", "--backend", "cpu")
    return workspace / "shards" / "shapes"


def watched(step):
    step()  # It builds the constants.
    with Watcher() as watcher:
        step()
    return watcher


@pytest.mark.parametrize("name", built_in())
def test_a_step_neither_waits_nor_loops_over_images(stepper, name):
    few, many = (watched(stepper(name, "meta", batch_size)) for batch_size in (64, 256))
    assert many.waits == []
    assert 0 < many.calls <= few.calls + 10


def test_the_watcher_sees_a_wait():
    with Watcher() as watcher:
        torch.ones(3).to("meta")[torch.arange(2)] * torch.tensor([1, 2], device="meta")
    assert watcher.waits == ["to", "__getitem__", "tensor"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", built_in())
def test_cuda_itself_sees_no_wait(stepper, name, precision):
    Hardware.choose("cuda").tune()
    step = stepper(name, "cuda:0", 32, precision)
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert math.isfinite(loss.item())


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("name", [name for name, method in built_in().items() if method.overrides("take_step")])
def test_a_method_that_owns_its_step_learns_in_float16_as_in_float32(fdg, prepared, name, device):
    flags = ("--method", name, "--set", "optimizer=sgd", "--lr", 0.01, "--set", "steps=3", "--device", device)
    assert fdg("train", *TINY, *flags, "--precision", "float16", "--dry-run")["expected_seconds"] > 0
    start = fdg.train(*flags, "--lr", 1e-12)
    exact = set_aside(fdg.train(*flags, "--precision", "float32"))
    half = fdg.train(*flags, "--precision", "float16")
    assert half["precision"] == "float16"
    assert (weights_of(half) - weights_of(exact)).norm() < 0.1 * (weights_of(exact) - weights_of(start)).norm()


def weights_of(run):
    return torch.cat([tensor.flatten() for tensor in load_file(Path(run["run"], "model.safetensors")).values()])


def test_an_overflow_in_sams_first_pass_skips_the_step_and_spoils_nothing():
    settings = settings_for(backbone="test_resnet", method="sam", image_size=32, weights="none")
    methods, device = methods_for(settings), torch.device("cpu")
    network = Network(blank_backbone(settings, 2), settings, ("a", "b"), methods)
    methods[0].setup(Training(network, settings, ("a",), 10, 32, device))
    learner = Learner(network, methods, settings, Hardware(device, "float16"))
    learner.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**60)
    before, labels = [weight.clone() for weight in network.parameters()], torch.arange(2)
    learner.step(batches.Batch(torch.randn(2, 3, 32, 32), labels, labels, {}, 0), 0.1)
    assert all(map(torch.equal, before, network.parameters()))
    assert all(statistic.isfinite().all() for statistic in network.buffers())


def test_a_plug_in_that_does_not_scale_its_loss_takes_float32_and_says_so(fdg, prepared):
    code = "from fdgcli.methods.sam import Sam, Method\nclass Mine(Sam):\n name = 'mine'\n"
    Path("mine.py").write_text(code + " def take_step(self, batch, step): return Method.take_step(self, batch, step)")
    flags = ("--plugin", "mine.py", "--method", "mine", "--precision", "float16", "--set", "steps=2")
    assert fdg("train", *TINY, *flags, "--dry-run")["expected_seconds"] > 0
    assert fdg.train(*flags)["precision"] == "float32"
    assert "does not declare scales_its_loss" in fdg.stderr
