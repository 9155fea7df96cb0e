import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fdgcli import FdgError
from fdgcli.adapt.estimate import cross_validate, from_labels, rehearsed
from fdgcli.adapt.mix import measured_mix, parse_mix
from fdgcli.adapt.self_training import UNLABELLED, SelfTraining
from fdgcli.evaluate.novelty import ClassStatistics
from fdgcli.evaluate.out_of_fold import OutOfFold
from fdgcli.models.scoring import Predictions
from fdgcli.train.head import LinearHead, Ridge

MEANS = torch.eye(3, 12) * 3
HEAD = LinearHead(MEANS, torch.zeros(3))  # the best at the sources
SHIFT = 2 * (torch.eye(12)[1] - torch.eye(12)[0])
EVEN = np.full(3, 1 / 3)


def site(counts, seed=0, means=MEANS + SHIFT):
    labels = np.random.default_rng(seed).permutation(np.repeat(range(3), counts))
    return means[labels] + torch.randn(len(labels), 12, generator=torch.Generator().manual_seed(seed)), labels


def accuracy(logits, labels):
    return 100 * np.mean(logits.argmax(dim=1).numpy() == labels)


def only(rows, labels):
    return np.where(np.isin(np.arange(len(labels)), rows), labels, UNLABELLED)


def adapted(inputs, mix, labels=None):
    return SelfTraining(HEAD, inputs).fit(mix, labels)


@pytest.mark.parametrize(
    ("counts", "stated"), [((100, 100, 100), (5, 3, 3)), ((285, 8, 7), (90, 5, 5)), ((150, 0, 150), (1, 0, 2))]
)
def test_a_rough_mix_undoes_a_shift(counts, stated):
    inputs, labels = site(counts)
    assert accuracy(HEAD(inputs), labels) < 80
    assert accuracy(adapted(inputs, np.divide(stated, sum(stated)))(inputs), labels) > 92


def test_self_training_turns_the_head_toward_the_sites_clusters():
    inputs, labels = site((150, 150, 150), means=0.5 * MEANS + MEANS.roll(4, 1))
    centred = HEAD(inputs - inputs.mean(dim=0))
    assert accuracy(adapted(inputs, EVEN)(inputs), labels) > accuracy(centred, labels) + 10


@pytest.mark.parametrize("counts", [(100, 100, 100), (285, 8, 7), (300, 0, 0)])
def test_ten_labels_stand_in_for_the_mix(counts):
    scores = []
    for seed in range(10):
        inputs, labels = site(counts, seed)
        scores.append(accuracy(adapted(inputs, EVEN, only(range(10), labels))(inputs[10:]), labels[10:]))
    assert np.mean(scores) > 90


@pytest.mark.parametrize(("rare", "least"), [(1, 93), (2, 88)])
def test_a_few_rare_labels_do_not_ruin_a_run_that_is_right(rare, least):
    inputs, labels = site((380, 20, 0), means=MEANS)
    rows = np.r_[np.flatnonzero(labels == 0)[: 10 - rare], np.flatnonzero(labels == 1)[:rare]]
    assert accuracy(adapted(inputs, np.array([0.5, 0.5, 0]), only(rows, labels))(inputs), labels) > least


def test_labels_mend_a_head_that_confuses_two_classes():
    inputs, labels = site((100, 100, 100), means=MEANS[[1, 0, 2]])
    assert accuracy(adapted(inputs, EVEN, only(range(60), labels))(inputs[60:]), labels[60:]) > 85


def test_the_scale_of_a_heads_logits_does_not_matter():
    inputs, _ = site((30, 20, 10))
    sharp = LinearHead(50 * HEAD.weight, torch.full([3], 7.0))
    expected = SelfTraining(sharp, inputs).fit(EVEN)(inputs)
    torch.testing.assert_close(adapted(inputs, EVEN)(inputs), expected, atol=1e-3, rtol=1e-3)


def test_the_interval_from_labels_holds_nine_times_in_ten():
    held = []
    for seed in range(60):
        inputs, labels = site((100, 100, 100), seed, 0.5 * MEANS + SHIFT)
        found = cross_validate(SelfTraining(HEAD, inputs), EVEN, only(range(30), labels), np.arange(300), np.arange(30))
        expected = from_labels(found, ("a", "b", "c"), [""] * 30)[0].expectation
        head = adapted(inputs, EVEN, only(range(30), labels))
        held.append(expected.low <= accuracy(head(inputs[30:]), labels[30:]) <= expected.high)
    assert np.mean(held) >= 0.85


def test_random_labels_are_not_scored_by_a_head_that_learnt_them():
    inputs, labels = torch.randn(60, 200, generator=torch.Generator().manual_seed(0)), np.arange(60) % 3
    training = SelfTraining(LinearHead(torch.eye(3, 200), torch.zeros(3)), inputs)
    assert cross_validate(training, EVEN, labels, np.arange(60), np.arange(60)).correct.mean() < 0.5


@given(st.lists(st.integers(0, 2), max_size=50))
def test_a_class_stays_absent_unless_a_label_shows_it(labels):
    mix = measured_mix(np.array([0.7, 0.3, 0]), np.arange(3), np.array(labels, np.int64))
    assert mix.sum() == pytest.approx(1)
    assert (mix[2] > 0) == (2 in labels)


def test_labels_that_agree_with_the_mix_leave_it_and_others_overrule_it():
    assert measured_mix(EVEN, np.zeros(99, np.int64), np.repeat(range(3), (5, 3, 2))) == pytest.approx(EVEN, abs=0.02)
    assert measured_mix(EVEN, np.arange(3), np.zeros(10, np.int64))[0] > 0.99


@pytest.mark.parametrize(
    "mix", ["good=95,worn, badly=5", " Good = 95% , worn, badly=5%,", {"good": 19, "worn, badly": 1}]
)
def test_a_mix_is_read_as_people_write_it(mix):
    assert parse_mix(mix, ("good", "lost", "worn, badly")) == pytest.approx([0.95, 0, 0.05])


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        ("evn", "'evn' is no share"),
        ("", "above 0"),
        ("good=0", "above 0"),
        ("good=-1", "no share"),
        ("good=nan", "no share"),
        ("good=9,worn", "no share"),
        ("good=9,good=1", "twice"),
        ("god=9", "Did you mean 'good'"),
    ],
)
def test_a_wrong_mix_is_named(mix, cause):
    with pytest.raises(FdgError, match=cause):
        parse_mix(mix, ("good", "worn"))


def test_a_rehearsal_undoes_each_sources_own_shift():
    (first, truths), (second, _) = site((50, 50, 50)), site((50, 50, 50), means=MEANS - SHIFT)
    rows, logits = np.arange(300), HEAD(torch.cat([first, second])).log_softmax(dim=1).numpy()
    found = Predictions(rows, rows // 150, np.tile(truths, 2), np.tile(truths, 2), logits)
    table = OutOfFold(found, ("a", "b", "c"), ("x", "y"), ("",) * 300, rows)
    assert max(found.by_domain().values()) < 80
    assert min(rehearsed(table, EVEN).predictions.by_domain().values()) > 92


def test_whitening_is_the_same_as_adapting_to_whitened_inputs():
    (inputs, labels), (sources, truths) = site((40, 40, 40)), site((40, 40, 40), 1, MEANS)
    statistics = ClassStatistics.fit(sources, truths, 0 * truths)
    whitening = statistics.whitened(torch.eye(12))
    on_whitened = SelfTraining(LinearHead(HEAD.weight @ whitening.inverse(), HEAD.bias), inputs @ whitening)
    expected = on_whitened.fit(EVEN, only(range(20), labels))(on_whitened.inputs)
    found = SelfTraining(HEAD, inputs, statistics).fit(EVEN, only(range(20), labels))(inputs)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_labels_that_contradict_the_head_lower_the_trust_in_it():
    """The head also reads a feature that is constant at the site, and that weight is the trust's alone."""

    def trust(means):
        inputs, labels = site((100, 100, 100), means=means)
        head = LinearHead(torch.cat([MEANS, torch.eye(3, 1)], dim=1), HEAD.bias)
        training = SelfTraining(head, torch.nn.functional.pad(inputs, (0, 1)))
        return training.fit(EVEN, only(range(40), labels)).weight[0, -1]

    assert trust(MEANS[[1, 2, 0]]) < trust(MEANS)


@pytest.mark.parametrize("rows", [5, 40])
def test_ridge_is_its_closed_form_with_fewer_rows_than_features_or_more(rows):
    rng = np.random.default_rng(0)
    inputs, targets, weights = rng.normal(size=(rows, 12)), rng.normal(size=(rows, 3)), rng.uniform(0.5, 2, rows)
    solver = np.linalg.solve(
        inputs.T * weights @ inputs + 2 * (inputs**2).sum(1).mean() * np.eye(12), inputs.T * weights
    )
    ridge = Ridge(torch.from_numpy(inputs), torch.from_numpy(weights), 2)
    np.testing.assert_allclose(ridge.weight_for(torch.from_numpy(targets)), (solver @ targets).T, atol=1e-9)
    np.testing.assert_allclose(ridge.leverages(), np.diag(inputs @ solver), atol=1e-6)
