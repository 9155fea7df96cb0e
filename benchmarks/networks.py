"""One training step of GFNet-H-Ti and of ResNet-18 at 224 pixels, and of the digits network at 32."""

from functools import partial

import torch

from fdg_kernels.convolution import WinogradConvolutions
from fdgcli.models.gfnet import Block
from fdgcli.runtime.hardware import Hardware
from fdgcli.train.learner import Learner

from .baselines import plain_gfnet_block
from .harness import Options, Outcome, race, speedup
from .training import learner_for, plain_batch, settings_for

_BATCH = 16


def resnet(_: Options) -> list[Outcome]:
    return _against_torch("ResNet-18", "resnet18", rows=32, size=224, goal=1.1)


def digits(_: Options) -> list[Outcome]:
    return _against_torch("Digits network", "digits", rows=128, size=32, goal=1.5, held=1.1)


def _against_torch(
    title: str, backbone: str, rows: int, size: int, goal: float, held: float | None = None
) -> list[Outcome]:
    """In each precision that takes Winograd's convolution here. Both are channels-last, with a fused optimiser."""
    inputs, labels = torch.randn(rows, size, size, 3).permute(0, 3, 1, 2), torch.arange(rows) % 7

    def plain_step(plain: Learner, dtype: torch.dtype) -> None:
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(plain.network(inputs), labels)
        loss.backward()
        plain.optimizer.step()
        plain.optimizer.zero_grad()

    outcomes = []
    for dtype in sorted(WinogradConvolutions().dtypes, key=str):
        hardware = Hardware.choose("cpu", str(dtype).removeprefix("torch."))
        hardware.tune()
        ours, plain = (learner_for(settings_for("erm", backbone), hardware) for _ in range(2))
        steps = {
            "fdg": partial(ours.step, plain_batch(inputs, labels), 1e-5),
            "torch": partial(plain_step, plain, dtype),
        }
        each = {name: seconds / len(inputs) for name, seconds in race(steps, rounds=5).items()}
        case = f"{title} step, {hardware.precision}"
        outcomes.append(speedup(case, each["fdg"], "torch's layers", each["torch"], goal, held))
    return outcomes


def gfnet(_: Options) -> list[Outcome]:
    hardware = Hardware.choose("cpu")
    hardware.tune()
    learners = {
        name: learner_for(settings_for(method, "gfnet-h-ti", **{"aloft.probability": 1}), hardware)
        for name, method in (("fdg", "erm"), ("plain", "erm"), ("aloft", "aloft-e"), ("floor", "erm"))
    }
    for block in learners["plain"].network.modules():
        if isinstance(block, Block):
            block.forward = partial(plain_gfnet_block, block)
    for stage in learners["floor"].network.backbone.blocks:
        for block in stage:
            block.filter = torch.nn.Identity()
    inputs, labels = torch.randn(_BATCH, 224, 224, 3).permute(0, 3, 1, 2), torch.arange(_BATCH) % 7
    steps = {name: partial(learner.step, plain_batch(inputs, labels), 1e-5) for name, learner in learners.items()}
    times = {name: seconds / _BATCH for name, seconds in race(steps, rounds=5).items()}
    with_aloft, without = (f"{1e3 * times[name]:.3g} ms" for name in ("aloft", "fdg"))
    return [
        speedup(f"GFNet-H-Ti step, {hardware.precision}", times["fdg"], "plain rfft2", times["plain"], 1.25, held=1),
        speedup("Its floor: the step with no filters", times["floor"], "plain rfft2", times["plain"], None),
        Outcome(
            "GFNet-H-Ti with ALOFT-E always on",
            with_aloft,
            f"without: {without}",
            times["aloft"] / times["fdg"],
            1.15,
            at_most=True,
            held=1.3,
        ),
    ]
