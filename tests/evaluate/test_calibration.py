import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

from fdgcli import FdgError
from fdgcli.evaluate.calibration import calibrate, reliability
from fdgcli.evaluate.labels import run_labels
from fdgcli.evaluate.operating_point import operating_point
from fdgcli.models.scoring import Predictions
from fdgcli.spec.runs import RunSpec

from ..support import settings_for


def overconfident(factor, count, seed=0):
    """The labels are drawn from the logits before they are multiplied by `factor`."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(count, 4))
    labels = (softmax(logits, axis=1).cumsum(axis=1) < rng.random((count, 1))).sum(axis=1)
    rows = np.arange(count)
    return Predictions(rows, 0 * rows, labels, labels, log_softmax(factor * logits, axis=1).astype(np.float32))


@pytest.mark.parametrize("factor", [0.3, 3])
def test_the_temperature_undoes_overconfidence(factor):
    found = overconfident(factor, 5000)
    temperature = calibrate(found, "").temperature
    assert temperature == pytest.approx(factor, rel=0.07)
    assert reliability(found.at_temperature(temperature))[0] < 2 and reliability(found)[0] > 12


def test_a_few_images_that_are_all_right_give_no_certainty():
    found = overconfident(1, 12)
    found = replace(found, truths=found.guesses)
    assert found.at_temperature(calibrate(found, "").temperature).confidences.mean() < 0.95


@given(st.integers(0, 99), st.integers(1, 200), st.floats(30, 100))
def test_a_threshold_gives_its_accuracy_on_the_images_that_chose_it(seed, count, accuracy):
    found = overconfident(2, count, seed)
    calibration = calibrate(found, "")
    if cut := calibration.cut_for(accuracy):
        kept = found.at_temperature(calibration.temperature).confidences >= cut.threshold
        assert 100 * found.correct[kept].mean() == pytest.approx(cut.accuracy) and cut.accuracy >= accuracy
        assert 100 * kept.mean() == pytest.approx(cut.coverage)
    else:
        with pytest.raises(FdgError, match="Lower --accuracy"):
            calibration.require_cut(accuracy)


def test_left_out_domains_promise_what_the_worst_of_them_showed():
    easy, hard = overconfident(1, 500), overconfident(3, 500, seed=1)
    found = Predictions.joined([replace(easy, truths=easy.guesses), replace(hard, domains=hard.domains + 1)])
    cut = calibrate(found, "", temperature=1, evidence="worst domain").require_cut(80)
    assert cut.accuracy == pytest.approx(100 * hard.correct[hard.confidences >= cut.threshold].mean())


def test_bounds_from_labels_hold_nine_times_in_ten():
    site, accuracies, sensitivities = overconfident(1, 20_000), [], []
    for seed in range(1, 201):
        labelled = overconfident(1, 200, seed)
        calibration = calibrate(labelled, "", temperature=1, evidence="bound")
        if cut := calibration.cut_for(75):
            accuracies.append(100 * site.correct[site.confidences >= cut.threshold].mean() >= cut.accuracy)
        point = operating_point(labelled, labelled.rows, calibration, "a", 0, 80)
        sensitivities.append(np.mean(np.exp(site.log_probabilities[site.truths == 0, 0]) >= point.threshold))
    assert len(accuracies) > 100
    assert np.mean(accuracies) >= 0.9
    assert np.mean(np.array(sensitivities) >= 0.8) >= 0.9
    assert np.mean(sensitivities) < 0.93


def test_without_labels_the_sensitivity_is_reached_at_every_source():
    found = replace(overconfident(1, 600), domains=np.arange(600) % 3)
    point = operating_point(found, found.rows, calibrate(found, "", temperature=1, evidence="worst domain"), "a", 0, 90)
    flagged = np.exp(found.log_probabilities[:, 0]) >= point.threshold
    assert 0.9 <= min(flagged[(found.truths == 0) & (found.domains == domain)].mean() for domain in range(3)) < 0.93
    assert point.false_alarms == pytest.approx(100 * flagged[found.truths != 0].mean())


def test_a_run_without_its_data_gets_advice_that_works(fdg, prepared, shapes):
    run = fdg.train("--recipe", "ridge", "--method", "erm")["run"]
    shutil.rmtree(prepared)
    assert "Prepare it again with fdg augment" in fdg.fails("predict", run, shapes / "sand", "--abstain")
    fdg("augment", shapes, "--size", 32)
    assert fdg("predict", run, shapes / "sand", "--abstain")["threshold"]


def test_any_run_can_abstain_by_its_validation_images_and_says_so(fdg, prepared, shapes):
    run = fdg.train("--recipe", "probe", "--method", "erm", "--set", "head_penalty=1")["run"]
    outcome = fdg("predict", run, shapes / "sand", "--abstain")
    assert "a new domain will fall short" in fdg.stderr
    for answer in outcome["predictions"]:
        is_uncertain = answer["probabilities"][0] < outcome["threshold"]
        assert answer["abstained"] == (is_uncertain or answer["novelty"] > outcome["novelty_threshold"])
    (shapes / "ink/bar/000.png").unlink()
    fdg("augment", shapes)
    assert fdg("predict", run, shapes / "sand", "--abstain") and "The data has changed" in fdg.stderr
    assert "abstained" not in fdg.invoke("predict", run, shapes / "sand/bar").stdout


def test_runs_are_named_by_what_tells_them_apart():
    def labels(*runs):
        return run_labels(
            [RunSpec(dataset="d", recipe="r", fingerprint="f", settings=settings_for(**choices)) for choices in runs]
        )

    assert labels({"method": "erm"}, {"method": "tail"}) == ["erm", "tail"]
    assert labels({}, {"backbone": "gfnet-h-ti"}) == ["highpass+tail resnet18", "highpass+tail gfnet-h-ti"]
    assert labels({"tail.size": 8}, {}, {"method": "erm"}) == [
        "highpass+tail tail.size=8",
        "highpass+tail tail.size=64",
        "erm",
    ]
    assert labels({"method": "erm"}, {"method": "erm"}) == ["erm #1", "erm #2"]
