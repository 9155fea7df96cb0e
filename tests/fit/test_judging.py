import numpy as np
import pytest
from scipy import special

from fdgcli.fit.candidates import Candidate
from fdgcli.fit.cost import Pace
from fdgcli.fit.dropping import behind_before_tuning, behind_on_domains, behind_on_sample, too_long_for_its_gain
from fdgcli.fit.expectation import range_for_new_site
from fdgcli.fit.search import Entry, _hopeless
from fdgcli.models.scoring import Predictions
from fdgcli.models.terms import terms_of

from ..support import settings_for


def predictions(*correct_by_domain):
    correct = np.concatenate(correct_by_domain)
    domains = np.repeat(np.arange(len(correct_by_domain)), [len(part) for part in correct_by_domain])
    truths = np.ones(len(correct), np.int64)
    return Predictions(np.arange(len(correct)), domains, truths, truths, np.eye(2)[correct.astype(int)])


def scoring(*percentages):
    return predictions(*(np.arange(100) < percentage for percentage in percentages))


def test_an_equal_candidate_is_seldom_dropped_and_a_far_worse_one_nearly_always():
    rng = np.random.default_rng(0)

    def dropped(accuracy):
        pairs = [[predictions(rng.random(160) < chance) for chance in (accuracy, 0.9)] for _ in range(300)]
        return np.mean([behind_on_sample(*pair) is not None for pair in pairs])

    assert dropped(0.9) < 0.02 and dropped(0.7) > 0.95


def test_one_bad_site_drops_a_candidate_only_where_the_best_leaves_no_room():
    assert "75% against 95%" in behind_on_domains(scoring(75), scoring(95, 97, 90))
    assert behind_on_domains(scoring(35), scoring(55, 40, 50)) is None


def test_a_backbone_is_not_tuned_only_if_its_probe_is_hopeless_beside_the_best():
    pairs = [(55, 94), (25, 55), (90, 99)]
    assert [bool(behind_before_tuning(*map(scoring, pair))) for pair in pairs] == [True, False, False]


def test_a_probe_that_was_dropped_on_a_small_sample_still_rules_out_tuning():
    def entry(backbone, recipe, **scores):
        return Entry(Candidate("", recipe, settings_for(backbone=backbone, recipe=recipe), 1), Pace(0), **scores)

    best, tuned = entry("resnet50", "probe", held_out=scoring(95)), entry("resnet18", "quick")
    assert "47% against 95%" in _hopeless(tuned, [best, entry("resnet18", "probe", on_smaller_samples=[scoring(47)])])
    assert _hopeless(tuned, [best, entry("resnet18", "probe", on_smaller_samples=[scoring(85)])]) is None


def test_a_long_probe_waits_for_a_larger_budget_only_where_little_is_left_to_gain():
    assert too_long_for_its_gain(600, 600, best_accuracy=60) is None
    assert too_long_for_its_gain(60, 600, best_accuracy=100) is None
    assert "--budget 23m" in too_long_for_its_gain(200, 600, best_accuracy=95)
    assert too_long_for_its_gain(200, 23 * 60, best_accuracy=95) is None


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
