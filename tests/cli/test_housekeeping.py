"""`fdg runs` and `fdg clean`."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from fdgcli.data import manifest
from fdgcli.data.readers import Hold
from fdgcli.files import exclusive
from fdgcli.housekeeping import clean, folders

from ..support import ROOT, finish, same_weights, set_aside, shard_bytes, start
from .test_command_line import WITHOUT_TORCH

SHORT = ("--set", "steps=1", "--set", "image_size=16")
PROBE = (*SHORT, "--method", "erm", "--recipe", "probe")


def names(outcome):
    return [Path(run["run"]).name for run in outcome["runs"]]


def unfinished_copy(run, name, **settings):
    folder = Path(run["run"]).with_name(f"{name}-0123456789ab")
    folder.mkdir()
    content = json.loads(Path(run["run"], "settings.json").read_text())
    (folder / "settings.json").write_text(json.dumps(content | {"settings": content["settings"] | settings}))
    (folder / "checkpoint.pt").write_bytes(bytes(1000))
    return folder


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_runs_are_listed_with_what_differs_and_filtered_and_sorted(fdg, prepared):
    slow, fast = (fdg.train(*SHORT, "--method", "erm", "--lr", lr) for lr in (1e-4, 0.01))
    tail = fdg.train(*SHORT, "--method", "tail", "--lr", 0.01)
    listed = fdg("runs")["runs"]
    for entry, run in zip(listed, (slow, fast, tail), strict=True):
        assert all(entry[key] == run[key] for key in ("run", "val_accuracy", "target_accuracy", "method", "target"))
        assert entry["bytes"] == sum(file.stat().st_size for file in Path(run["run"]).iterdir())
    assert listed[0]["differences"] == {"method": "erm", "lr": 1e-4}
    assert names(fdg("runs", "--where", "lr=1e-2", "--where", "method=erm")) == [Path(fast["run"]).name]
    assert names(fdg("runs", "tail", "sand")) == [Path(tail["run"]).name]
    assert names(fdg("runs", "--sort", "lr", "--reverse"))[-1] == Path(slow["run"]).name
    assert names(fdg("runs", "--sort", "tail.size"))[0] == Path(tail["run"]).name
    assert "lr=0.0001" in fdg.invoke("runs").stdout.splitlines()[1]
    assert fdg.invoke("runs", "--names").stdout.split() == names({"runs": listed})
    assert "Did you mean 'method'" in fdg.fails("runs", "--where", "metod=erm")
    assert "KEY=VALUE" in fdg.fails("runs", "--where", "erm")


def test_every_state_is_told_and_no_damage_stops_the_listing(fdg, prepared, workspace):
    run = fdg.train(*SHORT)
    _, running, failed = (unfinished_copy(run, name) for name in ("stopped", "running", "failed"))
    (failed / "failure.txt").write_text("The loss is not finite.")
    for file, content in {"result.json": "[]", "settings.json": "[1]", "model.safetensors": None}.items():
        copy = Path(shutil.copytree(run["run"], workspace / "runs" / f"damaged-{file}"))
        (copy / file).write_text(content) if content else (copy / file).unlink()
    (workspace / "runs" / "my notes").mkdir()
    with exclusive(running):
        listed = fdg("runs")["runs"]
    assert len(listed) == 7 and "not finite" in fdg.invoke("runs", "--state", "failed").stdout
    assert all(Path(entry["run"]).name.startswith(entry["state"].replace("finished", "shapes")) for entry in listed)


def test_the_runs_of_format_1_are_listed_without_torch(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "stored")
    out, _ = finish(start("runs", "--json", "--workspace", stored, command=[sys.executable, "-c", WITHOUT_TORCH]))
    assert {run["method"]: run["state"] for run in json.loads(out)["runs"]} == {
        "erm": "stopped",
        "highpass+tail": "finished",
    }


def test_clean_frees_the_caches_and_nothing_else(fdg, prepared, shapes, workspace, tmp_path):
    Path("candidates.toml").write_text('candidates = [{ backbone = "digits" }]')
    fdg("fit", "shapes", "--candidates", "candidates.toml", "--device", "cpu")
    fdg("augment", shutil.make_archive("zipped", "zip", shapes), "--size", 16, "--levels", 0, "--dry-run")
    probe = fdg.train(*PROBE)
    unfinished_copy(probe, "stopped")
    for mine in (workspace / "features/mine", tmp_path / "cache/downloads/pacs"):
        mine.mkdir(parents=True)
        (mine / "file").write_text("mine")
    before = files_in(tmp_path)
    planned = fdg("clean", "--dry-run")
    assert files_in(tmp_path) == before and fdg("clean") == planned
    after = files_in(tmp_path)
    gone = before.keys() - after.keys()
    assert {path.relative_to(tmp_path).parts[1] for path in gone} >= {"features", "fits"}
    assert all(path.relative_to(tmp_path).parts[1] in ("features", "fits", "unpacked") for path in gone)
    assert after.items() <= before.items() and workspace / "features/mine/file" in after
    assert planned["freed_bytes"] >= sum(len(before[path]) for path in gone) > 0
    assert same_weights(set_aside(probe), fdg.train(*PROBE))


def test_an_unpacked_archive_goes(fdg, shapes, tmp_path):
    finish(start("augment", shutil.make_archive("zipped", "zip", shapes), "--size", 16, "--dry-run"))
    assert len(list(tmp_path.glob("cache/unpacked/**/*.png"))) == 90
    assert fdg("clean")["freed_bytes"] and not list(tmp_path.glob("cache/unpacked/*"))


def test_views_and_unfinished_runs_go_when_asked_for(fdg, prepared):
    run = fdg.train(*SHORT, "--method", "highpass")
    stopped, before = unfinished_copy(run, "stopped"), shard_bytes(prepared)
    assert fdg("clean", "--views", "--unfinished")["removed"] == [str(stopped)]
    assert shard_bytes(prepared) == {name: before[name] for name in before if name.startswith("original")}
    assert fdg("eval", run["run"])["runs"][0]["target_accuracy"] == run["target_accuracy"]
    fdg("augment", "shapes", "--decoder", "cpu", "--backend", "cpu")
    assert shard_bytes(prepared).keys() == before.keys()


def test_what_is_named_goes_unless_a_kept_run_needs_it(fdg, prepared, workspace, tmp_path):
    run = fdg.train(*SHORT)
    checksum = json.loads(Path(run["run"], "result.json").read_text())["checksums"]["model.safetensors"]
    child = unfinished_copy(run, "child", weights=f"sha256:{checksum}").name
    elsewhere = shutil.copytree(run["run"], tmp_path / "copies" / Path(run["run"]).name)
    before = files_in(tmp_path)
    assert "needed by 2 runs" in fdg.fails("clean", "shapes") and child in fdg.fails("clean", run["run"])
    for other in (elsewhere, workspace / "runs", workspace / "shards/shapes/manifest.json", "..", "nothing", "-"):
        fdg.fails("clean", "--", child, other)
    assert files_in(tmp_path) == before
    assert len(fdg("clean", run["run"], child)["removed"]) == 2 and not list(workspace.glob("runs/*"))
    assert fdg("clean", "shapes")["removed"] == [str(prepared)] and not prepared.exists()


def test_only_the_link_to_a_run_goes(fdg, prepared):
    run = fdg.train(*SHORT)
    kept = Path(set_aside(run)["run"]).absolute()
    Path(run["run"]).symlink_to(kept)
    fdg("clean", run["run"])
    assert not Path(run["run"]).is_symlink() and (kept / "result.json").exists()


@pytest.mark.parametrize("flags", [(), ("--views", "--unfinished")])
def test_nothing_goes_that_a_live_process_may_need(fdg, prepared, workspace, flags):
    running = unfinished_copy(run := fdg.train(*PROBE), "running")
    before, hold = files_in(workspace), Hold(prepared)
    assert fdg("clean", *flags)["in_use"] and "live fdg process" in fdg.fails("clean", run["run"])
    assert files_in(workspace) == before
    del hold
    with exclusive(running):
        assert fdg("clean", "--unfinished")["in_use"] == [str(running)]
        assert "live fdg process" in fdg.fails("clean", running.name)


@pytest.mark.parametrize("word", ["sand", "digits-erm", "s", "last", "SHAPES", "shape", "*", ".", ""])
def test_only_a_whole_name_removes_anything(fdg, prepared, workspace, word):
    run = fdg.train(*PROBE)
    before = files_in(workspace)
    assert "is not the whole name" in fdg.fails("clean", word)
    assert files_in(workspace) == before
    assert fdg("clean", *fdg.invoke("runs", "--names").stdout.split())["removed"] == [run["run"]]


def while_measuring(monkeypatch, event):
    """`event` happens after `clean` has listed the runs, and before it removes any."""
    caches = clean._caches
    monkeypatch.setattr(clean, "_caches", lambda *given, **more: event() and caches(*given, **more))


@pytest.mark.parametrize("is_named", [True, False])
def test_a_run_that_finishes_meanwhile_stays(fdg, prepared, monkeypatch, is_named):
    run = Path(fdg.train(*SHORT)["run"])
    result = (run / "result.json").rename("result.json")
    while_measuring(monkeypatch, lambda: result.rename(run / "result.json"))
    assert fdg("clean", run.name if is_named else "--unfinished")["in_use"] == [str(run)]
    assert (run / "model.safetensors").exists()


def test_a_dataset_that_gets_a_run_meanwhile_stays(fdg, prepared, monkeypatch):
    run = fdg.train(*SHORT)
    aside = set_aside(run)
    while_measuring(monkeypatch, lambda: shutil.move(aside["run"], run["run"]))
    assert fdg("clean", "shapes")["in_use"] == [str(prepared)]
    assert fdg("eval", run["run"])["runs"][0]["target_accuracy"] == run["target_accuracy"]


def test_a_full_disk_is_freed_though_it_has_no_room_for_a_lock_or_a_manifest(fdg, prepared, monkeypatch):
    def once_there_is_room(write):
        def guarded(*given, **more):
            if len(shard_bytes(prepared)) > shards - 2:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(*given, **more)

        return guarded

    shards = len(shard_bytes(prepared))
    (prepared / ".lock").unlink(missing_ok=True)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "write_json", once_there_is_room(manifest.write_json))
        patch.setattr(folders.FileLock, "acquire", once_there_is_room(folders.FileLock.acquire))
        assert fdg("clean", "--views")["freed_bytes"] > 0
    assert all(name.startswith("original") for name in shard_bytes(prepared))
    assert fdg.train(*SHORT, "--method", "highpass")["target"] == "sand"


def test_a_validation_score_of_images_that_were_trained_on_is_marked_and_ranks_last(fdg, prepared):
    clean_run, on_all = fdg.train(*SHORT), fdg.train(*SHORT, "--set", "train_on_validation=true")
    of_clean, of_all = (fdg.train(*SHORT, "--weights", run["run"]) for run in (clean_run, on_all))
    grandchild = fdg.train(*SHORT, "--weights", of_all["run"])
    resplit = fdg.train(*SHORT, "--weights", clean_run["run"], "--set", "split=domainbed")
    assert "An earlier run trained on validation images" in fdg.stderr
    listed = fdg("runs", "--sort", "val_accuracy", "--reverse")["runs"]
    assert [run["trained_on_validation"] for run in listed] == [False] * 2 + [True] * 4
    assert {run["run"] for run in listed[:2]} == {clean_run["run"], of_clean["run"]}
    marked = {line.split()[0] for line in fdg.invoke("runs").stdout.splitlines() if "* " in line}
    assert marked == {"*", *(Path(run["run"]).name for run in (on_all, of_all, grandchild, resplit))}
    everywhere = fdg("train", "--weights", on_all["run"], "--recipe", "demo", "--target", "none", *SHORT)["runs"][0]
    assert fdg("eval", everywhere["run"])["runs"][0]["caveat"] == "on images that it trained on"
