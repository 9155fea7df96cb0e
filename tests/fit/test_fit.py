import csv
import io
import itertools
import json
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

import fdgcli
from fdgcli import files
from fdgcli.evaluate.trained import Trained
from fdgcli.fit import api, budget, trial
from fdgcli.fit.candidates import read_candidates
from fdgcli.methods.registry import Registry
from fdgcli.models.scoring import Predictions
from fdgcli.models.terms import terms_of
from fdgcli.spec.workspace import UserConfig
from fdgcli.train import run as training
from fdgcli.train.learner import Learner

from ..support import make_dataset, same_weights

BLIND, GOOD = '{ recipe = "demo", steps = 1, lr = 1e-9 }', '{ method = "gaussian" }'
DEFAULT = "{ head_penalty = 2, default = true }"
TUNED = '{ recipe = "quick", steps = %s, batch_size = 8 }'


def result_of(outcome):
    return json.loads(Path(outcome["run"], "result.json").read_text())


def reasons(outcome):
    return [entry["skipped"] for entry in outcome["candidates"]]


def winners(outcome):
    return [entry["winner"] for entry in outcome["candidates"]]


@pytest.fixture
def pace(monkeypatch):
    """Sets the seconds for an image in inference, and in training."""

    def set_to(inference, trained=0.0):
        monkeypatch.setattr(budget, "seconds_per_image", lambda *_: (inference, inference))
        monkeypatch.setattr(trial, "expected_seconds", lambda *given: [trained * c.trained.total() for c in given[-1]])

    return set_to


@pytest.fixture
def mistakes(monkeypatch):
    """Sets each candidate's mistakes among the 30 images of each source. They are dealt to the classes in turn."""

    def set_to(*by_candidate):
        def predictions(self, _progress):
            shards = self.trainer.shards
            for fold, count in zip(self.folds, by_candidate[self.candidate.group - 1], strict=False):
                rows = fold.split.target[shards.labels[fold.split.target].argsort()].reshape(3, 10).T.flatten()
                guesses = (shards.labels[rows] + (np.arange(30) < count)) % 3
                yield Predictions.of(shards, rows, self.sources.classes, torch.eye(3)[guesses])

        monkeypatch.setattr(trial.Trial, "predictions", predictions)

    return set_to


@pytest.fixture
def trainings(monkeypatch):
    """The method of each network that is trained. Add a number to `stop_at` for a Ctrl-C before that training."""
    run_stages, record = training.run_stages, SimpleNamespace(methods=[], stop_at=[])

    def recorded(work):
        record.methods.append(work.settings.method)
        if len(record.methods) in record.stop_at:
            raise KeyboardInterrupt
        run_stages(work)

    for module in (training, trial):
        monkeypatch.setattr(module, "run_stages", recorded)
    return record


def test_each_source_is_scored_as_a_run_without_it_would_be_and_the_model_learns_from_all(fit, fdg):
    outcome = fit(flags=("--precision", "float32"))
    flags = ("--backbone", "digits", "--recipe", "ridge", "--method", "erm", "--set", "train_on_validation=1")
    in_turn = {run["target"]: run["target_accuracy"] for run in fdg("train", *flags)["runs"]}
    assert outcome["by_domain"] == pytest.approx(in_turn)
    assert outcome["worst_accuracy"] == pytest.approx(min(in_turn.values()))
    assert outcome["expected_deviation"] == pytest.approx(np.std([*in_turn.values()], ddof=1))
    assert outcome["commonest_class_accuracy"] == pytest.approx(100 / 3)
    assert result_of(outcome)["counts"]["train"] == {"ink": 30, "neon": 30, "sand": 30}


def test_what_it_prints_fits_100_columns_and_names_a_missed_class_first(fit, fdg):
    long = '{ recipe = "demo", steps = 1, lr = 1e-9, label = "%s" }' % ("a long label " * 9)
    lines = fit(long, '{ backbone = "resnet18" }', call=fdg.invoke).stdout.splitlines()
    skipped = next(number for number, line in enumerate(lines) if line.startswith("Skipped 1 candidate."))
    assert max(map(len, lines[:skipped])) <= 100
    assert lines[skipped + 1].startswith("It mostly misses these classes")


@pytest.mark.parametrize(("tables", "expected"), [((BLIND, GOOD), [False, True]), ((GOOD, BLIND), [True, False])])
@pytest.mark.parametrize("as_default", [False, True])
def test_a_far_better_candidate_wins_wherever_it_stands(fit, tables, expected, as_default):
    assert winners(fit(*tables, as_default=as_default)) == expected


def test_a_slightly_better_candidate_wins_among_ones_own_and_does_not_replace_the_default(fit):
    tables = ("{ head_penalty = 1.01 }", "{}")
    pairs = [tables, tables[::-1]]
    assert sorted(winners(fit(*pair)) for pair in pairs) == [[False, True], [True, False]]
    assert [winners(fit(*pair, as_default=True)) for pair in pairs] == [[True, False]] * 2


@pytest.mark.parametrize(
    ("table", "counts", "flags", "wins"),
    [
        (GOOD, (8, 8, 8), (), True),  # 3.3 points ahead at three sources
        (TUNED % 2, (8, 8, 8), (), False),
        (TUNED % 2, (7, 6, 7), (), True),  # 7.8 points
        (TUNED % 2, (7, 6), ("--target", "sand"), False),  # 8.3 points at two
        (TUNED % 2, (6, 6), ("--target", "sand"), True),  # 10 points
    ],
)
def test_a_lead_must_be_larger_for_fine_tuning_and_for_few_sources(fit, fdg, mistakes, table, counts, flags, wins):
    mistakes((9, 9, 9), counts)
    assert winners(fit("{}", table, flags=flags, as_default=True)) == [not wins, wins]
    printed = fit("{}", table, flags=flags, as_default=True, call=fdg.invoke).stdout
    assert ("Another candidate scored higher" in printed) == (not wins)


@pytest.mark.parametrize(
    ("first", "default", "rival", "winner"), [(0, 0, 0, 1), (9, 9, 9, 1), (3, 9, 9, 0), (9, 3, 6, 1), (9, 9, 3, 2)]
)
def test_the_default_needs_no_lead_over_the_first_model_and_all_need_one_over_it(
    fit, mistakes, first, default, rival, winner
):
    mistakes(*([count] * 3 for count in (first, default, rival)))
    outcome = fit("{}", DEFAULT, GOOD, as_default=True)
    assert winners(outcome).index(True) == winner
    assert reasons(outcome)[:2] == [None, None]


def test_one_source_gets_the_default_and_keeps_the_first_models_run(fit, fdg, shapes):
    outcome = fit("{}", DEFAULT, data=[shapes / "ink"], as_default=True)
    assert winners(outcome) == [False, True]
    assert len(fdg("runs")["runs"]) == 2


def test_the_first_model_stays_where_the_default_is_past_a_limit(fit):
    outcome = fit("{}", '{ backbone = "resnet18", default = true }', flags=("--max-parameters", "1M"), as_default=True)
    assert winners(outcome) == [True, False]
    assert "million parameters" in reasons(outcome)[1]


def test_the_table_scores_all_candidates_on_the_images_that_each_was_scored_on(fit, mistakes):
    mistakes((0, 0, 15), (3, 3))  # The second has no predictions for the source that is hard for the first.
    outcome = fit("{}", GOOD)
    assert [entry["accuracy"] for entry in outcome["candidates"]] == pytest.approx([100, 90])
    assert winners(outcome) == [True, False]


@pytest.mark.parametrize(("table", "count", "is_tried"), [(GOOD, 0, False), (GOOD, 2, True), (TUNED % 2, 2, False)])
def test_a_candidate_is_skipped_where_no_score_would_be_enough(fit, mistakes, table, count, is_tried):
    mistakes([count] * 3, (0, 0, 0))
    assert (reasons(fit("{}", table, as_default=True))[1] is None) == is_tried


def test_with_one_source_the_default_is_kept_and_the_range_is_wide(fit, shapes):
    outcome = fit(BLIND, GOOD, data=[shapes / "ink"], as_default=True)
    assert "cannot tell" in reasons(outcome)[1]
    assert "There is one source" in outcome["basis"]
    assert outcome["interval"] == pytest.approx([min(100 / 3, outcome["expected_accuracy"]), 100])


def test_sources_that_are_alike_give_no_narrow_range(fit, tmp_path):
    for seed, name in enumerate("abc"):
        make_dataset(tmp_path / "alike", [name], count=20, seed=seed)
    outcome = fit(data=["alike"])
    assert outcome["expected_accuracy"] > 90
    assert "nearly alike" in outcome["doubt"]
    assert outcome["interval"] == pytest.approx([100 / 3, 100])
    assert fit()["doubt"] is None


def test_a_class_of_one_site_is_named_and_not_taken_to_be_found(fit, shapes):
    for folder in ("neon/ring", "sand/ring", "ink/bar"):
        shutil.rmtree(shapes / folder)
    for file in shapes.glob("ink/disc/00[2-9].png"):
        file.unlink()
    outcome = fit(data=[shapes])
    assert outcome["unscored_classes"] == ["ring"]
    assert "gives away the class" in outcome["doubt"]
    assert outcome["expected_balanced_accuracy"] <= 200 / 3


@pytest.mark.parametrize(
    ("rank_by", "key"), [("balanced", "balanced_accuracy"), ("accuracy", "accuracy"), ("auc", "auc")]
)
def test_the_winner_has_the_best_of_the_score_that_was_asked_for(fit, shapes, rank_by, key):
    for file in [*shapes.glob("*/ring/00[2-9].png"), *shapes.glob("*/disc/00[2-9].png")]:
        file.unlink()
    outcome = fit("{}", '{ balance = "none", head_penalty = 1e4 }', data=[shapes], flags=("--rank-by", rank_by))
    scores = [entry[key] for entry in outcome["candidates"]]
    assert scores[0] != scores[1]
    assert winners(outcome) == [score == max(scores) for score in scores]


def test_a_hidden_domains_images_change_nothing(fit, shapes, workspace):
    tables, options = (GOOD, TUNED % 2), {"data": [shapes], "flags": ("--target", "neon")}
    first = fit(*tables, **options)
    shutil.rmtree(shapes / "neon")
    shutil.rmtree(workspace / "features")
    make_dataset(shapes, ["neon"], ["ant", "ring", "bar"], count=4, seed=5)
    second = fit(*tables, **options)
    assert [result_of(outcome)["counts"]["target"] for outcome in (first, second)] == [{"neon": 30}, {"neon": 12}]
    assert [entry["accuracy"] for entry in first["candidates"]] == [entry["accuracy"] for entry in second["candidates"]]
    assert same_weights(first, second)
    assert (first["temperature"], first["interval"]) == (second["temperature"], second["interval"])


@pytest.mark.parametrize(
    ("table", "flags", "words"),
    [
        ('{ backbone = "test_resnet" }', (), "not cached"),
        ('{ backbone = "resnet18" }', ("--max-parameters", "5M"), "11.2 million"),
        ('{ recipe = "quick", epochs = 1000000 }', (), "budget"),
        ('{ backbone = "alexnet", image_size = 32 }', (), "at 32 pixels"),
        ('{ text_head = "prior" }', (), "no text tower"),
    ],
)
@pytest.mark.parametrize("place", [0, 1])
def test_it_goes_on_past_a_candidate_that_cannot_be_tried_and_says_why(fit, table, flags, words, place):
    assert words in reasons(fit(*[table, GOOD][:: 1 - 2 * place], flags=flags))[place]


def test_without_any_candidate_it_gives_each_reason(fit, fdg):
    assert "0.1 million parameters" in fit(flags=("--max-parameters", 10), call=fdg.fails)


def test_a_fallback_is_tried_only_where_the_one_above_it_cannot_be(fit):
    fallback = "{ fallback = true }"
    assert winners(fit('{ backbone = "test_resnet" }', fallback)) == [False, True]
    assert winners(fit(BLIND, '{ backbone = "test_resnet" }', fallback)) == [False, False, True]
    assert "not needed" in reasons(fit(BLIND, fallback))[1]


def test_a_backbone_without_a_text_tower_gets_the_plain_and_the_augmented_probe(fdg, prepared):
    outcome = fdg("fit", "shapes", "--backbone", "digits", "--set", "steps=2", "--device", "cpu")
    scored = [entry["name"] for entry in outcome["candidates"] if entry["accuracy"] is not None]
    assert [name.split(", ")[1] for name in scored[:2]] == ["linear probe", "augmented probe"]


def test_a_tiny_budget_gives_the_quickest_model_and_says_that_it_was_passed(fit, fdg, pace):
    pace(1)
    assert winners(fit(GOOD, "{}", flags=("--budget", "0.01s"))) == [False, True]
    assert "over the budget" in fdg.stderr


def test_a_dataset_that_is_too_large_for_the_budget_is_sampled(fit, fdg, pace, tmp_path):
    fdg("augment", make_dataset(tmp_path / "large", count=70), "--size", 32, "--levels", 0)
    pace(1)
    outcome = fit(data=["large"], flags=("--budget", "27m"))
    assert "allows 540 of the images" in fdg.stderr
    assert sum(result_of(outcome)["counts"]["train"].values()) == 540
    assert sum(result_of(fit(data=["large"], flags=("--budget", "901s")))["counts"]["train"].values()) == 630


def test_a_sample_does_not_change_the_mix_that_the_estimate_is_for(fit, fdg, pace, tmp_path):
    make_dataset(tmp_path / "large", classes=["bar"], count=270)
    make_dataset(tmp_path / "large", classes=["ring"], count=30, seed=1)  # It is drawn as a bar too.
    fdg("augment", "large", "--size", 32, "--levels", 0)
    pace(1)
    outcome = fit('{ balance = "none", head_penalty = 1e6 }', data=["large"], flags=("--budget", "27m"))
    assert "allows 540" in fdg.stderr
    assert [outcome["commonest_class_accuracy"], outcome["expected_accuracy"]] == pytest.approx([90, 90], abs=0.5)


def test_a_trial_that_runs_past_the_budget_is_stopped_for_good(fit, monkeypatch, pace):
    step, clock = Learner.step, [0]
    pace(1e-6)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Learner, "step", lambda *arguments: clock.insert(0, clock[0] + 40_000) or step(*arguments))
    for _ in range(2):
        assert "slower than expected" in reasons(fit(GOOD, TUNED % 5000, flags=("--budget", "1d")))[1]
    assert clock[0] == 120_000


@pytest.mark.parametrize(("seconds", "admitted"), [("400s", 0), ("200s", 1), ("100s", 2)])
def test_of_a_list_of_steps_the_first_that_fits_the_budget_is_tried(fit, pace, seconds, admitted):
    """At a second an image, the four trainings take 270, 180 and 90 seconds, with the margin."""
    pace(1e-6, trained=1)
    found = reasons(fit(GOOD, TUNED % [9, 6, 3], flags=("--budget", seconds)))[1:]
    assert ["budget" in (reason or "") for reason in found] == [place < admitted for place in range(3)]
    assert found[admitted:] == [None] + ["A fallback was not needed."] * (2 - admitted)


def test_a_fold_with_two_of_three_sources_takes_two_thirds_of_the_steps(fit, monkeypatch, pace):
    pace(1e-6)
    step, taken = Learner.step, []
    monkeypatch.setattr(Learner, "step", lambda self, batch, lr: taken.append(batch.step) or step(self, batch, lr))
    fit(TUNED % 6)
    assert taken == [*range(4), *range(4), *range(4), *range(6)]


def test_fine_tuning_that_is_behind_the_default_is_dropped_early(fit, trainings):
    assert "behind after 1 of 3" in reasons(fit(GOOD, BLIND, as_default=True))[1]
    assert trainings.methods.count("erm") == 1


def test_a_dropped_candidate_costs_the_time_that_it_took(fit, monkeypatch, pace):
    step, clock = Learner.step, [0]
    pace(1e-6, trained=10)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Learner, "step", lambda *arguments: clock.insert(0, clock[0] + 80_000) or step(*arguments))
    tables = (GOOD, BLIND, BLIND.replace("1e-9", "2e-9"))
    found = reasons(fit(*tables, flags=("--budget", "80100s"), as_default=True))
    assert "behind after 1 of 3" in found[1]
    assert "of the budget were left" in found[2]


def test_stored_folds_count_as_free(fit, pace):
    pace(1e-6, trained=1)
    assert "budget" in reasons(fit(GOOD, TUNED % 9, flags=("--budget", "150s")))[1]
    fit(GOOD, TUNED % 9, flags=("--budget", "1d"))
    assert reasons(fit(GOOD, TUNED % 9, flags=("--budget", "151s"))) == [None, None]


def test_a_fallback_with_the_same_label_has_its_own_forecast(fit, pace):
    pace(1e-6, trained=1)
    table = '{ recipe = "quick", epochs = %d, least_steps = 0, label = "tuned", fallback = %s }'
    assert winners(fit(table % (1000, "false"), table % (1, "true"))) == [False, True]


def test_stored_features_count_as_free(fit, pace):
    pace(1000)
    assert "budget" in reasons(fit("{}", GOOD))[1]
    fit("{}", GOOD, flags=("--budget", "9d"))
    assert reasons(fit("{}", GOOD, flags=("--budget", "9m"))) == [None, None]


def test_a_stopped_fit_leaves_a_model_and_goes_on_from_its_finished_trials(fit, fdg, trainings, shapes):
    trainings.stop_at.append(6)
    assert "A first model is ready" in fit(BLIND, GOOD, call=fdg.fails)
    assert fdg("predict", "last", shapes / "ink/bar")["predictions"]
    outcome = fit(BLIND, GOOD)
    assert trainings.methods == ["erm"] * 4 + ["gaussian"] * (2 + 2 + 1)
    assert fit(BLIND, GOOD)["run"] == outcome["run"]
    assert len(trainings.methods) == 9


def test_damaged_trials_are_computed_again_though_the_budget_is_spent(fit, fdg, workspace, monkeypatch):
    first = fit("{}", GOOD)
    for number, file in enumerate(workspace.glob("fits/*/[!p]*.npz")):
        content = file.read_bytes()
        file.write_bytes([b"", content[:-40], content[:900] + bytes([content[900] ^ 1]) + content[901:]][number % 3])
    shutil.rmtree(workspace / "features")
    with monkeypatch.context() as later:
        later.setattr(budget, "time", SimpleNamespace(monotonic=itertools.count(0, 1e6).__next__))
        assert fit("{}", GOOD)["candidates"] == first["candidates"]
    assert fdg.stderr.count("is damaged") == 6
    next(workspace.glob("fits/*/plan*")).write_text("{")
    assert fit("{}", GOOD)["run"] == first["run"]


def test_other_weights_under_the_same_name_get_their_own_estimate(fit, tmp_path, workspace):
    repository = tmp_path / "hub" / "models--timm--test_resnet.r160_in1k"
    for folder in ("refs", f"snapshots/{'0' * 40}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    temperatures, table = [], '{ backbone = "test_resnet", image_size = 32 }'
    for seed in (0, 1):
        torch.manual_seed(seed)
        state = timm.create_model("test_resnet").state_dict()
        safetensors.torch.save_file(state, repository / "snapshots" / ("0" * 40) / "model.safetensors")
        temperatures.append(fit(table)["temperature"])
    shutil.rmtree(workspace / "fits")
    assert temperatures[0] != temperatures[1] == fit(table)["temperature"]


def test_waiting_for_another_process_costs_none_of_the_budget(fit, workspace, monkeypatch):
    @contextmanager
    def after_a_day(folder):
        later = SimpleNamespace(monotonic=lambda: time.monotonic() + 86400)
        for module in (api, budget):
            monkeypatch.setattr(module, "time", later)
        with files.exclusive(folder):
            yield

    monkeypatch.setattr(api, "exclusive", after_a_day)
    assert reasons(fit("{}", GOOD)) == [None, None]


def test_copies_across_domains_do_not_enter_the_estimate(fit, shapes):
    shutil.rmtree(shapes / "sand")
    shutil.copytree(shapes / "ink", shapes / "twin")
    outcome = fit(data=[shapes])
    assert list(outcome["by_domain"]) == ["neon"]
    assert outcome["unscored_domains"] == ["ink", "twin"]


def test_many_sites_take_few_folds(fit, fdg, tmp_path, trainings):
    fdg("augment", make_dataset(tmp_path / "sites", [f"s{n}" for n in range(12)], count=4), "--size", 32, "--levels", 0)
    assert len(fit(data=["sites"])["by_domain"]) == 12
    assert len(trainings.methods) == 6 + 1


def test_several_folders_are_sites_and_the_run_keeps_its_table(fit, shapes):
    outcome = fit(data=[shapes / "ink", shapes / "neon"], flags=("--layout", "class"))
    trained = Trained.load(Path(outcome["run"]), torch.device("cpu"))
    expectation, parts = trained.calibration.expectation, trained.out_of_fold.by_domain()
    assert [expectation.low, expectation.high] == outcome["interval"]
    assert {name: 100 * part.correct.mean() for name, part in parts.items()} == pytest.approx(outcome["by_domain"])
    assert list(parts) == ["ink", "neon"]


def test_a_candidate_past_the_latency_is_not_tried(fit, monkeypatch):
    monkeypatch.setattr(budget, "seconds_per_image", lambda settings, *_: (1e-6, settings.image_size / 1000))
    found = fit("{}", "{ image_size = 64 }", flags=("--max-latency", "50ms"))["candidates"]
    assert [(entry["latency"], entry["skipped"]) for entry in found] == [
        (0.032, None),
        (0.064, "It takes 64.0 ms for an image."),
    ]


@pytest.mark.parametrize("sites", ["a", "ab"])
def test_classes_that_differ_in_their_proportions_alone_get_padding_which_predict_follows(fit, fdg, tmp_path, sites):
    rng = np.random.default_rng(0)
    for site in sites:
        for name, size in (("tall", (24, 48)), ("wide", (48, 24))):
            (folder := tmp_path / "parts" / site / name).mkdir(parents=True)
            for number in range(20):
                pixels = rng.integers(100, 200, (4, 4, 3), np.uint8)
                Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR).save(folder / f"{number}.png")
    fdg("augment", "parts", "--size", 32, "--levels", 0)
    outcome = fit(data=["parts"], as_default=True)
    assert "padded" in outcome["winner"]
    assert fit(data=["parts"], as_default=True)["candidates"] == outcome["candidates"]
    assert outcome["expected_accuracy"] > 95
    assert {answer["classes"][0] for answer in fdg("predict", "last", "parts/a/tall")["predictions"]} == {"tall"}


def test_padding_wins_where_it_mends_two_classes_of_so_many_that_the_score_was_high_already(fit, fdg, tmp_path):
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 240, (40, 4, 4, 3), np.uint8)
    for label, number in itertools.product(range(40), range(10)):
        pixels = patterns[max(label, 1)] + rng.integers(0, 16, (4, 4, 3), np.uint8)
        size = {0: (24, 48), 1: (48, 24)}.get(label, (32, 32))
        (folder := tmp_path / "parts" / "site" / f"c{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR).save(folder / f"{number}.png")
    fdg("augment", "parts", "--size", 32, "--levels", 0)
    outcome = fit(data=["parts"], as_default=True)
    assert 97 <= outcome["candidates"][0]["balanced_accuracy"] < 99
    assert "padded" in outcome["winner"]


def test_a_defect_that_shrinking_wipes_out_gets_more_pixels_which_predict_follows(fit, fdg, tmp_path):
    """The defect is a patch of stripes, which are even grey at the stored size."""
    rng = np.random.default_rng(0)
    for site, name, number in itertools.product("ab", ("good", "scratched"), range(20)):
        smooth = Image.fromarray(rng.integers(110, 140, (4, 4), np.uint8)).resize((128, 128), Image.Resampling.BILINEAR)
        pixels, (top, left) = np.array(smooth).astype(int), rng.integers(8, 72, 2)
        pixels[top : top + 48, left : left + 48] += (name == "scratched") * np.resize([90, 90, -90, -90], 48)
        (folder := tmp_path / "parts" / site / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    fdg("augment", "parts", "--size", 32, "--levels", 0)
    outcome = fit(data=["parts"], as_default=True)
    assert outcome["winner"].startswith("digits at 64")
    assert outcome["expected_accuracy"] > 95
    answers = fdg("predict", "last", "parts/a/scratched")["predictions"]
    assert {answer["classes"][0] for answer in answers} == {"scratched"}


def test_predict_eval_and_onnx_share_the_temperature_and_the_threshold(fit, fdg, shapes):
    outcome = fit()
    run, accuracy = outcome["run"], outcome["abstain_accuracy"]
    printed = fdg.invoke("predict", run, shapes, "--accuracy", accuracy).stdout
    exported = fdg("export", run, "--accuracy", accuracy)
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(exported["file"]).metadata_props}
    assert metadata["temperature"] == outcome["temperature"] == fdg("eval", run)["runs"][0]["temperature"] != 1
    unsure = [
        row
        for row in csv.DictReader(io.StringIO(printed))
        if float(row["probability_1"]) < metadata["threshold"] - 1e-3
    ]
    assert all(row["abstained"] == "true" for row in unsure)


@pytest.mark.parametrize("name", ["calibration.json", "class_statistics.safetensors", "out_of_fold.npz"])
def test_repeating_it_mends_a_damaged_calibration(fit, fdg, shapes, name):
    outcome = fit()
    predict = ("predict", "last", shapes / "ink", "--accuracy", outcome["abstain_accuracy"], "--positive", "bar")
    Path(outcome["run"], name).write_text("{}")
    assert "Repeat the fdg fit" in fdg.fails(*predict)
    fit()
    assert fdg(*predict)["predictions"]


@pytest.mark.parametrize("flags", [("--predictions", "mine.csv"), ("--predictions", "a.csv", "--review", "a.csv")])
def test_no_table_is_overwritten(fit, fdg, flags):
    Path("mine.csv").write_text("path,label\n")
    assert "another name" in fit(flags=flags, call=fdg.fails)


def test_a_hidden_domains_proportions_add_no_candidate(fit, fdg, shapes):
    for file in shapes.glob("sand/bar/*"):
        Image.open(file).resize((400, 100)).save(file)
    for domain in ("ink", "neon"):
        for file in shapes.glob(f"{domain}/bar/00[1-9].png"):
            file.unlink()
    assert len(fit(data=[shapes], flags=("--target", "sand"))["candidates"]) == 1
    assert len(fit(data=[shapes])["candidates"]) > 1


def test_a_run_of_train_is_not_given_a_calibration(fit, fdg):
    flags = ("--backbone", "digits", "--recipe", "ridge", "--method", "erm", "--set", "train_on_validation=1")
    assert fdg("train", *flags, "--target", "none")["runs"][0]["run"] != fit()["run"]


def test_the_out_of_fold_predictions_are_a_table(fit):
    outcome = fit(flags=("--predictions", "out/found.csv"))
    rows = list(csv.DictReader(Path("out/found.csv").read_text().splitlines()))
    assert [row["path"].split("/")[:2] for row in rows] == [[row["domain"], row["label"]] for row in rows]
    assert 100 * np.mean([row["label"] == row["predicted"] for row in rows]) == pytest.approx(
        outcome["expected_accuracy"]
    )
    assert all(float(row[f"probability_{row['predicted']}"]) >= 1 / 3 for row in rows)


def test_eval_on_other_data_gives_the_sources_score_out_of_fold(fit, fdg, tmp_path):
    outcome = fit()
    (scored,) = fdg("eval", "last", "--data", make_dataset(tmp_path / "new", ["dusk"], seed=9))["runs"]
    assert scored["val_accuracy"] == pytest.approx(outcome["expected_accuracy"])


def test_the_report_is_written(fit):
    fit(flags=("--report", "model.html"))
    assert "Always guessing the commonest class would get 33%" in Path("model.html").read_text()


def test_the_default_and_all_that_may_replace_it_allow_commercial_use():
    own = read_candidates(None, "", {}, UserConfig(), Registry())
    assert [each.settings.backbone for each in own if each.is_default] == ["siglip-pair"]
    assert len({candidate.name for candidate in own}) == len(own)
    assert all(terms_of(each.settings).endswith("apache-2.0.") for each in own if "resnet" not in each.name)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": "10"}, "--budget is a time"),
        ({"budget": "-5m"}, "--budget is a time"),
        ({"budget": float("nan")}, "--budget is a time"),
        ({"max_parameters": "5 parsecs"}, "like 25M"),
        ({"rank_by": "f1"}, "Unknown ranking"),
        ({"report": "notes.txt"}, ".html file"),
        ({"settings": {"lrr": 1}}, "candidate 1: Unknown setting 'lrr'"),
    ],
)
def test_a_wrong_argument_is_named_before_any_work(options, cause):
    with pytest.raises(fdgcli.FdgError, match=cause):
        fdgcli.fit_model("nowhere", **options)


def test_a_budget_adds_up_its_parts(fit):
    assert fit(flags=("--budget", "1H 30m"))["budget"] == 5400


def test_the_benchmarks_time_the_first_model_and_the_default():
    def read(file):
        return read_candidates(file, "", {}, UserConfig(), Registry())

    own, folder = read(None), Path(__file__).parents[2] / "benchmarks"
    timed = [read(folder / f"{name}_model.toml")[0].settings for name in ("first", "default")]
    assert timed == [own[0].settings, *(each.settings for each in own if each.is_default)]
