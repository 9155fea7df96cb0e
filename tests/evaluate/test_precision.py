"""A lower precision changes the probabilities a little, and no decision."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fdgcli import predict_images
from fdgcli.evaluate.abstention import DecisionRule
from fdgcli.evaluate.calibration import Cut
from fdgcli.evaluate.decisions import Decisions
from fdgcli.evaluate.novelty import ClassStatistics
from fdgcli.evaluate.operating_point import OperatingPoint
from fdgcli.models.close_calls import embed_with_exact_decisions
from fdgcli.models.embed import Embedder, Embedding
from fdgcli.models.int8 import Int8Linear, has_int8_kernel
from fdgcli.runtime.hardware import best_precision

from ..support import network_for

CPU = torch.device("cpu")
needs_int8 = pytest.mark.skipif(not has_int8_kernel(CPU), reason="needs an x86 processor")
PROBE = ("--recipe", "probe", "--method", "erm")
VIT = ("--backbone", "test_vit", "--no-pretrained", "--set", "image_size=64", *PROBE, "--set", "head_penalty=0.1")


def decisions(outcome):
    return [(answer["classes"][0], answer.get("abstained")) for answer in outcome["predictions"]]


def test_bfloat16_changes_no_decision_on_images_that_are_much_alike(fdg, tmp_path):
    rng = np.random.default_rng(0)
    scene = np.kron(rng.uniform(30, 220, (8, 8, 3)), np.ones((4, 4, 1)))
    for domain, count in (("a", 40), ("sand", 40)):
        for label, number in np.ndindex(2, count):
            pixels = scene + 2 * rng.normal(size=scene.shape)
            pixels[rng.integers(14, 18), 8:24] += rng.uniform(4, 10) * label
            (folder := tmp_path / "parts" / domain / f"kind{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    fdg("augment", "parts", "--size", 32, "--levels", 0)
    fdg.train(*PROBE)
    exact, rough = (predict_images("last", "parts/sand", accuracy=50, precision=p) for p in ("float32", "bfloat16"))
    assert len({name for name, _ in decisions(exact)}) == 2
    assert decisions(rough) == decisions(exact)


class Noisy(Embedder):
    """Takes features for its inputs, and rounds them by noise of a known size."""

    def __init__(self, network, error):
        self.network, self.precision, self.error = network, "bfloat16", error

    def exact(self, inputs):
        return Embedding(inputs, self.network.backbone.head(inputs).detach())

    def of_inputs(self, inputs):
        return self.exact(inputs + self.error * torch.randn_like(inputs))


@given(st.integers(0, 99), st.sampled_from([0.01, 0.03]), st.sampled_from([1, 100]))
def test_every_kind_of_decision_is_that_of_float32_however_steep_the_head(seed, error, steepness):
    torch.manual_seed(seed)
    network = network_for("test_vit", "erm", 32)
    network.backbone.head.weight.data.normal_(std=steepness / 4)
    features = torch.randn(600, network.width)
    statistics = ClassStatistics.fit(features, np.arange(600) % 3, np.arange(600) % 2)
    point = OperatingPoint("disc", 1, 0.02, 95, None, "")
    rule = DecisionRule(Cut(threshold=0.8, coverage=50, accuracy=95), statistics, point)
    decide, embedder = Decisions(1.5, rule), Noisy(network, error)

    def decided(found):
        outputs = decide(found)
        return torch.stack([outputs["probabilities"].argmax(dim=1), outputs["abstained"], outputs["flagged"]])

    found, redone = embed_with_exact_decisions(embedder, features, decide.margins)
    assert torch.equal(decided(found), decided(embedder.exact(features)))
    assert 0 < redone < 600


@needs_int8
def test_an_int8_layer_is_near_the_exact_one_for_every_token_whatever_its_batch():
    torch.manual_seed(0)
    weight, tokens = torch.randn(40, 96), torch.randn(3, 7, 96) * torch.logspace(-2, 3, 7)[:, None]
    tokens[0, 0], tokens[0, 0, 0], weight[0] = 5, 0, 3  # The largest products, which must not overflow.
    layer, exact = Int8Linear(weight, torch.zeros(40), None), tokens @ weight.T
    assert ((layer(tokens) - exact).norm(dim=2) < 0.025 * exact.norm(dim=2)).all()
    assert torch.equal(layer(tokens)[1:2], layer(tokens[1:2]))
    assert not layer(0 * tokens).any()


@pytest.mark.parametrize("precision", ["bfloat16", "float16", pytest.param("int8", marks=needs_int8)])
def test_a_transformer_gives_the_same_classes_in_each_precision(fdg, prepared, shapes, precision):
    run = fdg.train(*VIT)["run"]
    exact, rough = (fdg("predict", run, shapes, "--precision", name) for name in ("float32", precision))
    assert rough["precision"] == precision
    assert decisions(rough) == decisions(exact)
    assert rough["redone"] < len(rough["predictions"])
    assert rough["predictions"] != exact["predictions"]


def test_the_default_is_the_fast_precision_unless_the_images_are_few(fdg, prepared, shapes):
    run = fdg.train(*VIT)["run"]
    assert fdg("predict", run, shapes)["precision"] == best_precision(CPU)
    assert fdg("predict", run, shapes / "ink/ring/000.png")["precision"] == "float32"


@needs_int8
def test_int8_is_not_used_for_a_convolutional_network(fdg, prepared, shapes):
    assert fdg("predict", fdg.train(*PROBE)["run"], shapes, "--precision", "int8")["precision"] == "float32"
    assert "int8 is for plain vision transformers" in fdg.stderr
