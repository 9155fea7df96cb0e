"""The options that `train` and `ablate` share."""

from pathlib import Path
from typing import Any

import click

from .common import POSITIVE, Function, device_option, plugin_option, precision_option

_OPTIONS = (
    click.option("--backbone", metavar="NAME", help="resnet18, gfnet-h-ti, ..., or any timm model."),
    click.option(
        "--recipe",
        metavar="NAME",
        help="cnn, cnn-plus, digits, mlp, domainbed, quick, strong, probe, probe-then-tune, or your own.",
    ),
    click.option("--epochs", type=POSITIVE),
    click.option("--lr", type=float, help="The learning rate itself; it is never rescaled."),
    click.option("--batch-size", type=POSITIVE),
    click.option(
        "--weights",
        type=click.Path(path_type=Path),
        metavar="RUN|FILE",
        help="Start from this run, or this .pth or safetensors file.",
    ),
    click.option("--no-pretrained", is_flag=True, help="Start from random weights."),
    click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="See fdg settings."),
    plugin_option,
    device_option,
    precision_option,
    click.option("--compile", is_flag=True, help="Train with torch.compile."),
    click.option(
        "--cuda-graph/--no-cuda-graph",
        default=None,
        help="Replay each step as a CUDA graph.  [default: where it is safe]",
    ),
    click.option("--stream", is_flag=True, help="Keep the stored images off the GPU, to leave it more memory."),
    click.option("--tensorboard", is_flag=True, help="Also log to TensorBoard, in each run's folder."),
)


def run_options(function: Function) -> Function:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def as_keywords(assignments: tuple[str, ...], no_pretrained: bool, **options: Any) -> dict[str, Any]:
    """The options as `train_runs` and `run_table` take them. One that was not given is left to its default."""
    from ..spec.settings import parse_assignments

    given = {key: value for key, value in options.items() if value is not None}
    return given | {"settings": parse_assignments(assignments), "pretrained": not no_pretrained}
