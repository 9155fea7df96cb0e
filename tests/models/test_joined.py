"""A backbone of two towers, with small ones in the place of the two SigLIPs."""

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch.nn import functional

import fdgcli
from fdgcli.data.shards import Shards
from fdgcli.errors import WeightsUnavailable
from fdgcli.evaluate.analyses import grad_cam
from fdgcli.models.backbones import initial_backbone
from fdgcli.models.embed import Embedder
from fdgcli.models.fused_blocks import is_plain_transformer
from fdgcli.models.terms import terms_of
from fdgcli.spec import catalog, hub
from fdgcli.spec.workspace import Workspace
from fdgcli.train import text_head
from fdgcli.train.features import Features, count_missing

from ..support import network_for, same_weights, settings_for

PAIR, TOWERS = "siglip-pair", ("test_vit3", "test_vit")
PROBE = ("--backbone", PAIR, "--recipe", "ridge", "--method", "erm", "--set", "image_size=64")


@pytest.fixture
def towers(monkeypatch, tmp_path):
    """The models, whose weights are where the Hub's would be."""
    torch.manual_seed(0)
    models = [timm.create_model(name, img_size=64).eval() for name in TOWERS]
    monkeypatch.setitem(catalog.backbones(), PAIR, catalog.backbones()[PAIR].model_copy(update={"towers": TOWERS}))
    files = {}
    for model in models:
        file = files[f"timm/{model.pretrained_cfg['architecture']}.r160_in1k"] = tmp_path / f"{len(files)}.safetensors"
        safetensors.torch.save_file(model.state_dict(), file)
    monkeypatch.setattr(catalog, "open_clip_repository", lambda name: f"timm/{name}")
    monkeypatch.setattr(hub, "cached_hub_file", lambda repository, *_: files[repository])
    return models


@torch.no_grad()
def test_its_features_are_each_towers_in_its_own_normalisation_at_unit_length(fdg, prepared, towers):
    network, pixels = (
        fdgcli.load_model(fdg("train", *PROBE, "--target", "sand")["runs"][0]["run"]),
        torch.rand(3, 3, 64, 64),
    )

    def normalised(images, mean, std):
        return (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]

    expected = []
    for model in towers:
        maps = model.forward_features(normalised(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
        expected.append(functional.normalize(model.forward_head(maps, pre_logits=True)))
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


def test_the_zero_shot_logits_are_the_mean_of_the_towers(towers, monkeypatch):
    rng, widths = np.random.default_rng(0), [tower.head_hidden_size for tower in towers]
    found = {
        name: {"projection": np.eye(width, dtype=np.float32), "names": rng.standard_normal((width, 3), np.float32)}
        for name, width in zip(TOWERS, widths, strict=True)
    }
    monkeypatch.setattr(text_head, "_repository_of", lambda settings: settings.backbone)
    monkeypatch.setattr(text_head, "_embed_names", lambda repository, _, _prompts: found[repository])
    network = network_for(PAIR, "erm", 64)
    features = network.pooled_features(torch.randn(4, 3, 64, 64)).detach()
    weight = text_head.text_weight(network, settings_for(backbone=PAIR), features, Workspace.locate())
    each = [part.numpy() @ found[name]["names"] for part, name in zip(features.split(widths, 1), TOWERS, strict=True)]
    np.testing.assert_allclose(features @ weight.T, np.mean(each, axis=0), atol=1e-4)


def test_it_takes_the_stored_features_of_a_tower_alone_and_they_are_its_own(fdg, prepared, towers, monkeypatch):
    computed, compute = [], Features._compute

    def counted(self, images, rows, *more):
        computed.extend([self.settings.backbone] * len(rows))
        return compute(self, images, rows, *more)

    fdg("train", *PROBE, "--backbone", TOWERS[0], "--target", "sand")
    workspace, shards = Workspace.locate(), Shards(Workspace.locate().shards / "shapes")
    settings = settings_for(backbone=PAIR, recipe="ridge", image_size=64)
    assert count_missing(workspace, shards.checksums, settings, None, torch.device("cpu")) == [len(shards) / 2]
    monkeypatch.setattr(Features, "_compute", counted)
    network = fdgcli.load_model(fdg("train", *PROBE, "--target", "sand")["runs"][0]["run"])
    rows = np.arange(len(shards))
    stored = Features(workspace, network, settings).pooled_of(shards, rows)
    assert computed == [TOWERS[1]] * len(shards)
    torch.testing.assert_close(stored, Embedder(network).of_rows(shards, rows).features, atol=1e-5, rtol=0)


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
