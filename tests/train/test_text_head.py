import numpy as np
import open_clip
import pytest
import timm
import torch
from sklearn.linear_model import Ridge
from timm.models.vision_transformer import checkpoint_filter_fn
from torch.nn import functional

from fdgcli.errors import FdgError
from fdgcli.models.network import Network
from fdgcli.spec.settings import parse_assignments
from fdgcli.spec.workspace import Workspace
from fdgcli.train import text_head
from fdgcli.train.head import RIDGE_LOGIT, logistic_regression, ridge_classifier

from ..support import network_for, settings_for

CLIP = "vit_base_patch32_clip_quickgelu_224.openai"


def small_clip(monkeypatch):
    """Stands in for the Hub's model. Also gives its image tower in timm, and the names that were asked for."""
    torch.manual_seed(0)
    towers = {"layers": 1, "width": 64, "patch_size": 32, "image_size": 64}, {"layers": 1, "width": 16, "heads": 1}
    clip, asked = open_clip.CLIP(8, *towers, quick_gelu=True).eval(), []
    monkeypatch.setattr(open_clip, "create_model", lambda *name, **_: asked.append(name) or clip)
    monkeypatch.setattr(text_head, "_tokenizer_of", lambda *_: open_clip.tokenize)
    backbone = timm.create_model(CLIP.split(".")[0], embed_dim=64, depth=1, num_heads=1, img_size=64, num_classes=8)
    backbone.load_state_dict(checkpoint_filter_fn(clip.state_dict(), backbone))
    return clip, backbone, asked


@torch.no_grad()
@pytest.mark.parametrize(
    ("given", "templates"),
    [((), open_clip.SIMPLE_IMAGENET_TEMPLATES), ("a {0} scan of {}", [lambda name: "a {0} scan of " + name])],
)
def test_the_head_gives_open_clips_zero_shot_logits(monkeypatch, given, templates):
    clip, backbone, asked = small_clip(monkeypatch)
    settings = settings_for(backbone=CLIP, image_size=64, method="erm", normalisation="imagenet", prompts=given)
    network, images = Network(backbone, settings, ("sea_lion", "oak"), ()).eval(), torch.randn(5, 3, 64, 64)

    features = network.pooled_features(images)
    other = settings.model_copy(update={"prompts": ("another {}",)})  # What is stored for it must not be taken.
    text_head.text_weight(network, other, features, Workspace.locate())
    logits = features @ text_head.text_weight(network, settings, features, Workspace.locate()).T

    tokenizer = open_clip.get_tokenizer("ViT-B-32")
    prompts = [tokenizer([template(name) for template in templates]) for name in ("sea lion", "oak")]
    names = functional.normalize(torch.stack([clip.encode_text(each, normalize=True).mean(0) for each in prompts]))
    embedded = clip.encode_image(images)
    expected = clip.logit_scale.exp() * embedded @ names.T / embedded.norm(dim=1).mean()
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
    assert asked == 2 * [("hf-hub:timm/vit_base_patch32_clip_224.openai",)]


@pytest.mark.parametrize(
    ("classes", "prompt"), [(("elm", "oak"), "very " * 80 + "{}"), (("elm", "Oak", "oak"), "a {}")]
)
def test_names_that_the_text_tower_reads_alike_stop_a_zero_shot_head_and_not_a_fitted_one(
    monkeypatch, caplog, classes, prompt
):
    backbone, problem = small_clip(monkeypatch)[1], f"'{classes[-2]}' and 'oak' as the same words"

    def weight(kind):
        settings = settings_for(backbone=CLIP, image_size=64, method="erm", prompts=prompt, text_head=kind)
        network = Network(backbone, settings, classes, ())
        return text_head.text_weight(network, settings, torch.randn(5, 64), Workspace.locate())

    with pytest.raises(FdgError, match=problem):
        weight("alone")
    weight("prior")
    assert problem in caplog.text


@pytest.mark.parametrize("prompt", ["a photo of {} (stained)", "(H&E) image of {}", "(a) {} [b]"])
def test_a_prompt_keeps_its_brackets(prompt):
    assert settings_for(**parse_assignments([f"prompts={prompt}"])).prompts == (prompt,)


@pytest.mark.parametrize("text", ["[a {}, b {}]", "('a {}', 'b {}')", "a {},b {}"])
def test_a_list_may_stand_in_brackets(text):
    assert settings_for(**parse_assignments([f"prompts={text}"])).prompts == ("a {}", "b {}")


def test_a_prompt_without_a_place_for_the_class_is_refused():
    with pytest.raises(FdgError, match="'a kind of cell' has no"):
        settings_for(**parse_assignments(["prompts=a photo of {}, a kind of cell"]))


@pytest.mark.parametrize("weights", ["none", "tv_in1k", "sha256:0"])
def test_a_backbone_with_no_text_tower_is_refused(weights):
    settings = settings_for(backbone="resnet18", weights=weights)
    with pytest.raises(FdgError, match="has no text tower"):
        text_head.text_weight(network_for("resnet18", "erm", 32), settings, torch.zeros(1, 512), Workspace.locate())


def test_a_head_with_a_prior_is_where_the_penalised_loss_has_no_gradient():
    torch.manual_seed(0)
    features, labels, prior = 3 * torch.randn(60, 5) + 1, np.arange(60) % 3, torch.randn(3, 5)
    weight, bias = vars(logistic_regression(features, labels, np.ones(60, np.float32), 3, 20, prior)).values()
    errors = (features @ weight.T + bias).softmax(dim=1) - functional.one_hot(torch.from_numpy(labels))
    variance = features.var(dim=0, correction=0).mean()
    assert (errors.T @ features + 20 * variance * (weight - prior)).abs().max() < 0.2 < (weight - prior).abs().max()


@pytest.mark.parametrize("strength", [0, 1])
def test_the_ridge_classifier_is_scikit_learns_on_what_the_prior_leaves(strength):
    torch.manual_seed(0)
    features, labels, weights = (
        3 * torch.randn(40, 5) + 1,
        np.arange(40) % 3,
        np.linspace(0.5, 1.5, 40, dtype=np.float32),
    )
    prior = strength * torch.tensor([[1.0], [-1], [0]]) * torch.randn(5)
    variance = ((features.numpy() - np.average(features, 0, weights)) ** 2).sum(axis=1).mean()
    residuals = RIDGE_LOGIT * np.eye(3)[labels] - (features @ prior.T).numpy()
    expected = (
        Ridge(alpha=2 * variance).fit(features, residuals, weights).predict(features) + (features @ prior.T).numpy()
    )
    found = ridge_classifier(features, labels, weights, 3, 2, prior if strength else None)(features)
    np.testing.assert_allclose(found, expected, atol=1e-3)
