"""Tries every GPU path in under ten minutes, goes on past failures, and writes one report."""

import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click

_ROOT = Path(__file__).parent.parent
CAP_SECONDS = 585
_REHEARSAL_FACTOR = 10  # A CPU gets this many times as long.
_PACKAGES = "packages"
_LAST_LINES = 60


class Check(NamedTuple):
    name: str
    seconds: int  # its share of the cap
    arguments: tuple[object, ...]  # of python -m


class Verdict(NamedTuple):
    check: Check
    word: str
    seconds: float
    output: str


def checks(workspace: Path, images: Path | None, weights: Path | None, rehearse: bool) -> list[Check]:
    """Their seconds fit the cap. The longest come last, since each also gets the time that the earlier ones left."""
    device, flags = ("cpu", ("--rehearse",)) if rehearse else ("cuda", ("--check",))
    run = ("--recipe", "quick", "--device", device, *(("--set", "steps=2") if rehearse else ()))
    run += ("--weights", weights) if weights else ("--no-pretrained",)
    source, target = images or workspace / "sources" / "demo", _last_domain(images)
    fit = ("--candidates", _ROOT / "benchmarks" / "gpu_candidates.toml", "--target", target, "--device", device)
    # In a rehearsal, these tests build the CUDA source for the host, and go through CuPy's two benchmarks on it.
    tests = ("tests/kernels/test_cuda.py",) if rehearse else (*gpu_tests(), "-n", 4)
    cases = {"gpu_features": 25, **({} if rehearse else {"gpu_filters": 20, "gpu_inputs": 20}), "gpu_epoch": 60}
    return [
        Check("doctor", 45, ("fdgcli", "doctor")),  # It also compiles the CPU's kernels, for all that follow.
        *([] if images else [Check("demo", 40, ("fdgcli", "demo", "--device", device))]),
        Check("augment", 20, ("fdgcli", "augment", source, "--name", "real", "--backend", device, "--decoder", "cpu")),
        Check("A short run", 35, ("fdgcli", "train", "real", "--target", target, *run)),
        Check("fit", 35, ("fdgcli", "fit", "real", *fit)),
        Check("adapt", 20, ("fdgcli", "adapt", "last", source / target, "--device", device)),
        *(Check(case, seconds, ("benchmarks", case, *flags)) for case, seconds in cases.items()),
        Check("The CUDA tests", 120, ("pytest", *tests, "-v", "--tb=short", "-rs", "-p", "no:cacheprovider")),
        Check("gpu_paper_run", 130, ("benchmarks", "gpu_paper_run", *flags)),
    ]


def gpu_tests() -> tuple[object, ...]:
    """pytest's arguments. Only the files with a GPU test are named, as the others import what a bare machine lacks."""
    files = [file for file in sorted(_ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in file.read_text("utf-8")]
    return *(file.relative_to(_ROOT) for file in files), "-m", "gpu", "--continue-on-collection-errors"


def installing(wheels: Path, workspace: Path) -> Check:
    """The packages go into the check's own folder, and the machine's Python stays as it is."""
    options = ("--no-index", "--no-deps", "--no-compile", "--target", workspace / _PACKAGES)
    return Check("The wheels", 15, ("pip", "install", *options, *sorted(wheels.glob("*.whl"))))


def attempt(check: Check, seconds: float, workspace: Path) -> Verdict:
    if seconds < 1:
        return Verdict(check, "not run: no time was left", 0, "")
    # A clone needs no install.
    folders = [_ROOT, _ROOT / "kernels", workspace / _PACKAGES, os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(map(str, filter(None, folders)))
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
    lines += [f"| {verdict.check.name} | {verdict.word} | {verdict.seconds:.0f} |" for verdict in verdicts]
    for verdict in verdicts:
        shown = verdict.output.splitlines()[-_LAST_LINES if verdict.word == "passed" else None :]
        command = f"$ python -m {shlex.join(map(str, verdict.check.arguments))}"
        lines += ["", f"## {verdict.check.name}", "", *(f"    {line}" for line in [command, *shown])]
    return "\n".join(lines) + "\n"


def _last_domain(images: Path | None) -> str:
    return max(folder.name for folder in images.iterdir() if folder.is_dir()) if images else "written_on_photo"


_INPUT = click.Path(exists=True, path_type=Path)


@click.command(help=__doc__)
@click.option("--images", type=_INPUT, help="<domain>/<class>/<image> for the short run.  [default: the demo set]")
@click.option("--weights", type=_INPUT, help="ResNet-18's weights for that run.  [default: from scratch]")
@click.option(
    "--wheels", type=_INPUT, help="A folder of wheels that the machine lacks.  [default: .wheels, if it exists]"
)
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), default="gpu-report.md")
@click.option("--rehearse", is_flag=True, help="Go through it on the CPU, at a small size.")
def main(images: Path | None, weights: Path | None, wheels: Path | None, output: Path, rehearse: bool) -> None:
    start, allowed, verdicts = time.monotonic(), 0, []
    # Not resolved: a link into a hub's cache would lose the suffix that tells the format.
    images, weights = images and images.absolute(), weights and weights.absolute()
    wheels = (wheels or _ROOT / ".wheels").absolute()
    if not (has_wheels := any(wheels.glob("*.whl"))) and not find_spec("pydantic"):
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise click.ClickException(
            "fdg needs pydantic, which is not installed. Install it or, on a machine with a network, run:\n"
            f"  python -m pip download pydantic --only-binary=:all: --python-version {version} "
            f"--platform manylinux2014_{platform.machine()} -d .wheels\nand bring that folder with the clone."
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        workspace = Path(folder)
        for check in [installing(wheels, workspace)] * has_wheels + checks(workspace, images, weights, rehearse):
            allowed = min(allowed + check.seconds, CAP_SECONDS)
            verdicts.append(
                attempt(check, start + allowed * (_REHEARSAL_FACTOR if rehearse else 1) - time.monotonic(), workspace)
            )
            click.echo(f"{check.name}: {verdicts[-1].word}")
            output.write_text(report(verdicts, rehearse), encoding="utf-8")  # Each time, in case the machine goes.
    click.echo(f"Wrote {output}.")
    if failed := [verdict.check.name for verdict in verdicts if verdict.word != "passed"]:
        raise click.ClickException(f"Not passed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
