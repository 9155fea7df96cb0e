import json
import shutil

import huggingface_hub.constants
import numpy as np
import open_clip
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

import fdgcli
from fdgcli.spec import hub

from ..support import CLASSES

MEAN, STD = [0.2, 0.4, 0.6], [0.3, 0.5, 0.7]
PROBE = ("--backbone", "hf-hub:lab/own.v1", "--recipe", "probe", "--method", "erm", "--target", "sand")
TOWERS = {
    "its own": {"layers": 1, "width": 64, "patch_size": 16, "image_size": 32},
    "timm's, projected": {"timm_model_name": "test_resnet", "timm_proj": "linear", "image_size": 32},
    "timm's, with its classifier": {"timm_model_name": "test_resnet", "timm_proj": None, "image_size": 32},
}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The folder of lab/own.v1 in a cache of the Hub that is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    root = tmp_path / "hub" / "models--lab--own.v1"
    (files := root / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs/main").write_text("0" * 40)
    hub.hub_model.cache_clear()
    return files


def normalised(shapes, mean, std):
    files = sorted((shapes / "sand").rglob("*.png"))[::6]
    pixels = np.stack([Image.open(file).resize((32, 32), Image.Resampling.BILINEAR) for file in files]) / 255
    return torch.tensor((pixels - mean) / std).permute(0, 3, 1, 2).float()


@torch.no_grad()
def test_a_timm_model_has_its_own_normalisation_and_its_run_needs_no_hub(fdg, prepared, shapes, repository, tmp_path):
    original = timm.create_model("test_vit", img_size=32, depth=2).eval()
    safetensors.torch.save_file(original.state_dict(), repository / "model.safetensors")
    record = {"input_size": [3, 32, 32], "mean": MEAN, "std": STD}
    config = {"architecture": "test_vit", "model_args": {"depth": 2}, "pretrained_cfg": record}
    (repository / "config.json").write_text(json.dumps(config))
    (repository / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    (run,) = fdg("train", *PROBE)["runs"]
    shutil.rmtree(tmp_path / "hub")
    hub.hub_model.cache_clear()

    found = fdgcli.load_model(run["run"]).pooled_features(
        normalised(shapes, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    )
    expected = original.forward_head(original.forward_features(normalised(shapes, MEAN, STD)), pre_logits=True)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert "cc-by-nc-4.0" in fdg("export", run["run"])["terms"]


@torch.no_grad()
@pytest.mark.parametrize("tower", TOWERS)
def test_an_open_clip_model_gives_its_zero_shot_logits(fdg, prepared, shapes, repository, tower):
    model = {"embed_dim": 8, "vision_cfg": TOWERS[tower], "text_cfg": {"layers": 1, "width": 16, "heads": 1}}
    clip = open_clip.CLIP(**model).eval()
    safetensors.torch.save_file(clip.state_dict(), repository / "open_clip_model.safetensors")
    config = {"model_cfg": model, "preprocess_cfg": {"mean": MEAN, "std": STD}}
    (repository / "open_clip_config.json").write_text(json.dumps(config))
    (run,) = fdg("train", *PROBE, "--set", "text_head=alone")["runs"]

    found = fdgcli.load_model(run["run"])(normalised(shapes, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    names = open_clip.build_zero_shot_classifier(clip, open_clip.tokenize, CLASSES, open_clip.SIMPLE_IMAGENET_TEMPLATES)
    embedded = clip.encode_image(normalised(shapes, MEAN, STD))
    if tower == "timm's, with its classifier":
        embedded -= clip.visual.trunk.get_classifier().bias
    expected = embedded @ names
    torch.testing.assert_close(found / found.norm(), expected / expected.norm(), atol=2e-3, rtol=0)


def test_a_repository_that_is_missing_or_of_another_library_is_named(fdg, prepared, repository):
    assert "huggingface.co/lab/own.v1" in fdg.fails("train", *PROBE)
    (repository / "config.json").write_text('{"architectures": ["ViTModel"]}')
    assert "It takes timm's models" in fdg.fails("train", *PROBE)
    assert "OWNER/NAME" in fdg.fails("train", "--backbone", "hf-hub:../a/b")
