"""What keeps a device busy: checkpoints beside training, and the step as a CUDA graph."""

import threading
from dataclasses import replace

import pytest
import torch

from fdgcli.data.shard_file import StoredArray
from fdgcli.runtime.hardware import Hardware
from fdgcli.spec.runs import RunFolder
from fdgcli.train import batches, graph, record
from fdgcli.train.feeds import ResidentFeed

from ..support import SINGLE_BACKBONES, TINY, methods_for, metrics, same_weights, set_aside, settings_for

GROWING = ("--backbone", "resnet10t", "--method", "highpass+tail", "--set", "steps=4", "--set", "start_size=32")
GROWING += ("--set", "image_size=64", "--precision", "float32", "--no-pretrained")


def test_a_checkpoint_holds_the_state_of_its_step_while_training_goes_on(tmp_path, monkeypatch):
    has_moved_on, save = threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *arguments: has_moved_on.wait(10) and save(*arguments))
    recorder, weight, history = record.Recorder(RunFolder(tmp_path), True), torch.zeros(3), record.History(step=5)
    recorder.save(history, learner={"weight": weight})
    weight += 1
    history.step += 1
    has_moved_on.set()
    recorder.close()
    state = recorder.load()
    assert state["history"]["step"] == 5 and not state["learner"]["weight"].any()


def test_only_the_first_validation_brings_a_checkpoint(fdg, prepared, monkeypatch):
    steps = []
    monkeypatch.setattr(record, "_write_checkpoint", lambda _, state: steps.append(state["history"]["step"]))
    assert len(metrics(fdg.train("--epochs", 3))) == 3 and steps == [6]


@pytest.fixture
def graphs_on_cpu(monkeypatch):
    choose = Hardware.choose
    monkeypatch.setattr(Hardware, "choose", lambda *given: replace(choose("cpu", *given[1:4]), cuda_graph=given[4]))


def test_capturing_leaves_no_trace_in_a_run(fdg, prepared, graphs_on_cpu, monkeypatch):
    monkeypatch.setattr(graph, "capture", lambda passes: passes() and passes)
    plain = set_aside(fdg.train(*GROWING))
    graphed = fdg.train(*GROWING, "--cuda-graph")
    assert fdg.stderr.count("Captured the step") == 2 and same_weights(plain, graphed)


def test_a_graph_that_computes_something_else_is_refused(fdg, prepared, graphs_on_cpu, monkeypatch):
    def without_gradients(passes):
        loss, gradients = passes()
        return lambda: (loss, [own if own is None else torch.zeros_like(own) for own in gradients])

    monkeypatch.setattr(graph, "capture", without_gradients)
    assert "differs from the plain step" in fdg.fails("train", *TINY, "--cuda-graph")


def test_what_cannot_be_captured_is_refused(fdg, prepared, graphs_on_cpu):
    for method in ("irm", "mixstyle"):
        assert f"'{method}' does not declare" in fdg.fails("train", *TINY, "--cuda-graph", "--method", method)
    assert "neither torchrun nor --compile" in fdg.fails("train", *TINY, "--cuda-graph", "--compile")


def test_a_graph_needs_a_gpu(fdg, prepared):
    assert "needs a GPU" in fdg.fails("train", *TINY, "--cuda-graph", "--device", "cpu")


@pytest.mark.gpu
def test_a_graphed_run_learns_as_a_plain_one(fdg, prepared):
    plain = set_aside(fdg.train(*GROWING, "--device", "cuda", "--no-cuda-graph"))
    graphed = fdg.train(*GROWING, "--device", "cuda", "--cuda-graph")
    assert fdg.stderr.count("Captured the step") == 2 and "slower operators" not in fdg.stderr
    assert metrics(graphed)[-1]["train_loss"] == pytest.approx(metrics(plain)[-1]["train_loss"], rel=1e-2)


@pytest.mark.parametrize(
    ("choices", "hardware", "is_taken"),
    [
        ({}, {}, True),
        ({}, {"cuda_graph": False}, False),
        ({}, {"device": torch.device("cpu")}, False),
        ({}, {"ranks": 2}, False),
        ({}, {"compile": True}, False),
        ({"method": "mixstyle"}, {}, False),
        ({"backbone": "resnet10t"}, {}, False),
        ({"backbone": "resnet10t"}, {"cuda_graph": True}, True),
    ],
)
def test_a_graph_is_the_default_where_it_is_known_to_be_safe(choices, hardware, is_taken):
    settings = settings_for(**choices)
    on_gpu = replace(Hardware(torch.device("cuda")), **hardware)
    assert graph.takes_graph(settings, methods_for(settings), on_gpu) == is_taken


@pytest.mark.gpu
@pytest.mark.parametrize("backbone", SINGLE_BACKBONES)
def test_each_backbone_of_the_catalog_is_captured_by_default(fdg, prepared, backbone):
    """A run whose graph gives other gradients than the plain step fails by itself."""
    flags = ("--backbone", backbone, "--no-pretrained", "--set", "image_size=224", "--set", "batch_norm=frozen")
    flags += ("--set", "steps=3", "--lr", 1e-5, "--device", "cuda")
    plain, graphed = set_aside(fdg.train(*flags, "--no-cuda-graph")), fdg.train(*flags)
    assert "Captured the step" in fdg.stderr
    for loss in ("train_loss", "val_loss"):
        assert metrics(graphed)[-1][loss] == pytest.approx(metrics(plain)[-1][loss], rel=2e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_images_that_stay_on_the_device_are_read_once_for_all_epochs(fdg, prepared, monkeypatch, device):
    def rows_read(epochs):
        counted = []
        with monkeypatch.context() as patch:
            patch.setattr(StoredArray, "read_into", lambda *given: counted.append(len(given[3])) or read(*given))
            fdg.train("--epochs", epochs, "--set", "select=last", "--device", device)
        return sum(counted)

    read = StoredArray.read_into
    monkeypatch.setattr(batches, "choose_feed", lambda *given: ResidentFeed(*given[:3], given[3].device))
    rows_read(1)  # The first run indexes the pictures.
    assert rows_read(2) == rows_read(4)
