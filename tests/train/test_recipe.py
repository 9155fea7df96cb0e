"""The settings that the quick recipe is made of."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression

from fdg_kernels import tensors, torch_ops
from fdg_kernels.definitions import IMAGENET_MEAN, IMAGENET_STD
from fdgcli import Batch, load_model
from fdgcli.models.network import Network
from fdgcli.runtime.hardware import Hardware
from fdgcli.train.balance import even_sample
from fdgcli.train.draws import Sampler
from fdgcli.train.head import logistic_regression
from fdgcli.train.learner import Learner
from fdgcli.train.stages import cost_of
from fdgcli.train.stages.tune import freeze_stages

from ..support import error, metrics, network_for, photos, settings_for

RESNET = ("--backbone", "test_resnet", "--no-pretrained", "--set", "image_size=64")


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50", "vit_small_patch14_dinov2", "gfnet-h-ti"])
@pytest.mark.parametrize("images", [100, 400, 900, 1100, 1300, 5400, 30_000])
def test_quick_keeps_to_its_cost_and_is_the_same_for_every_method(backbone, images):
    plain, full = (settings_for(recipe="quick", backbone=backbone, method=name) for name in ("erm", "highpass+tail"))
    assert (plain.in_effect() | {"method": full.method}).items() <= full.in_effect().items()
    sampler = Sampler(plain, [], np.arange(images), np.zeros(images), 224)
    areas = sum((sampler._image_size(step) / 224) ** 2 for step in range(sampler.total_steps))
    budget = max(5 * images, 5000)
    assert 0.7 * budget < 2 * sampler.batch_size * areas + min(images, plain.head_fit) <= budget


def test_images_grow_to_their_final_size():
    sampler = Sampler(settings_for(start_size=96, image_size=176, steps=8), [], np.arange(64), np.zeros(64), 224)
    assert [sampler.draw(step).image_size for step in range(9)] == [96, 96, 128, 128, 160, 160, 176, 176, 176]


@pytest.mark.parametrize(
    ("choices", "policy"),
    [
        ({"recipe": "quick"}, "frozen"),
        ({"recipe": "quick", "weights": "none"}, "mixed"),
        ({"recipe": "domainbed"}, "frozen"),
        ({"recipe": "domainbed", "batch_norm": "per-view"}, "per-view"),
        ({"batch_norm": "originals", "method": "erm"}, "originals"),
    ],
)
def test_the_batch_norm_policy(choices, policy):
    assert settings_for(**choices).batch_norm == policy


def test_with_statistics_for_each_view_a_view_changes_nothing_for_the_originals():
    originals, labels, outcomes = torch.randn(4, 3, 64, 64), torch.arange(8) % 3, []
    for policy, brightness in (("per-view", 0), ("per-view", 9), ("mixed", 9)):
        torch.manual_seed(0)
        network = network_for("test_resnet", "erm", 64)
        inputs = torch.cat([originals, originals + brightness])
        batch = Batch(inputs, labels, labels, {"original": slice(0, 4), "view": slice(4, 8)}, 0)
        Learner(network, [], settings_for(batch_norm=policy), Hardware(torch.device("cpu"))).step(batch, 0.1)
        outcomes.append(network.backbone.bn1.running_mean)
    assert torch.equal(outcomes[0], outcomes[1]) and outcomes[0].any() and not torch.allclose(outcomes[1], outcomes[2])


def test_alofts_noise_stays_out_of_the_statistics_for_evaluation(fdg, prepared):
    flags = (*RESNET, "--set", "steps=2", "--lr", 1e-12, "--set", "aloft.probability=1", "--set", "aloft.strength=9")
    noisy = fdg.train(*flags, "--method", "aloft-e")
    clean = fdg.train(*flags, "--method", "erm", "--set", "batch_norm=originals")
    torch.testing.assert_close(*(load_file(Path(run["run"], "model.safetensors")) for run in (noisy, clean)))


def test_a_backbone_sees_its_own_normalisation_and_the_network_takes_imagenets():
    backbone, pixels = timm.create_model("test_vit", img_size=32, num_classes=3).eval(), torch.rand(2, 3, 32, 32)
    assert backbone.pretrained_cfg["mean"] == backbone.pretrained_cfg["std"] == (0.5, 0.5, 0.5)
    network = Network(backbone, settings_for(image_size=32, normalisation="backbone"), ("a", "b", "c"), []).eval()
    mean, std = (torch.tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
    torch.testing.assert_close(network((pixels - mean) / std), backbone(2 * pixels - 1))


@pytest.mark.parametrize(
    ("backbone", "frozen", "learning"),
    [
        ("resnet18", ["conv1.weight", "layer2.1.bn2.bias"], ["layer3.0.conv1.weight", "fc.bias"]),
        ("gfnet-h-ti", ["pos_embed", "blocks.1.2.gamma"], ["patch_embed.2.proj.weight", "norm.bias"]),
        ("test_vit", ["cls_token", "blocks.2.mlp.fc2.bias"], ["blocks.3.norm1.bias"]),
    ],
)
def test_frozen_stages(backbone, frozen, learning):
    network = network_for(backbone, "tail", 32)
    freeze_stages(network, 2)
    learns = {name: parameter.requires_grad for name, parameter in network.backbone.named_parameters()}
    assert not any(learns[name] for name in frozen) and all(learns[name] for name in learning)


def test_the_head_is_scikit_learns_logistic_regression():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=90)
    features = (30 * rng.normal(size=(90, 5)) + 20 * labels[:, None] + 100).astype(np.float32)
    weights = np.float32([0.5, 1.5] * 45)
    weight, bias = vars(logistic_regression(torch.from_numpy(features), labels, weights, 3, penalty=4)).values()
    scaled = (features - features.mean(0)) / (features - features.mean(0)).std()
    expected = LogisticRegression(C=1 / 4, tol=1e-8).fit(scaled, labels, weights).predict_proba(scaled)
    np.testing.assert_allclose((torch.from_numpy(features) @ weight.T + bias).softmax(1), expected, atol=2e-3)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.integers(1, 70))
def test_an_even_sample_has_every_class_and_no_row_twice(labels, most):
    labels = np.array(labels)
    rows = even_sample(np.arange(len(labels)), labels, most, np.random.default_rng(0))
    assert len(set(rows)) == len(rows) == min(len(labels), max(most, len(set(labels))))
    taken, there = np.bincount(labels[rows]), np.bincount(labels)
    assert ((taken == there) | (taken >= taken.max() - 1)).all() and set(labels[rows]) == set(labels)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_quick_starts_from_a_fitted_head_and_leaves_the_first_stage(fdg, prepared, backbone):
    torch.manual_seed(0)
    start = timm.create_model(backbone, **({"img_size": 64} if "vit" in backbone else {})).state_dict()
    save_file(start, "start.safetensors")
    undistorted = ("jitter=0", "greyscale=0", "crop_area=1", "flip=false", "head_penalty=1", "lr=2e-5")
    flags = ("--recipe", "quick", "--backbone", backbone, "--weights", "start.safetensors", "--set", "image_size=64")
    run = fdg.train(*flags, "--epochs", 1, "--method", "erm", *(f"--set={setting}" for setting in undistorted))
    assert metrics(run)[0]["train_loss"] < 0.5 and run["val_accuracy"] > 60 and run["selection"] == "the last step"
    end = load_model(run["run"]).backbone.state_dict()
    changed = [key for key, value in start.items() if value.shape == end[key].shape and not value.equal(end[key])]
    assert changed and not any(key.startswith(("layer1", "blocks.0", "conv1", "patch")) for key in changed)


def test_a_run_near_chance_says_so_and_what_to_try(fdg, prepared):
    run = fdg.train("--set", "steps=1", "--lr", 1e-9)
    assert "near chance: 33.3%" in fdg.stderr and "Try a pretrained backbone" in " ".join(run["notes"])
    assert json.loads(Path(run["run"], "result.json").read_text())["notes"] == run["notes"]


@pytest.mark.parametrize("shape", [(32, 32), (45, 38)])
@pytest.mark.parametrize("kernels", [tensors, torch_ops])
def test_the_printed_filter_is_algorithm_1(shape, kernels):
    images, radii, alpha, beta = photos(*shape), np.float32([2, 4.5]), np.float32([1, 0.7]), np.float32([0.8, 1])
    found = kernels.signed_two_step(torch.from_numpy(images), radii, alpha, beta)
    u, v = np.meshgrid(*(np.fft.fftfreq(side, 1 / side) for side in shape), indexing="ij")
    for image, own, radius, a, b in zip(images, found, radii, alpha, beta, strict=True):
        spectrum = np.fft.fft2(image, axes=(0, 1)) * (u**2 + v**2 >= radius**2 - 1e-9)[..., None]
        pixels = np.fft.ifft2(a * np.abs(spectrum) * np.exp(1j * b * np.angle(spectrum)), axes=(0, 1)).real
        assert error(own, (pixels + 128).clip(0, 255)).max() < 1


@pytest.mark.parametrize(("dataset", "images", "share"), [("pacs", 5446, 0.1), ("digits-dg", 14_400, 1)])
def test_strong_names_its_methods_and_keeps_to_its_cost(dataset, images, share):
    def pixels(settings):
        return sum(side**2 * count for side, count in cost_of(settings, images, 0, 3).trained.items())

    strong, papers = settings_for(dataset, recipe="strong"), settings_for(dataset)
    assert "trivial-augment" in strong.method_names and pixels(strong) <= share * pixels(papers)
    assert settings_for(dataset, recipe="strong", method="erm").method == "erm"


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({}, "mixed"),
        ({"recipe": "cnn-plus"}, "frozen"),
        ({"recipe": "cnn-plus", "weights": "none"}, "mixed"),  # A random network has no statistics to keep.
        ({"recipe": "digits"}, "mixed"),
    ],
)
def test_only_cnn_plus_keeps_the_pretrained_statistics(choices, expected):
    assert settings_for("pacs", **choices).batch_norm == expected


def test_the_papers_run_points_to_strong_and_that_advice_works(fdg, prepared):
    save_file(timm.create_model("test_resnet").state_dict(), "weights.safetensors")
    flags = ("--backbone", "test_resnet", "--weights", "weights.safetensors", "--target", "sand", "--device", "cpu")
    flags += ("--set", "steps=1", "--set", "image_size=32", "--batch-size", 4)
    fdg("train", *flags, "--recipe", "cnn")
    assert "--recipe strong scores higher" in fdg.stderr
    assert fdg("train", *flags, "--recipe", "strong")["runs"][0]["method"] == "edges+mixstyle+trivial-augment"
    assert "scores higher" not in fdg.stderr
