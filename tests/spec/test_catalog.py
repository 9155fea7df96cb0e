"""Walks the catalog, so that a new backbone, method or recipe is tested unasked."""

import copy

import pytest
import torch

from fdgcli import FdgError
from fdgcli.methods.built_in import built_in
from fdgcli.models.aloft import BandNoise
from fdgcli.spec.runs import RunSpec
from fdgcli.spec.settings import parse_assignments
from fdgcli.spec.workspace import UserConfig
from fdgcli.train.optimise import learning_rate, make_optimizer
from fdgcli.train.resolve import resolve

from ..methods.test_every_method import ALWAYS
from ..support import SINGLE_BACKBONES, network_for, settings_for

IN_NETWORK = [name for name, method in built_in().items() if method.overrides("attach")]
OTHER_TIMM_MODELS = ["test_vit", "test_convnext", "swin_tiny_patch4_window7_224"]


def check(backbone, method, size):
    torch.manual_seed(0)
    network = network_for(backbone, method, size, **ALWAYS)
    images = torch.randn(3, 3, size, size)
    for inputs in (images, torch.zeros(2, 3, size, size), images[:1], images[:2].bfloat16()):
        network.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs), torch.arange(len(inputs))).backward()
        assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    twin = copy.deepcopy(network).eval()
    with torch.no_grad():
        out = twin(images)
        assert out.shape == (3, 3) and torch.equal(twin(images), out)  # while the original is still training
        reloaded = network_for(backbone, method, size, **ALWAYS).eval()
        reloaded.load_state_dict(network.state_dict())
        assert torch.equal(reloaded(images), out)


@pytest.mark.parametrize("backbone", [*SINGLE_BACKBONES, *OTHER_TIMM_MODELS])
def test_every_backbone_with_every_slot_filled(backbone):
    check(backbone, "tail+aloft-e+efdmix+dsu", 64)


@pytest.mark.parametrize("method", ["erm", *IN_NETWORK])
@pytest.mark.parametrize("backbone", ["resnet18", "gfnet-h-ti"])
def test_every_method_in_the_network(backbone, method):
    check(backbone, method, 64)


@pytest.mark.parametrize("method", IN_NETWORK)
def test_each_method_takes_bfloat16_features_and_changes_the_output(method):
    torch.manual_seed(0)
    plain, network = network_for("digits", "erm", 64), network_for("digits", method, 64, **ALWAYS)
    plain.backbone.load_state_dict(network.backbone.state_dict())
    images = torch.randn(8, 3, 64, 64)
    assert not torch.allclose(network(images), plain(images))
    module = network.tail or network.stage_methods[0].method
    features = torch.randn(*(4, 9, 64) if network.tail else (4, 64, 7, 7)).bfloat16().requires_grad_()
    module(features).sum().backward()
    assert features.grad.isfinite().all()


def test_aloft_sits_in_every_filter_of_its_stages():
    stages = network_for("gfnet-h-ti", "aloft-s", 32, aloft__stages=[1, 3]).backbone.blocks
    noises = [[module for module in stage.modules() if isinstance(module, BandNoise)] for stage in stages]
    assert [len(own) for own in noises] == [3, 0, 10, 0] and noises[0][0].strength == 0.9


def test_on_a_vit_the_head_gets_the_mean_of_the_tails_patches():
    network, images = network_for("test_vit", "tail", 64).eval(), torch.randn(2, 3, 64, 64)
    patches = network.backbone.forward_features(images)[:, 1:]
    torch.testing.assert_close(network(images), network.backbone.head(network.tail(patches).mean(1)))


@pytest.mark.parametrize(
    ("dataset", "choices", "expected"),
    [
        ("pacs", {}, {"weights": "tv_in1k", "optimizer": "sgd", "lr": 1e-3, "epochs": 50, "method": "highpass+tail"}),
        ("office-home", {}, {"epochs": 30, "weight_decay": 5e-4, "image_size": 224}),
        ("digits-dg", {}, {"backbone": "digits", "lr": 0.05, "step_epochs": 20, "flip": False, "image_size": 32}),
        ("digits-dg", {"backbone": "gfnet-h-ti"}, {"flip": False, "image_size": 224}),
        ("pacs", {"backbone": "gfnet_h_ti"}, {"optimizer": "adamw", "lr": 6.25e-5, "epochs": 30, "clip_norm": 1}),
        ("pacs", {"backbone": "mixer-b", "batch_size": "128"}, {"lr": 1.25e-4}),
        ("pacs", {"backbone": "gfnet-h-ti", "batch_size": 8, "lr": 0.01}, {"lr": 0.01}),
        ("pacs", parse_assignments(["lr_per_512=5e-4"]), {"lr": 6.25e-5}),
        ("pacs", {"backbone": "siglip2"}, {"normalisation": "backbone", "weights": "v2_webli"}),
        ("digits", {"backbone": "resnet50"}, {"image_size": 224}),
        ("pacs", {"recipe": "quick"}, {"flip": True, "jitter": 0.4, "greyscale": 0.1, "check_distortions": []}),
        ("fruit", {"recipe": "probe-then-tune"}, {"check_distortions": ["flip", "jitter", "greyscale"]}),
        ("fruit", {}, {"check_distortions": ["flip", "jitter"], "lr": 1e-3}),
        ("fruit", {"recipe": "cnn"}, {"flip": True, "jitter": 0.4, "check_distortions": []}),
        ("fruit", {"recipe": "quick", "flip": True}, {"flip": True, "check_distortions": ["jitter", "greyscale"]}),
        ("pacs", {"backbone": "resnet50.a2_in1k"}, {"backbone": "resnet50", "weights": "a2_in1k"}),
        (
            "domainnet",
            {"recipe": "domainbed"},
            {"optimizer": "adam", "lr": 5e-5, "steps": 5001, "validate_every": 1000},
        ),
        ("pacs", {"recipe": "domainbed", "backbone": "gfnet-h-s", "epochs": 2}, {"lr": 5e-4, "steps": 0}),
        ("vlcs", {"method": "swad"}, {"swad.every": 50, "swad.tolerance": 1.2}),
        ("pacs", {"method": "efdmix"}, {"efdmix.stages": [1, 2, 3]}),
        (
            "pacs",
            parse_assignments(["highpass.levels=3,1", "tail.l1=false"]),
            {"highpass.levels": [1, 3], "tail.l1": False},
        ),
    ],
)
def test_recipes(dataset, choices, expected):
    assert resolve(dataset, choices, UserConfig())[1].in_effect().items() >= expected.items()


def test_flags_win_over_the_users_defaults_which_win_over_recipes():
    recipes = {"mine": {"extends": "quick", "epochs": 7, "tail": {"size": 8}, "when": {"pacs": {"jitter": 0.1}}}}
    config = UserConfig(defaults={"recipe": "mine", "lr": 0.5, "epochs": 9}, recipes=recipes)
    recipe, settings = resolve("pacs", {"lr": 0.25}, config)
    assert (recipe, settings.lr, settings.epochs, settings.options["tail"]["size"], settings.jitter) == (
        "mine",
        0.25,
        9,
        8,
        0.1,
    )
    with pytest.raises(FdgError, match="circle"):
        resolve("pacs", {"recipe": "a"}, UserConfig(recipes={"a": {"extends": "b"}, "b": {"extends": "a"}}))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "highpas+tail"], "Did you mean 'highpass'"),
        (["--method", "tail+self-attention"], "Choose one"),
        (["--backbone", "gfnet-h-tii"], "Did you mean 'gfnet-h-ti'"),
        (["--recipe", "quik"], "Did you mean 'quick'"),
        (["--target", "snad"], "Did you mean 'sand'"),
        (["--set", "tail.sise=3"], "Did you mean 'tail.size'"),
        (["--set", "optimizer=adamv"], "Did you mean 'adam"),
        (["--set", "gaussian.size=8"], "is even"),
        (["--set", "tail.size"], "KEY=VALUE"),
        (["--lr", "nan"], "finite"),
        (["--target", "ink,neon,sand"], "No source domain"),
        (["--backbone", "alexnet", "--no-pretrained", "--set", "image_size=16"], "gives no feature map"),
        (["--no-pretrained", "--method", "erm", "--batch-size", 1, "--set", "image_size=32"], "Raise --batch-size"),
        (["--device", "tpu"], "Unknown device"),
        (["shape"], "Did you mean 'shapes'"),
    ],
)
def test_mistakes_get_a_short_message(fdg, prepared, flags, message):
    assert message in fdg.fails("train", *flags)


def test_schedules():
    def rates(steps, per_epoch, total, **choices):
        return [learning_rate(settings_for(**choices), step, per_epoch, total) for step in steps]

    assert rates([0, 399, 400], 10, 500) == pytest.approx([1e-3, 1e-3, 1e-4])
    assert rates([199, 200, 400], 10, 500, backbone="digits") == pytest.approx([0.05, 5e-3, 5e-4])
    assert rates([0, 5000, 17_500, 29_999], 1000, 30_000, recipe="mlp") == pytest.approx(
        [1e-6, 6.25e-5, 3.625e-5, 1e-5], rel=0.02
    )
    assert rates([80, 540], 100, 1000, recipe="demo", lr=5e-4) == pytest.approx([5e-4, 2.5e-4])


def test_adamw_spares_biases_norms_and_the_position_embedding():
    network = network_for("gfnet-h-ti", "tail", 32)
    decayed, spared = make_optimizer(network, {}, settings_for(recipe="mlp")).param_groups
    names = {name for name, parameter in network.named_parameters() if any(parameter is p for p in spared["params"])}
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.05, 0)
    assert {"backbone.pos_embed", "backbone.norm.weight", "backbone.head.bias"} <= names
    assert not any("complex_weight" in name or "fc1.weight" in name for name in names)


def test_identity_follows_what_a_run_learns():
    def identity(dataset="a", fingerprint="f", ranks=1, **choices):
        return RunSpec(
            dataset=dataset, recipe="", fingerprint=fingerprint, ranks=ranks, settings=settings_for(**choices)
        ).identity

    assert identity() == identity("b", method="tail+highpass", gaussian__size=7, tail__size=64)
    assert (
        len({identity(), identity(fingerprint="g"), identity(ranks=2), identity(seed=1), identity(tail__size=8)}) == 5
    )
