"""A method's own values reach the metrics, TensorBoard and the report."""

from pathlib import Path

import pytest

from fdgcli.report import figures
from fdgcli.train import record

from ..support import TINY, metrics, set_aside, torchrun

COUNTING = """
import torch, fdgcli

class Counting(fdgcli.Method):
    name = "counting"
    runs_in_cuda_graph = True

    def attach(self, network):
        network.after_stage(1, lambda maps: self.log("rows", len(maps)) or maps)

    def penalty(self, batch, output):
        self.log("label", batch.labels.float().mean())
        return 0.25

    def after_step(self, batch):
        self.log("step", batch.step)
        self.log("<b>$_$/rank", torch.distributed.get_rank() if torch.distributed.is_initialized() else 0)
        if batch.step == 7:
            self.log("rare", 3.0)
            self.log("broken", float("nan"))
"""
FLAGS = ("--plugin", "counting.py", "--method", "counting", "--epochs", 2)  # of six steps each


@pytest.fixture(autouse=True)
def plugin(prepared):
    Path("counting.py").write_text(COUNTING)


def logged(run, name):
    return [line.get(f"counting.{name}") for line in metrics(run)]


def test_the_metrics_have_each_values_mean_between_validations(fdg):
    run = fdg.train(*FLAGS)
    assert logged(run, "step") == [2.5, 8.5]
    assert logged(run, "penalty") == [0.25, 0.25]
    assert logged(run, "rare") == [None, 3]
    assert logged(run, "broken") == [None, None]
    assert logged(run, "rows") == [8, 8]  # Validation has 6.


def test_a_run_that_stops_within_an_epoch_logs_the_same(fdg, monkeypatch):
    def save_and_stop(recorder, history, **parts):
        save(recorder, history, **parts)
        if history.step == 8:
            raise KeyboardInterrupt

    unbroken, save = set_aside(fdg.train(*FLAGS)), record.Recorder.save
    with monkeypatch.context() as patch:
        patch.setattr(record, "CHECKPOINT_SECONDS", 0)
        patch.setattr(record.Recorder, "save", save_and_stop)
        fdg.fails("train", *TINY, *FLAGS)
    assert metrics(fdg.train(*FLAGS)) == metrics(unbroken)
    assert "Resuming at step 8" in fdg.stderr


def test_the_mean_is_over_all_ranks():
    (run,) = torchrun("train", *TINY, *FLAGS)["runs"]
    assert logged(run, "<b>$_$/rank") == [0.5, 0.5]


@pytest.mark.gpu
def test_a_cuda_graph_logs_each_step_once(fdg):
    plain = set_aside(fdg.train(*FLAGS, "--device", "cuda"))
    assert logged(fdg.train(*FLAGS, "--device", "cuda", "--cuda-graph"), "label") == logged(plain, "label")


def test_a_value_that_is_no_number_is_named(fdg):
    Path("counting.py").write_text(COUNTING.replace(".float().mean()", ""))
    assert "The label of 'counting' must be one number" in fdg.fails("train", *TINY, *FLAGS)


def test_tensorboard_gets_them(fdg):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(f"{fdg.train(*FLAGS, '--tensorboard')['run']}/tensorboard").Reload()
    assert [(event.step, event.value) for event in events.Scalars("counting.step")] == [(6, 2.5), (12, 8.5)]


def test_the_report_draws_each_for_the_runs_that_have_it(fdg, monkeypatch):
    drawn, draw = {}, figures.line_chart
    monkeypatch.setattr(
        figures, "line_chart", lambda panels, *given, **more: drawn.update(panels) or draw(panels, *given, **more)
    )
    runs = [fdg.train(*FLAGS)["run"], fdg.train("--method", "erm", "--epochs", 1)["run"]]
    fdg("eval", *runs, "--plugin", "counting.py", "--analysis", "none", "--report", "page.html", "--figures", "out")
    assert drawn["counting.step"] == {"counting (from scratch)": [(1, 2.5), (2, 8.5)]}
    assert Path("page.html").read_text().count("A value that a method logged") == 6
    assert len(list(Path("out").glob("logged_?.png"))) == 6
