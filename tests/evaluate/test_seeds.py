from pathlib import Path

import numpy as np
import pytest
from scipy import stats


@pytest.fixture
def runs(fdg, prepared):
    """Three seeds of one setting, and one of another. Their few steps leave the scores apart."""
    flags = ("--method", "erm", "--set", "steps=14", "--lr", 2e-3)
    return [*(fdg.train(*flags, "--seed", seed) for seed in (2, 0, 1)), fdg.train(*flags, "--lr", 1e-6)]


def test_the_seeds_of_a_setting_get_their_mean_and_students_interval(fdg, runs):
    accuracies = [run["target_accuracy"] for run in runs[:3]]
    several, alone = fdg("eval", *(run["run"] for run in runs), runs[0]["run"])["over_seeds"]
    assert (several["label"], several["seeds"]) == ("erm lr=0.002 (from scratch)", [0, 1, 2])
    assert several["accuracy"] == pytest.approx(np.mean(accuracies))
    assert np.ptp(accuracies) > 0
    assert several["interval"] == pytest.approx(np.clip(stats.ttest_1samp(accuracies, 0).confidence_interval(), 0, 100))
    assert (alone["accuracy"], alone["interval"]) == (runs[3]["target_accuracy"], None)
    assert fdg("eval", runs[1]["run"], runs[3]["run"])["over_seeds"] == []


def test_the_report_leads_with_the_mean_and_not_the_luckiest_seed(fdg, runs):
    printed = fdg.invoke("eval", *(run["run"] for run in runs), "--analysis", "none", "--report", "page.html").stdout
    page, mean = Path("page.html").read_text(), np.mean([run["target_accuracy"] for run in runs[:3]])
    assert "Means over the seeds" in printed
    for part in (
        "<h1>erm lr=0.002 (from scratch)</h1>",
        f"<strong>{mean:.1f}%</strong>",
        "mean of 3 seeds",
        "highest of 2 settings",
    ):
        assert part in page
    assert f"<td>{mean:.2f}</td>" in page
