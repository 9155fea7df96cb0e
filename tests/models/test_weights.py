import argparse
import io
import json
import resource
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from fdgcli import FdgError, load_model
from fdgcli.errors import explain
from fdgcli.models.checkpoints import read_state, write_state
from fdgcli.models.hed import Hed
from fdgcli.models.weights import load_weights

from ..support import TINY, environment, finish, same_weights, settings_for, start, stored

GFNET = ("--backbone", "gfnet-h-ti", "--method", "erm", "--set", "image_size=32", "--set", "steps=1", "--lr", 1e-9)


def saved(content):
    out = io.BytesIO()
    torch.save(content, out)
    return out.getvalue()


def test_an_official_checkpoint_loads_from_a_server_and_from_a_file(fdg, prepared, server, workspace):
    state = timm.create_model("gfnet_h_ti").state_dict()
    server.files["gfnet-h-ti.pth"] = saved({"model": state, "args": argparse.Namespace(lr=1)})
    (workspace / "fdg.toml").write_text(f'[mirrors.gfnet-h-ti]\nurl = "{server.url}"')
    served = fdg.train(*GFNET)
    backbone = load_model(served["run"]).backbone
    torch.testing.assert_close(backbone.blocks[2][5].mlp.fc1.weight, state["blocks.2.5.mlp.fc1.weight"])
    assert served["weights"] == "gfnet-h-ti from a mirror" and backbone.pos_embed.shape == (1, 64, 64)
    assert torch.equal(timm.create_model("gfnet_h_ti", pretrained=True).head.weight, state["head.weight"])
    assert len(server.requests) == 1

    save_file({f"module.{key}": value for key, value in state.items()}, "mine.safetensors")
    local = fdg.train(*GFNET, "--weights", "mine.safetensors")
    assert same_weights(served, local) and local["weights"].startswith("mine.safetensors (sha256:")
    assert fdg.train(*GFNET, "--weights", Path("mine.safetensors").rename("moved.safetensors"))["run"] == local["run"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {f"_orig_mod.module.{key}": value for key, value in state.items()},
        lambda state: {"epoch": 1, "state_dict": {f"model.{key}": value for key, value in state.items()}},
        lambda state: {"model_state_dict": state, "best": np.float64(0.9), "history": np.arange(3)},
    ],
)
def test_the_usual_wrappers_of_training_scripts(wrap):
    saved_model, model = (timm.create_model("test_resnet") for _ in range(2))
    torch.save(wrap(saved_model.state_dict()), "last.ckpt")
    load_weights(model, Path("last.ckpt"), "")
    torch.testing.assert_close(model.state_dict(), saved_model.state_dict())


def test_resized_filters_keep_their_corners():
    big, small = timm.create_model("gfnet_h_ti", img_size=96), timm.create_model("gfnet_h_ti", img_size=(64, 40))
    torch.save(big.state_dict(), "big.pth")
    load_weights(small, Path("big.pth"), "")
    found, given = (model.blocks[0][0].filter.complex_weight for model in (small, big))
    torch.testing.assert_close(found[[0, -1], [0, -1]], given[[0, -1], [0, -1]])
    assert small(torch.zeros(1, 3, 64, 40)).shape == (1, 1000)


def test_alexnet_is_torchvisions():
    theirs, ours, images = (
        torchvision.models.alexnet().eval(),
        timm.create_model("fdg_alexnet").eval(),
        torch.randn(1, 3, 64, 64),
    )
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours(images), theirs(images))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: saved({"model": Trap()}), "does not run pickled code"),
        (lambda: saved(timm.create_model("resnet34").state_dict()), r"does not fit resnet18.*unexpected \(layer1.2"),
        (lambda: saved({"conv1.weight": torch.zeros(1)}), r"missing.*conv1.weight is \(1,\), not \(64, 3, 7, 7\)"),
        (lambda: saved({"a": torch.zeros(9)})[:-99], "cut short"),
        (lambda: saved({"a": torch.ones(99)}).replace(b"\x80\x3f" + 2 * b"\0", 4 * b"\0"), "checksum"),
        (lambda: saved([1, 2]), "holds no weights"),
    ],
)
def test_a_wrong_file_is_refused(content, message):
    Path("wrong.pth").write_bytes(content())
    with pytest.raises(FdgError, match=message):
        load_weights(timm.create_model("resnet18"), Path("wrong.pth"), "resnet18")
    assert not Path("sprung").exists()


def test_a_failed_download_names_the_ways_out(fdg, prepared, server, workspace, tmp_path):
    (workspace / "fdg.toml").write_text(f'[mirrors.gfnet-h-ti]\nurl = "{server.url}"')
    own = fdg.fails("train", *TINY, *GFNET)
    hub = environment(HF_ENDPOINT=server.url, HF_HOME=str(tmp_path / "hub"), HF_HUB_CACHE=str(tmp_path / "hub"))
    hosted = finish(start("train", *TINY, "--backbone", "resnet18", env=hub), 1)[1]
    assert server.url in own and "huggingface.co/timm/resnet18.tv_in1k" in hosted
    assert all("--weights" in message and "--no-pretrained" in message for message in (own, hosted))
    assert "Traceback" not in hosted and not (workspace / "runs").exists()


def test_a_run_from_scratch_is_marked(fdg, prepared):
    run = fdg.train("--epochs", 1)
    assert not run["pretrained"] and "from scratch" in fdg.invoke("train", *TINY, "--epochs", 1).stdout
    assert "from scratch" in fdg.invoke("eval", run["run"]).stdout
    assert json.loads(Path(run["run"], "result.json").read_text())["weights"] == "none (from scratch)"


def test_hed_takes_bgr_and_is_the_same_stored_or_computed(fdg, shapes, prepared, server, workspace):
    """With weights that pass the first input channel through, the output is a sigmoid of blue less its mean."""
    state = {key: torch.zeros_like(value) for key, value in Hed().state_dict().items()}
    assert len(state) == 38 and state["moduleVggFiv.5.weight"].shape == (512, 512, 3, 3)
    state["moduleVggOne.0.weight"][0, 0, 1, 1] = state["moduleVggOne.2.weight"][0, 0, 1, 1] = 1
    state["moduleScoreOne.weight"][0, 0] = 0.02
    state["moduleCombine.0.weight"][0, 0] = 1
    server.files["network-bsds500.pth"] = saved(state)
    (workspace / "fdg.toml").write_text(f'[mirrors.hed]\nfiles."network-bsds500.pth" = ""\nurl = "{server.url}"')
    computed = fdg.train("--method", "hed", "--set", "steps=1")
    fdg("augment", shapes, "--views", "hed")
    blue = stored(prepared)["ink/disc/000.png"][..., 2:]
    expected = 255 / (1 + np.exp(-0.02 * (blue - 104.007).clip(0)))
    np.testing.assert_allclose(stored(prepared, "hed")["ink/disc/000.png"], expected, atol=0.51)
    computed["run"] = Path(computed["run"]).rename("computed")
    assert same_weights(computed, fdg.train("--method", "hed", "--set", "steps=1"))


def test_weights_that_learnt_with_quickgelu_get_it():
    """timm's notes say which they are."""
    for name in timm.list_pretrained("vit_*_clip_[0-9]*"):
        needs = "quickgelu" in str(timm.get_pretrained_cfg(name).notes).lower()
        assert ("quickgelu" in settings_for(backbone=name).backbone) == needs, name


def test_other_bytes_behind_a_name_make_another_run(fdg, prepared, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--timm--test_resnet.r160_in1k"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def run_from(seed):
        torch.manual_seed(seed)
        save_file(timm.create_model("test_resnet").state_dict(), snapshot / "model.safetensors")
        return fdg.train("--backbone", "test_resnet", "--set", "steps=1")["run"]

    first, second = run_from(0), run_from(1)
    assert first != second and (run_from(0), run_from(1)) == (first, second)


def test_written_weights_may_be_tied_and_are_as_readable_as_any_file(tmp_path):
    weight = torch.randn(4, 3)
    state = {"weight": weight, "tied": weight, "row": weight[1], "turned": weight.T, "count": torch.tensor(3)}
    write_state(file := tmp_path / "model.safetensors", state)
    torch.testing.assert_close(read_state(file), state, rtol=0, atol=0)
    (tmp_path / "other").touch()
    assert file.stat().st_mode == (tmp_path / "other").stat().st_mode


def test_weights_that_the_disk_has_no_room_for_leave_nothing_and_say_so(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as failure:
            write_state(tmp_path / "model.safetensors", {"weight": torch.zeros(10**6)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert explain(failure.value).startswith("The disk is full")
    assert not [*tmp_path.iterdir()]
