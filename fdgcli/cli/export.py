from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from .common import OUTPUT_FILE, accuracy_option, fdg_command, plugin_option
from .predict import positive_option, sensitivity_option

if TYPE_CHECKING:
    from .terminal import Terminal


@fdg_command("export")
@click.argument("run")
@click.option("--output", "-o", type=OUTPUT_FILE, help="The file to write.  [default: RUN/model.onnx]")
@click.option(
    "--input",
    type=click.Choice(["images", "pixels"]),
    default="images",
    show_default=True,
    help="pixels puts the resizing, the normalisation and the thresholds inside the file.",
)
@accuracy_option
@positive_option
@sensitivity_option
@click.option(
    "--precision",
    type=click.Choice(["float32", "int8"]),
    default="float32",
    show_default=True,
    help="int8 is a third of the size, and is used only if it keeps the run's accuracy.",
)
@plugin_option
def command(terminal: "Terminal", **options: Any) -> Mapping[str, Any]:
    """Write a run's network as ONNX, with its class names and preprocessing.

    RUN is a run's folder, a part of its name, or "last".
    """
    from ..evaluate.export import export_run

    exported = export_run(**options, workspace=terminal.given_workspace)
    if exported["input"] == "pixels":
        takes = "uint8 pixels (batch, height, width, 3)"
    else:
        takes = "images (batch, 3, {0}, {0})".format(exported["preprocessing"]["resize"][-1])
    terminal.result(
        f"Wrote {exported['file']} in {exported['precision']}, with opset {exported['opset']}: "
        f"from {takes} to {', '.join(exported['outputs'])}."
    )
    if check := exported["check"]:
        terminal.notice(
            f"On {check['images']} source images, its probabilities in ONNX Runtime are within "
            f"{max(check['largest_difference'], 1e-4):.4f} of predict's."
        )
    terminal.notice(exported["terms"])
    return exported
