"""A backbone of two towers, with small ones in the place of SigLIP and DINOv2."""

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch.nn import functional

import fdgcli
from fdgcli.errors import WeightsUnavailable
from fdgcli.evaluate.analyses import grad_cam
from fdgcli.models.backbones import initial_backbone
from fdgcli.models.embed import Embedder
from fdgcli.models.fused_blocks import is_plain_transformer
from fdgcli.models.terms import terms_of
from fdgcli.spec import catalog, hub
from fdgcli.spec.workspace import Workspace
from fdgcli.train import text_head

from ..support import network_for, same_weights, settings_for

PAIR = "siglip-dinov2"
PROBE = ("--backbone", PAIR, "--recipe", "ridge", "--method", "erm", "--set", "image_size=64")


@pytest.fixture
def towers(monkeypatch, tmp_path):
    """The models, whose weights are where the Hub's would be."""
    torch.manual_seed(0)
    models = [timm.create_model(name, img_size=size).eval() for name, size in (("test_vit3", 64), ("test_vit", 32))]
    entries = catalog.Tower(backbone="test_vit3"), catalog.Tower(backbone="test_vit", shrink=2, length=0.5)
    monkeypatch.setitem(catalog.backbones(), PAIR, catalog.backbones()[PAIR].model_copy(update={"towers": entries}))
    files = {}
    for model in models:
        file = files[f"timm/{model.pretrained_cfg['architecture']}.r160_in1k"] = tmp_path / f"{len(files)}.safetensors"
        safetensors.torch.save_file(model.state_dict(), file)
    monkeypatch.setattr(hub, "cached_hub_file", lambda repository, *_: files[repository])
    return models


@torch.no_grad()
def test_its_features_are_each_towers_at_its_own_size_normalisation_and_length(fdg, prepared, towers):
    network, pixels = (
        fdgcli.load_model(fdg("train", *PROBE, "--target", "sand")["runs"][0]["run"]),
        torch.rand(3, 3, 64, 64),
    )

    def normalised(images, mean, std):
        return (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]

    expected = []
    for model, size, length in zip(towers, (64, 32), (1, 0.5), strict=True):
        resized = functional.interpolate(pixels, size, mode="bilinear", antialias=True)
        maps = model.forward_features(normalised(resized, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
        expected.append(length * functional.normalize(model.forward_head(maps, pre_logits=True)))
    inputs = normalised(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert is_plain_transformer(network)
    for found in (network.pooled_features(inputs), Embedder(network).of_inputs(inputs).features):
        torch.testing.assert_close(found, torch.cat(expected, dim=1), atol=1e-5, rtol=0)


def test_its_exported_file_answers_as_predict_does(fdg, prepared, shapes, towers):
    run, file = fdg("train", *PROBE, "--target", "sand")["runs"][0]["run"], shapes / "sand/ring/000.png"
    fdg("export", run, "--input", "pixels", "--output", "pair.onnx")
    (answer,) = fdg("predict", run, file)["predictions"]
    session = onnxruntime.InferenceSession("pair.onnx")
    (found,) = session.run(["probabilities"], {"pixels": np.array(Image.open(file))[None]})
    np.testing.assert_allclose(np.sort(found[0])[::-1], answer["probabilities"], atol=0.02)


def test_the_class_names_speak_through_the_first_tower(towers, monkeypatch):
    network, width = network_for(PAIR, "erm", 64), towers[0].head_hidden_size
    names = np.random.default_rng(0).standard_normal((width, 3), np.float32)
    monkeypatch.setattr(text_head, "_repository_of", lambda settings: settings.backbone)
    found = {"test_vit3": {"projection": np.eye(width, dtype=np.float32), "names": names}}
    monkeypatch.setattr(text_head, "_embed_names", lambda repository, _, _prompts: found[repository])
    features = network.pooled_features(torch.randn(4, 3, 64, 64)).detach()
    weight = text_head.text_weight(network, settings_for(backbone=PAIR), features, Workspace.locate())
    np.testing.assert_allclose(features @ weight.T, features[:, :width].numpy() @ names, atol=1e-4)


def test_it_is_unavailable_if_one_tower_is(towers, monkeypatch):
    def hub_file(repository, *_):
        if "vit3" not in repository:
            raise WeightsUnavailable(f"No {repository}.")
        return hub.cached_hub_file(repository)

    monkeypatch.setattr(hub, "hub_file", hub_file)
    with pytest.raises(WeightsUnavailable, match=r"No timm/test_vit\."):
        initial_backbone(settings_for(backbone=PAIR, image_size=64), 3, None, Workspace.locate())


def test_the_default_shows_the_terms_of_both_towers():
    assert terms_of(settings_for(backbone=PAIR)).count("apache-2.0") == 2


def test_the_analyses_see_the_first_towers_patches(fdg, prepared, towers):
    run = fdg("train", *PROBE, "--target", "sand")["runs"][0]["run"]
    heat = grad_cam(fdgcli.load_model(run), torch.randn(2, 3, 64, 64))[1]
    assert heat.shape == (2, 4, 4)
    assert heat.std() > 0
    assert len(fdg("eval", run, "--analysis", "all", "--samples", 4)["runs"][0]["spectrum"]) == 4


def test_it_takes_no_tail_and_has_none_by_default(fdg, prepared, towers):
    command = ("train", "--backbone", PAIR, "--set", "image_size=64", "--target", "sand")
    assert "Use --method erm" in fdg.fails(*command, "--method", "tail")
    assert fdg(*command)["runs"][0]["method"] == "erm"


def test_its_run_can_be_fine_tuned(fdg, prepared, towers):
    (probe,) = fdg("train", *PROBE, "--target", "sand")["runs"]
    flags = ("--weights", probe["run"], "--recipe", "quick", "--set", "steps=2", "--target", "sand")
    assert not same_weights(probe, fdg("train", *flags)["runs"][0])
