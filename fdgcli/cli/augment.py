from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .common import EXISTING_FOLDER, EXISTING_PATH, OUTPUT_FILE, fdg_command, plugin_option
from .source_options import source_options

if TYPE_CHECKING:
    from ..data.manifest import Manifest
    from .terminal import Terminal


@fdg_command("augment")
@click.argument("dataset", nargs=-1, required=True)
@click.option("--source", type=EXISTING_PATH, help="A local copy of a known dataset: folder, zip, tar or parquet.")
@click.option("--splits", type=EXISTING_FOLDER, help="A folder of split lists.")
@source_options
@click.option("--name", help="The dataset's name in the workspace.")
@click.option("--levels", type=click.IntRange(0, 5), default=5, show_default=True, help="Store levels 1 to N.")
@click.option("--views", multiple=True, metavar="A,B", help="Also store gaussian, gaussian-SIZE, canny or hed.")
@click.option("--size", type=click.IntRange(8, 2048), help="The stored side in pixels.  [default: 224; digits 32]")
@click.option(
    "--pad/--squash",
    "padded",
    default=None,
    help="Whether images keep their proportions.  [default: as before; squash]",
)
@click.option("--backend", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="What filters.")
@click.option("--decoder", type=click.Choice(["auto", "cpu", "dali"]), default="auto", help="What decodes.")
@click.option("--workers", type=click.IntRange(1, 1024), help="Threads.  [default: all cores]")
@click.option("--skip-bad", is_flag=True, help="Leave out unreadable files, and record them.")
@click.option(
    "--skip-duplicates/--keep-duplicates",
    default=None,
    help="Leave out images that repeat another domain's, or validate though trained on.  [default: as before; keep]",
)
@click.option(
    "--bits", type=click.IntRange(8, 16), help="The bits in use in 16-bit files.  [default: as before; by the data]"
)
@click.option("--preview", type=OUTPUT_FILE, help="Draw a labelled sheet of the views.")
@plugin_option
@click.option("--dry-run", is_flag=True, help="Print the size to be written, and stop.")
def command(
    terminal: "Terminal", dataset: tuple[str, ...], preview: Path | None, plugins: tuple[Path, ...], **options: Any
) -> dict[str, Any]:
    """Decode, resize and filter a dataset into shards.

    DATASET is a known name (see fdg datasets), a folder <domain>/<class>/<image>, an archive, or a table of labels.
    Of several paths, each is one site.
    """
    from ..augment.api import augment_dataset
    from ..augment.filters import view_words
    from ..data.manifest import Manifest
    from ..methods.registry import Registry

    registry, words = Registry(plugins), view_words(options["views"])
    if preview:
        from ..report.figures import require_picture_format

        require_picture_format(preview)
        # A plug-in's view is drawn, and never stored.
        options["views"] = [word for word in words if not registry.plugin(word)]
    outcome = augment_dataset(dataset, workspace=terminal.workspace.root, progress=terminal.progress, **options)
    if options["dry_run"]:
        _print_estimate(terminal, outcome)
        return outcome
    folder = Path(outcome["shards"])
    _summarise(terminal, Manifest.read(folder), folder, outcome["seconds"])
    if preview:
        from ..report.preview import draw_preview

        draw_preview(terminal.workspace, folder, words, preview, registry)
        terminal.result(f"Preview: {preview}")
    return outcome


def _print_estimate(terminal: "Terminal", plan: dict[str, Any]) -> None:
    from rich.filesize import decimal

    terminal.result(f"{plan['images']:,} images in {len(plan['domains'])} domains, as {', '.join(plan['arrays'])}.")
    terminal.result(
        f"Would write {decimal(plan['bytes'])} to {plan['shards']}, which has {decimal(plan['free'])} free."
    )
    if plan["bytes"] > plan["free"]:
        terminal.result(
            "That does not fit. With --levels 0 only the originals are stored, and training computes the views."
        )


def _summarise(terminal: "Terminal", manifest: "Manifest", folder: Path, seconds: float) -> None:
    from rich.filesize import decimal

    from ..data.manifest import TRAIN, VALIDATION

    roles, rows = "".join(chunk.roles for chunk in manifest.chunks), []
    for domain, count in manifest.counts.items():
        letters, roles = roles[:count], roles[count:]
        rows.append((domain, *(f"{number:,}" for number in (count, letters.count(TRAIN), letters.count(VALIDATION)))))
    title = f"{manifest.name}: {manifest.images:,} images of {len(manifest.classes)} classes, at {manifest.size} pixels"
    terminal.table(title, ("Domain", "Images", "Train", "Validation"), rows)
    terminal.result(f"Split: {manifest.split}. Stored: {', '.join(manifest.arrays)}.")
    if manifest.skipped:
        terminal.result(f"Skipped {len(manifest.skipped)} unreadable files, which manifest.json lists.")
    terminal.result(f"{decimal(manifest.bytes)} in {folder}; this call took {seconds:.1f} s.")
