"""Tries every GPU path in under ten minutes, goes on past failures, and writes one report."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click

_ROOT = Path(__file__).parent.parent
_SECONDS = 570
_LAST_LINES = 60


class Check(NamedTuple):
    name: str
    seconds: int  # the most that it may take
    arguments: tuple[object, ...]  # of python -m


class Verdict(NamedTuple):
    check: Check
    word: str
    seconds: float
    output: str


def checks(workspace: Path, images: Path | None, weights: Path | None, rehearse: bool) -> list[Check]:
    """The most telling come first, since the last ones get only the time that is left."""
    device, flags = ("cpu", ("--rehearse",)) if rehearse else ("cuda", ("--check",))
    run = ("--recipe", "quick", "--device", device, *(("--set", "steps=2") if rehearse else ()))
    run += ("--weights", weights) if weights else ("--no-pretrained",)
    source = images or workspace / "sources" / "demo"
    real = [
        Check("augment", 40, ("fdgcli", "augment", source, "--name", "real", "--backend", device, "--decoder", "cpu")),
        Check("A short run", 90, ("fdgcli", "train", "real", "--target", _last_domain(images), *run)),
    ]
    demo = [] if images else [Check("demo", 120, ("fdgcli", "demo", "--device", device))]
    limits = {"gpu_epoch": 120, "gpu_paper_run": 300}
    if rehearse:  # These tests build the CUDA source for the host, and go through CuPy's two benchmarks on it.
        tests = ("-k", "test_cuda")
    else:
        tests, limits = ("-m", "gpu"), {"gpu_filters": 45, "gpu_inputs": 45} | limits
    found = [
        Check("doctor", 60, ("fdgcli", "doctor")),
        *demo,
        *real,
        Check("The CUDA tests", 240, ("pytest", *tests, "-v", "--tb=short", "-rs", "-p", "no:cacheprovider")),
        *(Check(case, seconds, ("benchmarks", case, *flags)) for case, seconds in limits.items()),
    ]
    return [check._replace(seconds=2 * check.seconds) for check in found] if rehearse else found


def attempt(check: Check, seconds: float, workspace: Path) -> Verdict:
    if seconds < 1:
        return Verdict(check, "not run: no time was left", 0, "")
    # A clone needs no install.
    path = os.pathsep.join(map(str, [_ROOT, _ROOT / "kernels", *filter(None, [os.environ.get("PYTHONPATH")])]))
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *map(str, check.arguments)],
            cwd=_ROOT,
            env=os.environ | {"PYTHONPATH": path, "FDG_WORKSPACE": str(workspace)},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            word = "passed" if process.wait(seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            word = "STOPPED: out of time"
        finally:
            with suppress(ProcessLookupError):  # Its children too, which would hold the GPU.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return Verdict(check, word, time.monotonic() - start, output.read())


def report(verdicts: list[Verdict], rehearse: bool) -> str:
    lines = ["# A rehearsal on the CPU, with no GPU figure" if rehearse else "# fdg on a GPU", ""]
    lines += ["| Check | Outcome | Seconds |", "|---|---|--:|"]
    lines += [f"| {own.check.name} | {own.word} | {own.seconds:.0f} |" for own in verdicts]
    for own in verdicts:
        shown = own.output.splitlines()[-_LAST_LINES if own.word == "passed" else None :]
        command = f"$ python -m {shlex.join(map(str, own.check.arguments))}"
        lines += ["", f"## {own.check.name}", "", *(f"    {line}" for line in [command, *shown])]
    return "\n".join(lines) + "\n"


def _last_domain(images: Path | None) -> str:
    return max(folder.name for folder in images.iterdir() if folder.is_dir()) if images else "written_on_photo"


_INPUT = click.Path(exists=True, path_type=Path)


@click.command(help=__doc__)
@click.option("--images", type=_INPUT, help="<domain>/<class>/<image> for the short run.  [default: the demo set]")
@click.option("--weights", type=_INPUT, help="ResNet-18's weights for that run.  [default: from scratch]")
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), default="gpu-report.md")
@click.option("--rehearse", is_flag=True, help="Go through it on the CPU, at a small size.")
def main(images: Path | None, weights: Path | None, output: Path, rehearse: bool) -> None:
    end, verdicts = time.monotonic() + _SECONDS, []
    # Not resolved: a link into a hub's cache would lose the suffix that tells the format.
    images, weights = images and images.absolute(), weights and weights.absolute()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for check in checks(Path(folder), images, weights, rehearse):
            verdicts.append(attempt(check, min(check.seconds, end - time.monotonic()), Path(folder)))
            click.echo(f"{check.name}: {verdicts[-1].word}")
            output.write_text(report(verdicts, rehearse), encoding="utf-8")  # Each time, in case the machine goes.
    click.echo(f"Wrote {output}.")
    if failed := [own.check.name for own in verdicts if own.word != "passed"]:
        raise click.ClickException(f"Not passed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
