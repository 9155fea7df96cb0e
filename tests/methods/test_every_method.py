"""Walks the registry, so that a new method is tested unasked, beside a view, the tail and SWAD."""

import json
import sys
from dataclasses import replace

import pytest
import torch

import fdgcli
from fdgcli import FdgError
from fdgcli.methods.base import Batch, Tail, Training
from fdgcli.methods.built_in import built_in
from fdgcli.methods.view import View
from fdgcli.models.backbones import blank_backbone
from fdgcli.models.network import Network
from fdgcli.runtime.hardware import Hardware
from fdgcli.train import record
from fdgcli.train.learner import Learner, Objective
from fdgcli.train.stages.tune import freeze_stages

from ..support import CLASSES, environment, finish, methods_for, same_weights, set_aside, settings_for, start

# The views have tests of their own, and one of them needs a download.
METHODS = [name for name, method in built_in().items() if not issubclass(method, View)]
# For the tests that train whole runs. SWAD and the tail are in each, and ALOFT's variants share their code.
DISTINCT = sorted({*METHODS} - {"swad", "tail", "aloft-s", "aloft-swap", "aloft-mix", "aloft-only"})
ALWAYS = {
    f"{method.section_name()}.probability": 1
    for method in built_in().values()
    if "probability" in method.Options.model_fields
}
RUN = {"backbone": "digits", "recipe": "demo", "image_size": 16, "batch_size": 8, "steps": 4, "target": "sand"}
RUN |= {"device": "cpu", "precision": "float32", "settings": ALWAYS | {"swad.every": 2}}

# Each rank records a sum over all that it optimises, after each step.
TWO_RANKS = """
import json, sys, torch, fdgcli
from fdgcli.train.learner import Learner

step, sums = Learner.step, {}

def step_and_record(learner, batch, lr):
    loss = step(learner, batch, lr)
    state = [*learner.network.parameters(), *learner.method_state.parameters(), *learner.method_state.tensors()]
    sums[method].append(sum(tensor.double().sum().item() for tensor in state))
    return loss

Learner.step = step_and_record
for method in sys.argv[2:]:
    sums[method] = []
    fdgcli.train_runs(method=method, **json.loads(sys.argv[1]))
with open(f"rank-{torch.distributed.get_rank()}.json", "w") as file:
    json.dump(sums, file)
"""


def in_company(name):
    return f"{name}+highpass+swad" + "+tail" * (not issubclass(built_in()[name], Tail))


def set_up(method, backbone, device="cpu", **choices):
    torch.manual_seed(0)
    settings = settings_for(backbone=backbone, method=method, image_size=64, weights="none", **ALWAYS, **choices)
    methods = methods_for(settings)
    network = Network(blank_backbone(settings, 3), settings, CLASSES, methods).to(device)
    if settings.frozen_stages:
        freeze_stages(network, settings.frozen_stages)
    for each in methods:
        each.setup(Training(network, settings, ("a", "b"), 10, 64, torch.device(device)))
    return network.train(), methods, settings


def batch_of(size, device="cpu"):
    inputs = torch.randn(8, 3, size, size, generator=torch.Generator().manual_seed(0)).to(device)
    labels, domains = torch.tensor([[0, 1, 2, 0], [0, 0, 1, 1]]).to(device)
    return Batch(inputs[:4], labels, domains, {"original": slice(0, 4)}, 5).with_view("highpass", inputs[4:])


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(
    ("backbone", "precision", "size", "choices"),
    [
        ("test_resnet", "float32", 32, {"batch_norm": "frozen", "frozen_stages": 1}),  # as `quick` starts
        ("test_resnet", "bfloat16", 64, {"batch_norm": "per-view"}),
        ("test_vit", "bfloat16", 64, {"frozen_stages": 2}),
    ],
)
def test_every_parameter_gets_a_finite_gradient(name, backbone, precision, size, choices):
    network, methods, settings = set_up(in_company(name), backbone, **choices)
    hardware, batch = Hardware(torch.device("cpu"), precision), batch_of(size)
    objective = Objective(network, methods, settings, hardware)
    for method in methods:
        batch = method.change_batch(batch)
    with hardware.fast_arithmetic():
        loss = objective(batch)
    loss.backward()
    assert loss.dtype == torch.float32 and loss.isfinite()
    assert all(own.grad.isfinite().all() for own in objective.parameters() if own.requires_grad)


def test_all_that_combine_train_a_gfnet_together():
    names = [name for name in METHODS if not (built_in()[name].overrides("loss") or issubclass(built_in()[name], Tail))]
    names.remove("fish")  # It owns the step, as sam does.
    network, methods, settings = set_up("+".join([*names, "mixup", "tail"]), "gfnet-h-ti")
    learner = Learner(network, methods, settings, Hardware(torch.device("cpu")))
    assert learner.step(replace(batch_of(64), step=0), 1e-5).isfinite()
    assert all(own.isfinite().all() for own in network.parameters())


@pytest.mark.parametrize("name", DISTINCT)
def test_a_resumed_run_is_exact(prepared, monkeypatch, caplog, name):
    def train():
        (folder,) = fdgcli.train_runs(method=in_company(name), **RUN)
        return {"run": str(folder.path)}

    def save_and_stop(recorder, history, **parts):
        save(recorder, history, **parts)
        raise KeyboardInterrupt

    unbroken, save = set_aside(train()), record.Recorder.save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(record.Recorder, "save", save_and_stop)
        train()
    with caplog.at_level("INFO", "fdgcli"):
        assert same_weights(unbroken, train()) and "Resuming at step 2" in caplog.text


def test_two_ranks_stay_equal(prepared, tmp_path):
    (tmp_path / "ranks.py").write_text(TWO_RANKS)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "ranks.py"]
    loopback = environment(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    methods = [in_company(name) for name in DISTINCT]
    finish(start(json.dumps(RUN | {"steps": 2}), *methods, command=command, env=loopback))
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and [len(set(first[method])) for method in methods] == [2] * len(methods)


def test_one_source_is_enough_or_the_method_says_so(prepared):
    refused = set()
    for name in DISTINCT:
        try:
            fdgcli.train_runs(method=name, **RUN | {"steps": 1, "target": "neon,sand"})
        except FdgError as error:
            assert f"'{name}' compares source domains, so it needs two or more" in str(error)
            refused.add(name)
    assert refused >= {"coral", "mmd", "dann", "groupdro", "irm", "vrex", "mixup", "fish"}
    assert refused.isdisjoint({"rsc", "miro", "mixstyle", "dsu", "fact"})
