import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from scipy.stats import binomtest, bootstrap, norm
from sklearn.metrics import average_precision_score, precision_score, recall_score, roc_auc_score

from fdgcli.evaluate.metrics import metrics_of, roc_auc
from fdgcli.models.scoring import Predictions


def predictions(truths, logits):
    truths, rows = np.array(truths), np.arange(len(truths))
    return Predictions(rows, 0 * rows, truths, truths, log_softmax(np.array(logits, np.float32), axis=1))


def of_two(truths, scores, groups=None, positive="ill"):
    found = predictions(truths, np.stack([np.zeros(len(scores)), scores], axis=1))
    return metrics_of(found, ("well", "ill"), found.rows if groups is None else groups, positive)


@given(st.integers(0, 10_000), st.integers(3, 5), st.sampled_from([30, 1500]))
def test_the_values_are_scikit_learns(seed, count, images):
    rng = np.random.default_rng(seed)
    truths = np.arange(images) % count
    logits = rng.normal(size=(images, count)) + np.eye(count)[truths]
    logits = logits[np.where(rng.random(images) < 0.3, 0, np.arange(images))]  # Some are tied.
    found, classes = predictions(truths, logits), tuple("abcde"[:count])
    metrics, marks = metrics_of(found, classes, found.rows), np.eye(count, dtype=bool)[truths]
    expected = {
        "auc": roc_auc_score(marks, found.log_probabilities, average=None),
        "average_precision": average_precision_score(marks, found.log_probabilities, average=None),
        "sensitivity": recall_score(truths, found.guesses, average=None),
        "precision": precision_score(truths, found.guesses, average=None, zero_division=np.nan),
        "specificity": np.array([recall_score(truths != n, found.guesses != n) for n in range(count)]),
    }
    for key, values in expected.items():
        mine = np.array([metrics["class_metrics"][name][key] for name in classes], float)
        np.testing.assert_allclose(mine, 100 * values, atol=1e-3, err_msg=key)
    assert metrics["auc"] == pytest.approx(100 * expected["auc"].mean(), abs=1e-3)
    assert metrics["average_precision"] == pytest.approx(100 * expected["average_precision"].mean(), abs=1e-3)
    assert roc_auc(found) == pytest.approx(metrics["auc"])


def test_of_two_classes_the_rarer_is_positive_unless_one_is_named():
    truths, scores = np.array([0, 0, 0, 0, 1, 1]), np.array([-3, -2, 1, -1, 0.5, 2])
    assert of_two(truths, scores, positive=None)["average_precision"] == pytest.approx(100 * (1 + 2 / 3) / 2)
    named = of_two(truths, scores, positive="well")
    assert named["average_precision"] == pytest.approx(100 * average_precision_score(1 - truths, -scores))


def test_probabilities_that_round_to_one_keep_their_order():
    assert of_two([0, 0, 1, 1], [50, 60, 70, 80])["auc"] == 100


def test_what_is_not_defined_is_none():
    found = predictions([0, 0], [[2, 1, 0], [2, 1, 0]])
    metrics = metrics_of(found, ("a", "b", "c"), found.rows)
    assert roc_auc(found) is None
    assert [metrics[key] for key in ("auc", "auc_interval", "average_precision")] == [None] * 3
    assert [metrics["class_metrics"]["b"][key] for key in ("sensitivity", "precision", "specificity")] == [
        None,
        None,
        100,
    ]


def test_an_image_of_an_unknown_class_is_a_negative_of_every_class():
    found = predictions([0, 1, -1], [[1, 0], [0, 1], [0, 2]])
    assert metrics_of(found, ("a", "b"), found.rows)["class_metrics"]["b"]["auc"] == 50


@pytest.mark.parametrize(("hits", "count"), [(10, 10), (0, 10), (45, 60), (4000, 5000)])
def test_without_groups_the_interval_of_a_share_is_wilsons(hits, count):
    metrics = of_two([1] * count + [0], [1] * hits + [-1] * (count - hits + 1))["class_metrics"]["ill"]
    low, high = 100 * np.array(binomtest(hits, count).proportion_ci(method="wilson"))
    assert metrics["sensitivity_interval"] == pytest.approx([low, high], abs=0.06 * (high - low))


@pytest.mark.parametrize(("key", "score"), [("auc", roc_auc_score), ("average_precision", average_precision_score)])
def test_on_many_images_an_areas_interval_is_that_of_scipys_bootstrap(key, score):
    rng = np.random.default_rng(0)
    truths = (rng.random(3000) < 0.3).astype(int)
    scores = rng.normal(size=3000) + truths
    error = bootstrap(
        (truths, scores), score, paired=True, n_resamples=300, method="basic", random_state=rng
    ).standard_error
    low, high = of_two(truths, scores)[f"{key}_interval"]
    assert high - low == pytest.approx(2 * 196 * error, rel=0.15)


def test_ten_pictures_of_each_patient_are_worth_no_more_than_one():
    rng = np.random.default_rng(0)
    truths = np.arange(40) % 2
    scores = rng.normal(size=40) + 2 * truths - 1
    once = of_two(truths, scores)["class_metrics"]["ill"]
    tenfold = of_two(truths.repeat(10), scores.repeat(10), np.arange(40).repeat(10))["class_metrics"]["ill"]
    for key in once.keys() - {"images"}:
        assert tenfold[key] == pytest.approx(once[key]), key


def test_one_patient_gives_no_narrow_interval():
    metrics = of_two([1] * 50 + [0] * 50, [1] * 40 + [-1] * 60, np.maximum(np.arange(100), 49))
    low, high = metrics["class_metrics"]["ill"]["sensitivity_interval"]
    assert high - low > 70


@pytest.mark.parametrize("images_each", [1, 8])
def test_the_intervals_hold_the_truth_at_least_nine_times_in_ten(images_each):
    rng, groups = np.random.default_rng(0), np.arange(60).repeat(images_each)
    truths, held = (groups < 15).astype(int), []
    for _ in range(200):
        scores = 0.8 * rng.normal(size=60)[groups] + 0.6 * rng.normal(size=len(groups)) + 2 * truths - 1
        metrics = of_two(truths, scores, groups)["class_metrics"]["ill"]
        true = {"auc": norm.cdf(2**0.5), "sensitivity": norm.cdf(1), "specificity": norm.cdf(1)}
        held.append([np.searchsorted(metrics[f"{key}_interval"], 100 * value) == 1 for key, value in true.items()])
    assert np.mean(held, axis=0).min() >= 0.9
