import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fdgcli import load_model
from fdgcli.train.balance import row_weights
from fdgcli.train.draws import Sampler
from fdgcli.train.features import Features

from ..support import TINY, make_dataset, same_weights, set_aside, settings_for

PROBE = ("--recipe", "probe", "--set", "head_penalty=1")


@pytest.fixture
def computed(monkeypatch):
    """The number of images that have gone through a backbone."""
    counts, compute = [], Features._compute
    monkeypatch.setattr(Features, "_compute", lambda *given: counts.append(len(given[2])) or compute(*given))
    return counts


@pytest.mark.parametrize("method", ["erm", "highpass+canny", "gaussian+tail"])
def test_a_probe_is_an_ordinary_run(fdg, prepared, method):
    run = fdg.train(*PROBE, "--method", method)
    (scored,) = fdg("eval", run["run"])["runs"]
    assert run["val_accuracy"] == scored["val_accuracy"] == 100 and run["target_accuracy"] == scored["target_accuracy"]
    torch.manual_seed(0)
    first = torch.nn.Conv2d(3, 64, 3).weight
    assert torch.equal(load_model(run["run"]).backbone.features[0][0].weight, first)


def test_features_are_computed_once_for_each_image_and_view(fdg, shapes, prepared, workspace, computed):
    first = set_aside(fdg.train(*PROBE, "--method", "highpass"))
    assert sum(computed) == 90 + 54
    fdg("train", *TINY[:-2], *PROBE, "--method", "erm")
    make_dataset(shapes, ["ink"], ["bar"], count=1, seed=9, pattern="{domain}/{label}/new.png")
    fdg("augment", shapes, "--size", 32, "--name", "more")
    fdg("train", "more", *TINY, *PROBE, "--method", "erm")
    assert sum(computed) == 90 + 54 + 1

    file = next(workspace.glob("features/*-highpass-*/*.npy"))
    file.write_bytes(file.read_bytes()[:-4] + bytes([1, 2, 3, 4]))
    assert same_weights(first, fdg.train("shapes", *PROBE, "--method", "highpass")) and "is damaged" in fdg.stderr


def test_each_draw_of_a_view_is_its_own_and_more_draws_reuse_the_first(fdg, prepared, workspace, computed):
    for draws in (1, 3):
        fdg.train(*PROBE, "--method", "other-site", "--set", f"view_draws={draws}")
    assert sum(computed) == 90 + 3 * 54
    by_draw = [np.load(file)["features"] for file in workspace.glob("features/*-other-site*/*.npy")]
    assert len(np.unique(np.concatenate(by_draw), axis=0)) == 3 * 54


@pytest.mark.parametrize("method", ["aloft-e", "amplitude-mix", "swad"])
def test_a_probe_refuses_what_it_cannot_do(fdg, prepared, method):
    assert "probe-then-tune" in fdg.fails("train", *TINY, *PROBE, "--method", method)


def test_a_blend_lies_between_the_probe_and_the_tuned_weights(fdg, prepared):
    flags = ("--recipe", "probe-then-tune", "--method", "erm", "--set", "steps=3", "--set", "head_fit=999")
    runs = [fdg.train(*flags, "--set", change) for change in ("tune=false", "blend=0", "blend=0.25")]
    probe, tuned, blended = (load_file(Path(run["run"], "model.safetensors")) for run in runs)
    torch.testing.assert_close(blended, {key: 0.25 * probe[key] + 0.75 * tuned[key] for key in probe})
    assert (
        not same_weights(*runs[:2])
        and fdg("eval", runs[2]["run"])["runs"][0]["val_accuracy"] == runs[2]["val_accuracy"]
    )


def test_every_domain_or_the_named_ones(fdg, shapes, prepared):
    command = ("train", *TINY[:-2], *PROBE, "--method", "erm")
    (run,) = fdg(*command, "--target", "none")["runs"]
    assert (run["target"], run["target_accuracy"], run["sources"]) == ("none", None, ["ink", "neon", "sand"])
    (scored,) = fdg("eval", run["run"], "--report", "page.html", "--analysis", "gradcam")["runs"]
    assert scored["target_accuracy"] is None and "No domain was held out" in Path("page.html").read_text()
    (single,) = fdg(*command, "--train-on", "Neon")["runs"]
    assert single["sources"] == ["neon"] and list(single["target_accuracies"]) == ["ink", "sand"]
    assert "Choose one" in fdg.fails(*command, "--train-on", "neon", "--target", "ink")

    (shapes / "sand").rename(shapes / "none")
    fdg("augment", shapes)
    assert fdg(*command, "--target", "none")["runs"][0]["sources"] == ["ink", "neon"] and "is called" in fdg.stderr
    for domain in ("none", "neon"):
        shutil.rmtree(shapes / domain)
    fdg("augment", shapes)
    assert "--target none" in fdg.fails(*command) and fdg(*command, "--target", "none")["runs"][0]["sources"] == ["ink"]


def test_balance_gives_each_group_the_same_weight():
    labels, domains = np.array([0] * 8 + [1] * 2), np.array([0] * 7 + [1] * 3)
    for balance, groups in (("classes", labels), ("domains", domains), ("both", labels)):
        np.testing.assert_allclose(np.bincount(groups, row_weights(labels, domains, balance)), 5, rtol=1e-6)
    assert row_weights(labels, domains, "both")[7] == pytest.approx(2.5)
    rows, weights = np.arange(10, 20), row_weights(labels, domains, "classes")
    sampler = Sampler(settings_for(batch_size=10), [], rows, domains, 32, weights=weights)
    assert 0.42 < np.mean([sampler.draw(step).rows >= 18 for step in range(50)]) < 0.58


def test_a_class_that_is_never_predicted_is_named_and_balancing_finds_it(fdg, shapes, workspace):
    for path in shapes.glob("[in]*/ring/00[3-9].png"):
        path.unlink()
    fdg("augment", shapes, "--size", 32)
    flags = ("--recipe", "probe", "--method", "erm", "--set", "head_penalty=3000")
    plain, balanced = (fdg.train(*flags, "--set", f"balance={balance}") for balance in ("none", "classes"))
    assert "ring are never predicted" in " ".join(plain["notes"]) and "ring" not in " ".join(balanced["notes"])
    assert plain["val_balanced_accuracy"] <= 200 / 3 < balanced["val_balanced_accuracy"]


def test_going_on_from_a_run_keeps_its_tail_and_its_head_by_class_name(fdg, shapes, prepared):
    earlier = fdg.train("--epochs", 1, "--set", "image_size=48")
    for domain in shapes.iterdir():
        (domain / "ring").rename(domain / "annulus")
    fdg("augment", shapes)
    flags = ("--recipe", "cnn", "--lr", 1e-12, "--set", "steps=1", "--weights", earlier["run"])
    (run,) = fdg("train", *flags, "--target", "ink")["runs"]
    before, after = (load_file(Path(each["run"], "model.safetensors")) for each in (earlier, run))
    for key in ("backbone.classifier.0.weight", "backbone.classifier.0.bias"):
        before[key] = torch.cat([0 * before[key][:1], before[key][:2]])
    torch.testing.assert_close(after, before)
    (later,) = fdg("train", *flags[:-1], run["run"], "--target", "ink", "--set", "tail.size=8")["runs"]
    assert all("trained on ink, so that is no unseen domain" in " ".join(each["notes"]) for each in (run, later))
    assert "left out: tail" in " ".join(later["notes"])
