import io
import json
import os
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save

from fdgcli.spec.runs import RunSpec
from fdgcli.spec.workspace import Workspace
from fdgcli.sweep.execute import Forecast
from fdgcli.sweep.local import device_slots
from fdgcli.sweep.task import Task, TrainOptions
from fdgcli.train.draws import Sampler
from fdgcli.train.record import History, Recorder
from fdgcli.train.run_index import RunIndex

from ..benchmark_files import serve_pacs
from ..stand_ins import slurm
from ..support import ROOT, finish, group_is_gone, same_weights, settings_for, start, wait_for

TABLE = """
title = "Mine"
seeds = 1
columns = [{ label = "Sand", target = "sand" }]
rows = [{ label = "erm", set = { method = "erm" } }, { label = "gaussian", set = { method = "gaussian" } }, %s]

[set]
backbone = "digits"
recipe = "demo"
lr = 5e-4
flip = true
highpass.round_radius = true
batch_size = 8
epochs = 2
"""
ABLATE = ("ablate", "--table", "mine.toml", "--device", "cpu", "--json")


def test_a_failed_run_neither_stops_the_rest_nor_hides(fdg, prepared):
    Path("mine.toml").write_text(TABLE % '{ label = "wild", set = { lr = 1e30 } }')
    earlier = fdg.train("--method", "erm", "--epochs", 2)
    out, err = finish(start(*ABLATE, "--jobs", 2), 1)
    outcome = json.loads(out)
    assert "3 runs, 1 done and 2 to do" in err and "1 run failed" in err and "not finite" in err
    assert [row["cells"][0]["seeds"] for row in outcome["rows"]] == [1, 1, 0] and len(outcome["failed"]) == 1
    assert outcome["rows"][0]["cells"][0]["mean"] == earlier["target_accuracy"]
    assert "gaussian_63" in fdg("datasets")["prepared"][0]["arrays"]
    assert fdg(*ABLATE[:-1], "--dry-run")["to_do"] == 1
    Path(earlier["run"], "model.safetensors").unlink()
    assert fdg(*ABLATE[:-1], "--report-only")["done"] == 2 and "model.safetensors" in fdg.stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_sweep_stops_its_children(prepared, workspace, how):
    Path("mine.toml").write_text(TABLE % "")
    process = start(*ABLATE, "--jobs", 2, "--epochs", 3000, start_new_session=True)
    wait_for(lambda: any(workspace.glob("runs/*/checkpoint.pt")), process)
    (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
    assert "Traceback" not in finish(process, 130 if how == signal.SIGINT else -9)[1]
    wait_for(lambda: group_is_gone(process))
    assert not list(workspace.glob("runs/*/failure.txt"))


def test_a_gap_table_measures_what_eval_does(fdg, prepared):
    Path("mine.toml").write_text('metric = "gap"' + TABLE % "")
    run = fdg.train("--method", "erm", "--epochs", 2)
    outcome = json.loads(finish(start(*ABLATE, "--rows", "erm"))[0])
    assert outcome["rows"][0]["cells"][0]["mean"] == pytest.approx(
        fdg("eval", run["run"], "--analysis", "gap")["runs"][0]["gap"], rel=1e-3
    )


def test_a_long_sweep_names_the_quick_flags(caplog):
    specs = [RunSpec(dataset="d", recipe="r", fingerprint="f", settings=settings_for(seed=seed)) for seed in range(4)]
    tasks = {
        spec.identity: Task(
            Workspace.locate(), spec, RunIndex(Workspace.locate()).folder_of(spec), TrainOptions(), False
        )
        for spec in specs
    }
    forecast, folder = Forecast(tasks, parallel=2), tasks[specs[0].identity].folder
    assert forecast.status() == ""
    folder.path.mkdir(parents=True)
    folder.progress_file.write_text('{"step": 4, "steps": 86400, "timed": 3, "share": 0, "seconds_per_step": 3}')
    with caplog.at_level("INFO", "fdgcli"):
        assert "6 days left" in forecast.status() and "--recipe quick --seeds 1" in caplog.text


@pytest.mark.parametrize(
    ("minutes_gone", "share", "whole_minutes", "corrections"),
    [
        pytest.param(120, 0.5, 240, [], id="on time"),
        pytest.param(20, 0.1, 200, [], id="a little quicker"),
        pytest.param(20, 0.2, 100, ["80 minutes"], id="much quicker"),
        pytest.param(60, 0.1, 600, ["9 hours"], id="much slower"),
        pytest.param(243, 0.99, 245, [], id="minutes late at the end"),
    ],
)
def test_a_sweep_corrects_a_time_that_was_far_off(monkeypatch, caplog, minutes_gone, share, whole_minutes, corrections):
    spec = RunSpec(dataset="d", recipe="r", fingerprint="f", settings=settings_for())
    task = Task(Workspace.locate(), spec, RunIndex(Workspace.locate()).folder_of(spec), TrainOptions(), False)
    task.folder.path.mkdir(parents=True)
    forecast = Forecast({spec.identity: task}, parallel=1)

    def look(minutes_gone, share, whole_minutes):
        monkeypatch.setattr("fdgcli.sweep.execute.time", SimpleNamespace(monotonic=lambda: 60 * minutes_gone))
        progress = {"steps": 60, "timed": 3, "share": share, "seconds_per_step": whole_minutes}
        task.folder.progress_file.write_text(json.dumps(progress))
        forecast.status()

    with caplog.at_level("INFO", "fdgcli"):
        look(0, 0, 240)
        look(minutes_gone, share, whole_minutes)
        look(minutes_gone, share, whole_minutes)
    assert caplog.messages == [f"Expected time: about {time}, with 1 at once." for time in ["4 hours", *corrections]]


@pytest.mark.parametrize("first_step", [1, 50])
def test_the_time_left_allows_for_inputs_that_grow(monkeypatch, first_step):
    """On a clock that charges each step a second for every 32 by 32 pixels."""
    settings = settings_for(start_size=96, image_size=224, steps=100)
    spec = RunSpec(dataset="d", recipe="r", fingerprint="f", settings=settings)
    task = Task(Workspace.locate(), spec, RunIndex(Workspace.locate()).folder_of(spec), TrainOptions(), False)
    task.folder.path.mkdir(parents=True)
    sampler = Sampler(settings, [], np.arange(64), np.zeros(64), 224)
    costs = [(sampler.draw(step).image_size / 32) ** 2 for step in range(100)]
    recorder = Recorder(task.folder, writes=True)
    for step in range(first_step, first_step + 4):
        monkeypatch.setattr("fdgcli.train.record.time", SimpleNamespace(monotonic=partial(sum, costs[:step])))
        recorder.write_progress(History(step, 100), sampler.share_done(step))
    assert f"{sum(costs[step:]) / 60:.0f} minutes left" in Forecast({spec.identity: task}, parallel=1).status()


def test_slots_take_the_gpus_in_turn():
    assert device_slots("auto", None, 2) == ["cuda:0", "cuda:1"] and device_slots("auto", None, 0) == ["cpu"]
    assert (
        device_slots("cuda", 3, 2) == ["cuda:0", "cuda:1", "cuda:0"] and device_slots("cuda:1", 2, 2) == ["cuda:1"] * 2
    )


@pytest.mark.gpu
def test_two_runs_share_a_gpu(prepared, workspace):
    Path("mine.toml").write_text(TABLE % "")
    finish(start(*ABLATE, "--device", "cuda:0", "--jobs", 2))
    assert [json.loads(file.read_text())["device"] for file in workspace.glob("runs/*/result.json")] == [
        torch.cuda.get_device_name()
    ] * 2


def test_slurm_gets_one_array_with_the_options(fdg, prepared, tmp_path, monkeypatch):
    Path("mine.toml").write_text((TABLE % "").replace('method = "gaussian"', 'method = "gaussian+own"'))
    plugin = ("--plugin", ROOT / "examples" / "own_method.py")
    slurm.install(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    outcome = fdg(*ABLATE[:-1], *plugin, "--launcher", "slurm", "--partition", "long; echo", "--time", 30, "--jobs", 2)
    script = (tmp_path / "bin" / "script").read_text()
    assert all(
        f"#SBATCH --{line}" in script
        for line in ("array=0-1%2", "partition='long; echo'", "time=30", "gpus-per-node=1")
    )
    assert (outcome["done"], outcome["failed"]) == (2, {})


@pytest.mark.skipif("FDG_TEST_PARTITION" not in os.environ, reason="set FDG_TEST_PARTITION to use a real Slurm")
def test_a_pre_empted_slurm_job_resumes(fdg, prepared, workspace):
    Path("mine.toml").write_text(TABLE % "")
    flags = ("--launcher", "slurm", "--partition", os.environ["FDG_TEST_PARTITION"], "--gpus", 0, "--cpus", 1)
    process = start(*ABLATE, *flags, "--epochs", 40)
    wait_for(lambda: any(workspace.glob("runs/*-erm-*/checkpoint.pt")), process)
    job = next(workspace.glob("slurm/*_0_0_log.out")).name.removesuffix("_0_log.out")
    subprocess.run(["scancel", "--signal=USR2", job], check=True)  # What Slurm sends before it pre-empts.
    assert json.loads(finish(process)[0])["done"] == 2
    assert "Requeued job" in (workspace / "slurm" / f"{job}_0_log.out").read_text()
    resumed = {"run": next(workspace.glob("runs/*-erm-*")).rename("resumed")}
    assert same_weights(resumed, fdg.train("--method", "erm", "--epochs", 40))


def test_the_three_headline_lines_as_typed(server, tmp_path, monkeypatch):
    """Each of the table's 24 runs writes a ResNet-18, which makes this the slowest test."""
    monkeypatch.delenv("FDG_WORKSPACE")
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    checkpoint = io.BytesIO()
    torch.save({"model": timm.create_model("gfnet_h_ti").state_dict()}, checkpoint)
    server.files["gfnet-h-ti.pth"] = checkpoint.getvalue()
    server.files["model.safetensors"] = save(timm.create_model("resnet18").state_dict())
    Path("fdg-workspace").mkdir()
    Path("fdg-workspace/fdg.toml").write_text(
        '[defaults]\nrecipe = "tiny"\nseeds = 1\n'
        "[recipes.tiny]\nsteps = 1\nbatch_size = 2\nimage_size = 32\nmomentum = 0\n"
        + serve_pacs(server, host='hub = "flwrlabs/pacs"\nhub_type = "dataset"')
        + f'[mirrors.gfnet-h-ti]\nurl = "{server.url}"'
    )
    assert "84 images of 7 classes, at 224 pixels" in finish(start("augment", "pacs", "--levels", "5"))[0]
    assert "Average" in finish(start("train", "--backbone", "gfnet-h-ti"))[0]
    table = finish(start("ablate", "--table", "tail"))[0]
    assert (
        table.count("(1)") == 30 and "[86.79]" in table and "timm/resnet18.tv_in1k" in table and "recipe=tiny" in table
    )
    shutil.rmtree("fdg-workspace")
