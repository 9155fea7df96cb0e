"""Time and memory of the commands that read every stored run, at 1,000 and 10,000 of them."""

import json
import shutil
from collections.abc import Callable

from fdgcli import train_runs
from fdgcli.files import seal_of, sha256
from fdgcli.housekeeping.clean import clean_workspace
from fdgcli.housekeeping.runs import list_runs
from fdgcli.spec.run_names import find_run
from fdgcli.spec.runs import RunFolder
from fdgcli.spec.workspace import Workspace
from fdgcli.sweep.run_table import run_table

from .harness import Options, Outcome, in_fresh_process, peak_megabytes, race

_SETTINGS = {"backbone": "digits", "recipe": "demo", "steps": 1, "image_size": 32}
_LISTING_SECONDS = 5


def stored_runs(options: Options) -> list[Outcome]:
    from .data import image_folder, prepare

    workspace, (few, many) = Workspace(options.scratch / "stored"), (10, 100) if options.rehearses else (1000, 10_000)
    prepare(workspace, image_folder(options.scratch / "small256", 256, 32), levels=0, size=32)
    (first,) = train_runs(target="domain0", method="erm", device="cpu", workspace=workspace.root, **_SETTINGS)
    measured = []
    for start, stop in ((1, few), (few, many)):
        _store_other_seeds(first, range(start, stop))
        measured.append(in_fresh_process(_measure, workspace))
    (small, small_memory), (large, large_memory) = measured
    shutil.rmtree(workspace.root)

    def growth(case: str, unit: str, at_few: float, at_many: float) -> Outcome:
        shown = f"{at_many:.2f} {unit}", f"at {few:,}: {at_few:.2f} {unit}"
        return Outcome(f"{case}, for each of {many:,} runs", *shown, (at_many / many) / (at_few / few), 1.25, True)

    listing = large["fdg runs"]
    return [
        *(growth(case, "s", small[case], large[case]) for case in large),
        growth("Their memory", "MB", small_memory, large_memory),
        Outcome(
            f"Listing {many:,} runs", f"{listing:.1f} s", f"{_LISTING_SECONDS} s", listing / _LISTING_SECONDS, 1, True
        ),
    ]


def _store_other_seeds(run: RunFolder, seeds: range) -> None:
    """Runs whose settings and results are whole, and whose weights are empty files."""
    spec, result = json.loads(run.settings_file.read_text()), json.loads(run.result_file.read_text())
    for seed in seeds:
        copy = RunFolder(run.path.with_name(f"copy-s{seed}-{seal_of(seed)[:12]}"))
        copy.path.mkdir()
        for name in result["checksums"]:
            (copy.path / name).touch()
        copy.settings_file.write_text(json.dumps(spec | {"settings": spec["settings"] | {"seed": seed}}, indent=1))
        checksums = {name: sha256(copy.path / name) for name in result["checksums"] if name != copy.result_file.name}
        content = result | {"seed": seed, "checksums": checksums}
        checksums[copy.result_file.name] = seal_of(content)
        copy.result_file.write_text(json.dumps(content, indent=1))


def _measure(workspace: Workspace) -> tuple[dict[str, float], float]:
    """Seconds by command, and the megabytes that they add to the process."""
    table = workspace.root / "table.toml"
    table.write_text('title = ""\nrows = [{ label = "erm", set.method = "erm" }]')
    commands: dict[str, Callable[[], object]] = {
        "fdg runs": lambda: list_runs(workspace=workspace.root),
        "fdg clean --dry-run": lambda: clean_workspace(dry_run=True, workspace=workspace.root),
        "Finding the last run": lambda: find_run(workspace, "last"),
        "fdg ablate --dry-run": lambda: run_table(table, dry_run=True, workspace=workspace.root, **_SETTINGS),
    }
    before = peak_megabytes()
    if damaged := list_runs(states=["damaged"], workspace=workspace.root):
        raise RuntimeError(f"A damaged run is quicker to list than a whole one: {damaged[0].problem}")
    return race(commands, rounds=3, warm_ups=0), peak_megabytes() - before
