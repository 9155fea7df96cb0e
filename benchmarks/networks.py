"""One training step of GFNet-H-Ti at 224 pixels."""

from functools import partial

import torch

from fdgcli.hardware import Hardware
from fdgcli.models.gfnet import Block

from .baselines import plain_gfnet_block
from .harness import Options, Outcome, race, speedup
from .training import learner_for, settings_for

_BATCH = 16


def gfnet(_: Options) -> list[Outcome]:
    hardware = Hardware.choose("cpu")
    hardware.tune()
    learners = {
        name: learner_for(settings_for(method, "gfnet-h-ti", **{"aloft.probability": 1}), hardware)
        for name, method in (("fdg", "erm"), ("plain", "erm"), ("aloft", "aloft-e"))
    }
    for block in learners["plain"].network.modules():
        if isinstance(block, Block):
            block.forward = partial(plain_gfnet_block, block)
    inputs, labels = torch.randn(_BATCH, 224, 224, 3).permute(0, 3, 1, 2), torch.arange(_BATCH) % 7
    steps = {name: partial(learner.step, inputs, labels, 1e-5) for name, learner in learners.items()}
    times = {name: seconds / _BATCH for name, seconds in race(steps, rounds=9, warm_ups=3).items()}
    with_aloft, without = (f"{1e3 * times[name]:.3g} ms" for name in ("aloft", "fdg"))
    return [
        speedup(f"GFNet-H-Ti step, {hardware.precision}", times["fdg"], "plain rfft2", times["plain"], 1.25),
        Outcome(
            "The same with ALOFT-E always on",
            with_aloft,
            f"without: {without}",
            times["aloft"] / times["fdg"],
            1.15,
            at_most=True,
        ),
    ]
