from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from fdgcli.runtime.progress import no_progress
from fdgcli.train import batches, forecast
from fdgcli.train.draws import Sampler
from fdgcli.train.stages import cost_of

from ..support import TINY, same_weights, set_aside, settings_for

SLOW = "import time, fdgcli\nclass Slow(fdgcli.Method):\n name = 'slow'\n def after_step(self, _): time.sleep(0.2)"


@pytest.mark.parametrize("choices", [{"recipe": "quick"}, {"recipe": "domainbed"}, {"epochs": 2, "method": "erm"}])
def test_the_cost_counts_the_images_that_are_drawn(choices):
    settings, rows = settings_for(**choices), np.arange(1000)
    sampler, drawn = Sampler(settings, [], rows, rows % 3, 224), Counter()
    for step in range(sampler.total_steps):
        drawn[sampler._image_size(step)] += sampler.batch_size * (1 + settings.view_count)
    assert cost_of(settings, 1000, 100, 3).trained == pytest.approx(drawn, rel=0.04)


def test_a_dry_run_times_the_runs_own_methods_and_stores_nothing(fdg, prepared, workspace):
    Path("slow.py").write_text(SLOW)
    flags = ("train", *TINY[:-2], "--plugin", "slow.py", "--method", "slow", "--set", "steps=200000", "--dry-run")
    plan = fdg(*flags)
    assert [run["target"] for run in plan["runs"]] == ["ink", "neon", "sand"]
    assert plan["expected_seconds"] > 3 * 200_000 * 0.2 and not any(workspace.glob("runs/*"))
    assert "For a quick version, add: --recipe quick" in fdg.invoke(*flags).stdout


def test_timing_leaves_a_run_as_it_is_and_a_finished_run_costs_nothing(fdg, prepared, monkeypatch):
    untimed = set_aside(fdg.train("--set", "steps=2"))
    monkeypatch.setattr(forecast, "_PIXELS_WORTH_TIMING", 0)
    assert same_weights(untimed, timed := fdg.train("--set", "steps=2")) and "Expected time" in fdg.stderr
    plan = fdg("train", *TINY, "--set", "steps=2", "--dry-run")
    assert (plan["expected_seconds"], plan["runs"][0]["run"]) == (0, timed["run"])


@pytest.mark.parametrize(("said", "speaks"), [(None, True), (3600, True), (20 * 3600, False)])
def test_the_real_steps_correct_the_estimate_and_allow_for_growing_inputs(monkeypatch, caplog, said, speaks):
    clock = [0.0]
    monkeypatch.setattr(forecast.time, "monotonic", lambda: clock[0])
    announcer = forecast.Announcer(settings_for(start_size=32, image_size=64), no_progress, runs_left=2)
    if said:
        announcer.say(said)
    caplog.clear()
    with caplog.at_level("INFO", "fdgcli"), announcer.watching("", "steps") as update:
        for step in range(30):  # 7,200 steps of a second, and then as many of four
            clock[0] += 1
            update(step, 14_400)
    assert caplog.messages == ["Expected time: about 20 hours for 2 runs."] * speaks


def test_timing_feeds_one_batch_of_each_source_and_not_all_the_images(fdg, prepared, monkeypatch):
    fed, choose = [], batches.choose_feed
    monkeypatch.setattr(batches, "choose_feed", lambda *given: fed.append(len(given[2])) or choose(*given))
    monkeypatch.setattr(forecast, "_PIXELS_WORTH_TIMING", 0)
    fdg.train("--set", "steps=2")
    assert fed == [2 * 8, 2 * 27]
