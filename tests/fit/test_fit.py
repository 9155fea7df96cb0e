import csv
import io
import json
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch

import fdgcli
from fdgcli import files
from fdgcli.evaluate.trained import Trained
from fdgcli.fit import sample, search, trials
from fdgcli.fit.api import _MULTIPLES, _SECONDS, _amount
from fdgcli.fit.candidates import read_candidates
from fdgcli.fit.journal import Clock, Journal
from fdgcli.methods.registry import Registry
from fdgcli.models import shortcuts
from fdgcli.models.int8 import has_int8_kernel
from fdgcli.spec.workspace import UserConfig
from fdgcli.train import run as training
from fdgcli.train.learner import Learner

from ..support import make_dataset, same_weights, set_aside

# Random convolutions tell the shapes apart, and need no download.
CANDIDATES = """
set = { backbone = "digits" }
candidates = [{ head_penalty = 1e6 }, { method = "gaussian", head_penalty = 1 }, %s]
"""
FIT = ("fit", "shapes", "--candidates", "mine.toml", "--device", "cpu")


@pytest.fixture(autouse=True)
def offline(monkeypatch, prepared, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    Path("mine.toml").write_text(CANDIDATES % "")


def test_it_ranks_by_leaving_each_source_out_and_trains_the_best_on_everything(fdg):
    outcome = fdg(*FIT)
    (winner,) = (entry for entry in outcome["candidates"] if entry["winner"])
    assert (
        winner["accuracy"] == outcome["expected_accuracy"] == max(entry["accuracy"] for entry in outcome["candidates"])
    )
    flags = ("--backbone", "digits", "--recipe", "probe", "--method", "gaussian", "--set", "head_penalty=1")
    in_turn = {
        run["target"]: run["target_accuracy"] for run in fdg("train", *flags, "--set", "train_on_validation=1")["runs"]
    }
    assert outcome["by_domain"] == pytest.approx(in_turn) and outcome["worst_accuracy"] == pytest.approx(
        min(in_turn.values())
    )
    assert outcome["expected_deviation"] == pytest.approx(np.std([*in_turn.values()], ddof=1))
    result = json.loads(Path(outcome["run"], "result.json").read_text())
    assert result["counts"]["train"] == {"ink": 30, "neon": 30, "sand": 30} and outcome["target_accuracy"] is None
    printed = fdg.invoke(*FIT).stdout
    assert all(words in printed for words in ("Expected accuracy on a new domain", "Worst domain", "Next: fdg predict"))


def test_a_hidden_domains_images_change_nothing(fdg, shapes, workspace, monkeypatch):
    monkeypatch.setattr(sample, "_LARGEST", 0)  # so that the ranking takes a sample
    Path("mine.toml").write_text(CANDIDATES % '{ recipe = "probe-then-tune", steps = 2, batch_size = 8 }')
    first = fdg(*FIT, "--target", "neon")
    shutil.rmtree(shapes / "neon")
    shutil.rmtree(workspace / "features")
    make_dataset(shapes, ["neon"], ["ant", "ring", "bar"], count=4, seed=5)
    second = fdg(*FIT, "--target", "neon")
    results = [json.loads(Path(outcome["run"], "result.json").read_text()) for outcome in (first, second)]
    assert [result["counts"]["target"] for result in results] == [{"neon": 30}, {"neon": 12}]
    scores = [{entry["name"]: entry["accuracy"] for entry in outcome["candidates"]} for outcome in (first, second)]
    assert same_weights(first, second) and scores[0] == scores[1] and None not in scores[0].values()
    calibrations = [Path(outcome["run"], "calibration.json").read_text() for outcome in (first, second)]
    assert calibrations[0] == calibrations[1] and list(second["by_domain"]) == ["ink", "sand"]


def test_it_says_why_each_candidate_was_skipped(fdg):
    more = '{ backbone = "test_resnet" }, { backbone = "resnet18" }, { recipe = "quick", epochs = 1000000 }'
    Path("mine.toml").write_text(CANDIDATES % more)
    skipped = [entry["skipped"] for entry in fdg(*FIT, "--max-parameters", "5M")["candidates"] if entry["skipped"]]
    assert len(skipped) == 3 and all(
        words in reason for words, reason in zip(("not cached", "of the budget", "11.2 million"), skipped, strict=True)
    )
    assert "No candidate could be tried" in fdg.fails(*FIT, "--max-parameters", 10)


def test_a_size_that_a_backbone_cannot_take_and_a_class_that_cannot_be_scored_are_named(fdg, shapes):
    for domain in ("neon", "sand"):
        shutil.rmtree(shapes / domain / "ring")
    Path("mine.toml").write_text(CANDIDATES % '{ backbone = "alexnet", image_size = 32 }')
    outcome = fdg(*FIT)
    assert "cannot run at this size" in outcome["candidates"][-1]["skipped"] and outcome["unscored_classes"] == ["ring"]
    assert fdg("predict", outcome["run"], shapes / "ink", "--accuracy", outcome["abstain_accuracy"])["threshold"] > 0
    assert fdg("eval", outcome["run"])["runs"][0]["trained_on_these"] and "no score on an unseen" in fdg.stderr
    Path(outcome["run"], "calibration.json").unlink()
    assert fdg("predict", outcome["run"], shapes / "ink") and "calibration.json is missing" in fdg.stderr


def test_a_tiny_budget_still_gives_a_model_and_says_that_it_was_passed(fdg):
    outcome = fdg(*FIT, "--budget", "0.01s")
    assert [entry["accuracy"] is None for entry in outcome["candidates"]] == [
        False,
        True,
    ] and "over the budget" in fdg.stderr


def test_a_trial_that_runs_past_the_budget_is_stopped_for_good(fdg, monkeypatch):
    Path("mine.toml").write_text(CANDIDATES % '{ recipe = "quick", steps = 5000 }')
    step, clock = Learner.step, [0]
    monkeypatch.setattr(search, "time_training", lambda *_: 0.001)
    monkeypatch.setattr(Journal, "seconds", property(lambda _: clock[0]))
    monkeypatch.setattr(Learner, "step", lambda *arguments: clock.insert(0, clock[0] + 40_000) or step(*arguments))
    for _ in range(2):
        assert "slower than expected" in fdg(*FIT, "--budget", "1d")["candidates"][-1]["skipped"]
    assert clock[0] == 120_000


def test_a_fine_tuned_candidate_is_admitted_by_the_time_of_its_own_steps(fdg, monkeypatch):
    """Its four trainings take 4,864 images. At three forward passes each, they would be far past the budget."""
    Path("mine.toml").write_text(CANDIDATES % '{ recipe = "quick", steps = 50, batch_size = 32 }')
    monkeypatch.setattr(search, "time_backbone", lambda *_: (1, 1))
    monkeypatch.setattr(search.Search, "_try_tuned", lambda *_: "It was admitted.")
    assert fdg(*FIT, "--budget", "4h")["candidates"][-1]["skipped"] == "It was admitted."
    monkeypatch.setattr(search, "time_training", lambda *_: 3)
    assert "of the budget" in fdg(*FIT, "--budget", "241m")["candidates"][-1]["skipped"]
    monkeypatch.setattr(search, "time_training", lambda *_: pytest.fail("It could not fit at any pace."))
    assert "of the budget" in fdg(*FIT, "--budget", "1h")["candidates"][-1]["skipped"]


@pytest.mark.parametrize(("budget", "admitted"), [("10h", 0), ("3h", 1), ("1h", 2)])
def test_of_a_list_of_steps_the_first_that_fits_the_budget_is_tried(fdg, monkeypatch, budget, admitted):
    """At a second an image, the four trainings take 3.3, 1.7 and 0.3 hours, with the margin."""
    Path("mine.toml").write_text(CANDIDATES % '{ recipe = "quick", steps = [100, 50, 10], label = "tuned" }')
    timings = []
    monkeypatch.setattr(search, "time_training", lambda *_: timings.append(1) or 1)
    monkeypatch.setattr(search.Search, "_try_tuned", lambda *_: "It was admitted.")
    tuned = fdg(*FIT, "--budget", budget)["candidates"][2:]
    assert [entry["name"].partition("tuned, ")[2] for entry in tuned] == ["steps=100", "steps=50", "steps=10"]
    reasons = ["of the budget"] * admitted + ["admitted"] + [f"with {(100, 50, 10)[admitted]} steps"] * (2 - admitted)
    assert all(words in entry["skipped"] for words, entry in zip(reasons, tuned, strict=True)) and len(timings) == 1


def test_a_fold_with_two_of_three_sources_takes_two_thirds_of_the_steps(fdg, monkeypatch):
    Path("mine.toml").write_text('candidates = [{ backbone = "digits", recipe = "quick", steps = 6, batch_size = 8 }]')
    monkeypatch.setattr(search, "time_training", lambda *_: 0.001)
    step, taken = Learner.step, []
    monkeypatch.setattr(Learner, "step", lambda self, batch, lr: taken.append(batch.step) or step(self, batch, lr))
    fdg(*FIT)
    assert taken == [*range(4), *range(4), *range(4), *range(6)]


def test_stored_features_count_as_free(fdg, monkeypatch):
    monkeypatch.setattr(search, "time_backbone", lambda *_: (1000, 1000))
    assert [entry["accuracy"] is None for entry in fdg(*FIT)["candidates"]] == [False, True]
    fdg(*FIT, "--budget", "9d")
    assert not any(entry["skipped"] for entry in fdg(*FIT, "--budget", "9m")["candidates"])


def test_a_long_probe_is_not_tried_beside_a_nearly_perfect_one(fdg, monkeypatch):
    monkeypatch.setattr(search.Search, "_trial_seconds", lambda *_: 200)
    monkeypatch.setattr(search.Entry, "accuracy", property(lambda entry: entry.held_out and 95))
    assert "--budget 23m would try it" in fdg(*FIT)["candidates"][1]["skipped"]
    assert fdg(*FIT, "--budget", "23m")["candidates"][1]["skipped"] is None


@pytest.fixture
def trainings(monkeypatch):
    """The method of each network that is trained. Add a number to `stop_at` for a Ctrl-C before that training."""
    run_stages, record = training.run_stages, SimpleNamespace(methods=[], stop_at=[])

    def recorded(work):
        record.methods.append(work.settings.method)
        if len(record.methods) in record.stop_at:
            raise KeyboardInterrupt
        run_stages(work)

    for module in (training, trials):
        monkeypatch.setattr(module, "run_stages", recorded)
    return record


def test_a_stopped_fit_goes_on_from_its_finished_trials(fdg, trainings):
    trainings.stop_at.append(5)
    assert "Stopped" in fdg.fails(*FIT)
    outcome = fdg(*FIT)
    assert trainings.methods == ["erm"] * 3 + ["gaussian"] * (2 + 2 + 1)
    assert fdg(*FIT)["run"] == outcome["run"] and len(trainings.methods) == 8


def test_damaged_trials_are_computed_again_though_the_budget_is_spent(fdg, workspace, monkeypatch):
    first = fdg(*FIT)
    for number, file in enumerate(workspace.glob("fits/*/*.npz")):
        content = file.read_bytes()
        file.write_bytes([b"", content[:-40], content[:900] + bytes([content[900] ^ 1]) + content[901:]][number % 3])
    shutil.rmtree(workspace / "features")
    with monkeypatch.context() as later:
        later.setattr(Journal, "seconds", 1e6)
        assert fdg(*FIT)["candidates"] == first["candidates"] and fdg.stderr.count("is damaged") == 6
    next(workspace.glob("fits/*/*.json")).write_text("{")
    assert fdg(*FIT)["run"] == first["run"] and "planned again" in fdg.stderr


def test_other_weights_under_the_same_name_get_their_own_estimate(fdg, tmp_path, workspace):
    repository = tmp_path / "hub" / "models--timm--test_resnet.r160_in1k"
    for folder in ("refs", f"snapshots/{'0' * 40}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    Path("mine.toml").write_text('candidates = [{ backbone = "test_resnet", image_size = 32 }]')
    temperatures = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        state = timm.create_model("test_resnet").state_dict()
        safetensors.torch.save_file(state, repository / "snapshots" / ("0" * 40) / "model.safetensors")
        temperatures.append(fdg(*FIT)["temperature"])
    shutil.rmtree(workspace / "fits")
    assert temperatures[0] != temperatures[1] == fdg(*FIT)["temperature"]


def test_the_clock_stands_still_while_another_process_has_the_lock(tmp_path):
    is_held = threading.Event()

    def hold():
        with files.exclusive(tmp_path):
            is_held.set()
            time.sleep(2)

    threading.Thread(target=hold).start()
    is_held.wait()
    clock, started = Clock(), time.monotonic()
    with files.exclusive(tmp_path):
        assert time.monotonic() - started - clock.seconds > 1


def test_copies_across_domains_do_not_enter_the_estimate(fdg, shapes):
    shutil.rmtree(shapes / "sand")
    shutil.copytree(shapes / "ink", shapes / "twin")
    outcome = fdg(*FIT)
    assert list(outcome["by_domain"]) == ["neon"] and outcome["unscored_domains"] == ["ink", "twin"]


def test_many_sites_take_few_folds_and_a_candidate_far_behind_is_dropped_early(fdg, tmp_path, trainings):
    sites = make_dataset(tmp_path / "sites", [f"site{number}" for number in range(12)], count=9)
    candidates = "{ head_penalty = 1 }, { head_penalty = 1e12, seed = 1 }"
    Path("mine.toml").write_text(f'set = {{ backbone = "digits" }}\ncandidates = [{candidates}]')
    fdg("augment", sites, "--size", 32, "--levels", 0)
    outcome = fdg("fit", "sites", *FIT[2:])
    assert len(outcome["by_domain"]) == 12 and "clearly behind on 108 images" in outcome["candidates"][1]["skipped"]
    assert len(trainings.methods) == 6 + 6 + 6 + 1


def test_several_folders_are_sites_and_the_run_keeps_what_to_expect(fdg, shapes):
    outcome = fdg("fit", shapes / "ink", shapes / "neon", *FIT[2:], "--layout", "class")
    low, high = outcome["interval"]
    assert list(outcome["by_domain"]) == ["ink", "neon"] and low < outcome["expected_accuracy"] <= high
    trained = Trained.load(Path(outcome["run"]), torch.device("cpu"))
    assert (trained.calibration.expectation.low, trained.calibration.expectation.high) == (low, high)
    assert trained.statistics is not None


def test_a_candidate_past_the_latency_is_not_tried(fdg, monkeypatch):
    Path("mine.toml").write_text(CANDIDATES % "{ image_size = 64 }")
    monkeypatch.setattr(search, "time_backbone", lambda settings, _: (0, settings.image_size / 1000))
    candidates = fdg(*FIT, "--max-latency", "50ms")["candidates"]
    assert [(entry["latency"], entry["skipped"]) for entry in candidates[1:]] == [
        (0.032, None),
        (0.064, "It takes 64.0 ms for an image."),
    ]


@pytest.mark.skipif(not has_int8_kernel(torch.device("cpu")), reason="needs an x86 processor")
@pytest.mark.parametrize("most_points_lost", [100, -100])
def test_int8_ranks_only_if_it_passes_its_check_and_never_reaches_the_model(
    fdg, workspace, monkeypatch, most_points_lost
):
    Path("mine.toml").write_text(
        '[[candidates]]\nbackbone = "test_vit"\nweights = "none"\nimage_size = 32\nhead_penalty = 0.1'
    )
    monkeypatch.setattr(shortcuts, "MOST_POINTS_LOST", most_points_lost)
    quick = set_aside(fdg(*FIT, "--precision", "int8"))
    passed = most_points_lost > 0
    assert quick["ranked_in"] == ("int8" if passed else "float32") and passed != ("ranked again" in fdg.stderr)
    assert quick["candidates"][0]["accuracy"] == pytest.approx(
        quick["shortcut_score"]["accuracy" if passed else "exact_accuracy"]
    )
    int8, float32 = (
        np.sort(np.concatenate([np.load(file) for file in workspace.glob(f"features/*-{kind}-*/*.npy")]), order="image")
        for kind in ("int8", "pooled")
    )
    assert 0 < np.abs(int8["features"] - float32["features"]).mean() < 0.1 * np.abs(float32["features"]).mean()
    for folder in ("features", "fits"):
        shutil.rmtree(workspace / folder)
    exact = fdg(*FIT)
    assert same_weights(quick, exact) and quick["temperature"] == exact["temperature"]


def test_with_one_domain_the_estimate_is_for_that_domain(fdg, shapes):
    for domain in ("neon", "sand"):
        shutil.rmtree(shapes / domain)
    assert "holds for that domain alone" in fdg.invoke(*FIT).stdout
    outcome = fdgcli.fit_model(shapes, candidates="mine.toml", device="cpu")
    assert outcome["one_domain"] and outcome["expected_deviation"] is None


def test_predict_eval_and_onnx_share_the_temperature_and_the_threshold(fdg, shapes):
    outcome = fdg(*FIT)
    run, temperature = outcome["run"], outcome["temperature"]
    accuracy = json.loads(Path(run, "calibration.json").read_text())["cuts"][-1]["accuracy"]
    rows = list(
        csv.DictReader(io.StringIO(fdg.invoke("predict", run, shapes, "--abstain", "--accuracy", accuracy).stdout))
    )
    exported = fdg("export", run, "--accuracy", accuracy)
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(exported["file"]).metadata_props}
    assert metadata["temperature"] == temperature == fdg("eval", run)["runs"][0]["temperature"] != 1
    assert [row["abstained"] for row in rows] == [
        str(float(row["probability_1"]) < metadata["threshold"]).lower() for row in rows
    ]
    Path(run, "calibration.json").write_text(Path(run, "calibration.json").read_text().replace("0.", "1.", 1))
    assert "calibration.json is damaged" in fdg.fails("predict", run, shapes)
    assert fdg(*FIT)["run"] == run and "calibration.json" not in fdg.stderr and fdg("predict", run, shapes)


def test_fdgs_own_candidates_are_valid_and_distinct():
    candidates = read_candidates(None, "", {}, UserConfig(), Registry())
    assert len({candidate.name for candidate in candidates}) == len(candidates) > 8


@pytest.mark.parametrize(
    ("text", "message"),
    [("candidates = []", "at least 1"), ("candidates = [{ lrr = 1 }]", "candidate 1: Unknown setting 'lrr'")],
)
def test_a_wrong_candidate_is_named(fdg, text, message):
    Path("mine.toml").write_text(text)
    assert message in fdg.fails(*FIT)


def test_amounts():
    assert [_amount(text, _SECONDS, "") for text in ("90s", "10m", "1h 30m", "1.5H", 7)] == [90, 600, 5400, 5400, 7]
    assert [_amount(text, _MULTIPLES, "") for text in ("25M", "1000", "0.5b")] == [25e6, 1000, 5e8]
    for text in ("10", "", "-5m", "0s", "5 parsecs", float("nan")):
        with pytest.raises(fdgcli.FdgError):
            _amount(text, _SECONDS, "")
