import numpy as np
import pytest
import torch
from scipy import special

from fdgcli.evaluate.expectation import range_for_new_site, why_sources_cannot_tell
from fdgcli.fit.ranking import SCORES, is_clearly_better, least_gain
from fdgcli.models.scoring import Predictions
from fdgcli.models.terms import terms_of

from ..support import settings_for


def predictions(correct, sites):
    rows = np.arange(len(correct))
    truths = rows % 2
    return Predictions(
        rows, rows * sites // len(rows), truths, truths, np.eye(2)[np.where(correct, truths, 1 - truths)]
    )


def share_of_wins(accuracies, rival, repeats=1, is_tuned=False):
    """Over draws of 120 subjects at each site, each of which is seen so many times."""
    rng, sites = np.random.default_rng(0), len(accuracies)
    groups = np.arange(120 * sites).repeat(repeats)
    pairs = (
        [
            predictions((rng.random(120 * sites) < chance)[groups], sites)
            for chance in (np.repeat(accuracies, 120), rival)
        ]
        for _ in range(30)
    )
    margin = least_gain(sites, is_tuned=is_tuned)
    return np.mean([is_clearly_better(*pair, groups, SCORES["balanced"], margin) for pair in pairs])


def test_a_candidate_that_is_ten_points_better_everywhere_nearly_always_wins():
    assert share_of_wins([0.85] * 3, 0.75) > 0.8


@pytest.mark.parametrize(("sites", "repeats"), [(2, 1), (3, 1), (3, 9)])
def test_one_that_is_equal_seldom_wins(sites, repeats):
    assert share_of_wins([0.75] * sites, 0.75, repeats) <= 1 / 3


def test_fine_tuning_that_is_ahead_at_one_site_alone_seldom_wins():
    assert share_of_wins([1, 0.68, 0.68], 0.75, is_tuned=True) <= 1 / 3


@pytest.mark.parametrize("sites", [2, 3, 12])
def test_fine_tuning_that_is_better_at_some_sites_and_as_much_worse_at_others_passes_one_time_in_six(sites):
    gains = np.random.default_rng(0).normal(0, 12, (2000, sites)).mean(axis=1)
    assert np.mean(gains > least_gain(sites, is_tuned=True)) == pytest.approx(1 / 6, abs=0.03)


@pytest.mark.parametrize(("subjects", "wins"), [(30, True), (1, False)])
def test_a_lead_that_rests_on_one_subject_is_noise(subjects, wins):
    mended = np.arange(300) < 30
    groups = np.where(mended, np.arange(300) % subjects, np.arange(300))
    pair = predictions(np.full(300, True), 1), predictions(~mended, 1)
    assert is_clearly_better(*pair, groups, SCORES["balanced"], margin=1) == wins


def test_one_that_mends_the_only_failing_site_wins():
    assert share_of_wins([1, 1, 1], np.repeat([1, 1, 0.5], 120)) > 0.9


def test_many_small_classes_at_random_sites_do_not_look_confounded():
    rng = np.random.default_rng(0)
    labels, domains = np.arange(500) // 5, rng.integers(3, size=500)
    features = torch.tensor(rng.normal(size=(500, 8)) + 3 * np.eye(8)[domains])
    assert why_sources_cannot_tell(features, labels, domains) is None


@pytest.mark.parametrize("sites", [2, 3, 12])
@pytest.mark.parametrize(("centre", "deviation"), [(0, 0.5), (2.5, 0.8)])
def test_the_range_holds_a_new_site_nine_times_in_ten_or_with_few_sources_more(sites, centre, deviation):
    rng = np.random.default_rng(0)
    held = []
    for *sources, new in special.expit(rng.normal(centre, deviation, (400, sites + 1))):
        low, high = range_for_new_site(rng.binomial(200, sources), [200] * sites)
        held.append(low <= 100 * new <= high)
    assert 0.85 <= np.mean(held) <= (0.95 if sites == 12 else 1)


def test_the_range_is_wider_where_the_sources_disagree():
    agree, disagree = (np.ptp(range_for_new_site(hits, [100] * 4)) for hits in ([69, 70, 70, 71], [45, 65, 80, 90]))
    assert disagree > 2 * agree


@pytest.mark.parametrize(
    ("backbone", "words"),
    [
        ("vit_base_patch32_clip_224.openai", "deployed use out of scope"),
        ("vit_small_patch14_dinov2", "lvd142m have the licence apache-2.0"),
        ("resnet18", "bsd-3-clause. They learnt from ImageNet"),
        ("gfnet-h-ti", "mit"),
        ("digits", "No pretrained weights"),
    ],
)
def test_the_terms_of_weights(backbone, words):
    assert words in terms_of(settings_for(backbone=backbone))
