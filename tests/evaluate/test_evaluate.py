import csv
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix

from fdg_kernels.definitions import IMAGENET_MEAN, IMAGENET_STD
from fdgcli import load_model
from fdgcli.evaluate import analyses
from fdgcli.evaluate.cost import multiply_adds

from ..support import CLASSES, make_dataset, network_for


@pytest.fixture
def run(fdg, prepared):
    return fdg.train("--epochs", 3)


def test_predict_agrees_with_eval(fdg, run, shapes):
    (scores,) = fdg("eval", run["run"], "--precision", "float32")["runs"]
    answers = fdg("predict", run["run"], shapes / "sand", "--top", 9, "--precision", "float32")["predictions"]
    truths, guesses = [Path(a["path"]).parent.name for a in answers], [a["classes"][0] for a in answers]
    matrix = confusion_matrix(truths, guesses, labels=CLASSES)
    assert scores["confusion"] == matrix.tolist() and scores["target_accuracy"] == pytest.approx(
        100 * matrix.trace() / 30
    )
    assert list(scores["by_class"].values()) == pytest.approx(10 * matrix.diagonal())
    wrong = [a["probabilities"][0] for a, truth in zip(answers, truths, strict=True) if a["classes"][0] != truth]
    assert [m["confidence"] for m in scores["mistakes"]] == pytest.approx(sorted(wrong, reverse=True)[:24], abs=1e-5)
    assert sum(answers[0]["probabilities"]) == pytest.approx(1)
    assert [(part["role"], part["images"]) for part in scores["by_domain"].values()] == [
        ("source", 3),
        ("source", 3),
        ("target", 30),
    ]
    assert scores["by_domain"][scores["worst_domain"]]["accuracy"] == min(
        part["accuracy"] for part in scores["by_domain"].values()
    )


def test_predict_keeps_names_as_text_and_goes_past_a_bad_file(fdg, run, shapes):
    shutil.copy(shapes / "sand/bar/000.png", '=SUM(1,"2").png')
    Path("broken.png").write_text("no")
    assert "broken.png cannot be read" in fdg.fails(
        "predict", run["run"], "broken.png", '=SUM(1,"2").png', "-o", "out.csv", "--top", 1
    )
    header, row = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["path", "class_1", "probability_1"] and row[0] == '\'=SUM(1,"2").png' and row[1] in CLASSES


def test_other_data_matches_classes_by_name(fdg, run, shapes, tmp_path):
    (at_home,) = fdg("eval", run["run"])["runs"]
    shutil.copytree(shapes / "sand/ring", tmp_path / "other/Ring")
    shutil.copytree(shapes / "sand/bar", tmp_path / "other/ant")
    (other,) = fdg("eval", run["run"], "--data", "other")["runs"]
    assert other["by_class"] == {"ant": 0, "ring": at_home["by_class"]["ring"]} and "classes ant" in fdg.stderr
    assert (
        fdg("eval", run["run"], "--data", shapes)["runs"][0]["by_domain"]["sand"]["accuracy"]
        == at_home["target_accuracy"]
    )
    assert "No class of" in fdg.fails(
        "eval", run["run"], "--data", make_dataset(tmp_path / "none", classes="xy", count=1)
    )


def test_a_run_outlives_a_change_of_its_data_and_says_what_it_knew(fdg, run, shapes):
    (shapes / "sand/bar/000.png").unlink()
    fdg("augment", shapes)
    (scored,) = fdg("eval", run["run"])["runs"]
    assert {name: part["images"] for name, part in scored["by_domain"].items()} == {"sand": 29}
    assert "knew 54 train, 6 validation, 30 target images" in scored["notes"][-1] and "has changed" in fdg.stderr
    assert fdg("predict", run["run"], shapes / "sand/bar") and "learnt from 54 images of ink, neon" in fdg.stderr
    shutil.rmtree(shapes / "sand")
    fdg("augment", shapes)
    assert "is not in the workspace" in fdg.fails("eval", run["run"]) and "is not a run" in fdg.fails("eval", shapes)
    Path(run["run"], "result.json").write_text('{"format": 99}')
    assert "Upgrade fdg" in fdg.fails("predict", run["run"], shapes)


def test_band_filters_keep_the_waves_that_they_should():
    mean, std = (torch.tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
    slow, fast = (
        0.2 * torch.cos(2 * torch.pi * cycles * torch.arange(32) / 32).expand(1, 3, 32, 32) for cycles in (2, 12)
    )
    inputs = (0.5 + slow + fast.mT - mean) / std
    for kind, side, pixels in (
        ("low", 5, 0.5 + slow),
        ("low", 3, 0.5),
        ("high", 10, fast.mT),
        ("high", 6, 0),
        ("high", 31, slow + fast.mT),
    ):
        torch.testing.assert_close(
            analyses.keep_band(inputs, kind, side) * std + mean, pixels + torch.zeros_like(slow), atol=1e-5, rtol=0
        )


def test_the_gap_between_three_orthogonal_domains():
    features = torch.tensor([[5.0, 0, 0], [1, 0, 0], [0, 2, 0], [0, 0, 3]])
    assert analyses.mean_distance(features, np.array([0, 0, 1, 2])) == pytest.approx(100 * 2**0.5)


def test_the_spectrum_of_a_diagonal_wave():
    places = torch.arange(8)
    grid = (4 + torch.cos(2 * torch.pi * 3 * (places[:, None] + places) / 8))[None, ..., None]
    (curve,) = analyses.diagonal_log_amplitude(grid)
    assert float(curve[3] - curve[0]) == pytest.approx(np.log(0.5 / 4), abs=1e-4) and curve[[1, 2, 4]].max() < -5


@pytest.mark.parametrize(("backbone", "axes"), [("resnet18", "bchw"), ("gfnet-h-ti", "bhwc")])
def test_grad_cam_of_a_pooling_head_is_its_class_activation_map(backbone, axes):
    torch.manual_seed(0)
    network, images = network_for(backbone, "erm", 96).eval(), torch.randn(2, 3, 96, 96)
    guesses, heat = analyses.grad_cam(network, images)
    features, weights = network.backbone.forward_features(images), network.backbone.get_classifier().weight
    cam = torch.einsum(f"{axes},bc->bhw", features, weights[guesses]).relu()
    assert torch.equal(guesses, network(images).argmax(1))
    torch.testing.assert_close(heat, cam / cam.amax((1, 2), keepdim=True), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("backbone", "method"), [("gfnet-h-ti", "tail"), ("test_vit", "erm"), ("gmlp-s", "erm"), ("alexnet", "tail")]
)
def test_grad_cam_finds_a_map_in_any_backbone(backbone, method):
    torch.manual_seed(0)
    network = network_for(backbone, method, 96).eval()
    if backbone == "gmlp-s":  # timm starts its head at zero.
        torch.nn.init.normal_(network.backbone.head.weight)
    _, heat = analyses.grad_cam(network, torch.randn(4, 3, 96, 96))
    assert heat.shape[1] == heat.shape[2] > 1 and heat.max() == 1 and heat.min() < 1


@pytest.mark.parametrize(("backbone", "published"), [("resnet18", 1.82), ("resnet50", 4.13), ("gfnet-h-ti", 2.05)])
def test_flops_agree_with_the_supplement(backbone, published):
    assert multiply_adds(network_for(backbone, "erm", 224)) / 1e9 == pytest.approx(published, rel=0.03)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_keeps_names_as_text(fdg, tmp_path):
    classes = ('<script>"x', "$\\a_{$ [red]&amp;", "ring")
    fdg("augment", make_dataset(tmp_path / "odd", classes=classes), "--size", 32)
    runs = [fdg.train("--epochs", 2, "--method", method)["run"] for method in ("erm", "highpass+tail")]
    first, second = fdg("eval", *runs, "--report", "out/report.html", "--figures", "figures", "--precision", "float32")[
        "runs"
    ]
    page = Page("out/report.html")
    assert "script" not in page.tags and all(name in page.text and name in fdg.stderr for name in classes)
    assert len(page.sources) == 13 + len(first["mistakes"]) + len(second["mistakes"])
    assert all(source.startswith("data:image/") for source in page.sources)
    assert (
        len(list(Path("figures").glob("*.png"))) == 13
        and json.loads(Path("figures/eval.json").read_text())["runs"][1] == second
    )

    assert first["frequency"]["low_pass"][-1] == first["frequency"]["high_pass"][-1] == [32, first["target_accuracy"]]
    assert [len(curve) for curve in first["spectrum"].values()] == [9, 5, 3, 2] and first["spectrum"]["stage 1"][0] == [
        0,
        0,
    ]
    assert first["cost"]["parameters"] == 1792 + 3 * 36_928 + 3 * 257 and 0 < first["gap"] < 200


@pytest.mark.parametrize(("backbone", "method"), [("resnet18", "tail+aloft-e"), ("gfnet-h-ti", "tail")])
def test_onnx_runtime_matches_torch(fdg, prepared, backbone, method):
    run = fdg.train(
        "--backbone", backbone, "--method", method, "--no-pretrained", "--set", "image_size=64", "--set", "steps=2"
    )
    file = fdg("export", run["run"])["file"]
    session, model = onnxruntime.InferenceSession(file), load_model(run["run"])
    for count in (1, 3):
        images = torch.randn(count, 3, 64, 64)
        np.testing.assert_allclose(
            session.run(["logits"], {"images": images.numpy()})[0], model(images).detach(), atol=1e-4
        )
    described = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert described["classes"] == list(CLASSES) and described["preprocessing"]["resize"] == [32, 64]
    assert [512, 512] not in [list(tensor.dims) for tensor in onnx.load(file).graph.initializer]  # The query is folded.
    assert not re.search(rb"site-packages", Path(file).read_bytes())


def test_predict_and_eval_read_12_bit_files_as_augment_was_told_to(fdg, shapes):
    for path in shapes.rglob("*.png"):
        Image.fromarray(16 * np.asarray(Image.open(path).convert("L"), np.uint16)).save(path)
    fdg("augment", shapes, "--size", 32, "--bits", 12)
    run = fdg.train("--recipe", "probe", "--method", "erm", "--set", "head_penalty=1")
    answers = fdg("predict", run["run"], shapes / "ink")["predictions"]
    assert all(answer["classes"][0] == Path(answer["path"]).parent.name for answer in answers)
    assert fdg("eval", run["run"], "--data", shapes / "sand")["runs"][0]["target_accuracy"] == run["target_accuracy"]
    preprocessing = fdg("export", run["run"])["preprocessing"]
    assert preprocessing["bits"] == 12 and "255 / 4095" in preprocessing["deep_files"]


def test_what_the_terminal_leaves_out_is_where_it_says(fdg, tmp_path):
    classes = [f"kind{letter}" for letter in "abcdefghijklm"]
    fdg("augment", make_dataset(tmp_path / "many", classes=classes, count=4), "--size", 32)
    run = fdg.train("--recipe", "probe", "--method", "erm")["run"]
    (scores,) = fdg("eval", run, "--analysis", "gradcam", "--report", "page.html", "--figures", "out")["runs"]
    assert "--json and --report have every class" in fdg.stderr
    assert list(scores["class_metrics"]) == classes
    assert all(name in Page("page.html").text for name in classes)
    assert "Grad-CAM's maps are in --json, and its sheet in --figures and --report" in fdg.stderr
    assert len(scores["gradcam"]) == 6
    assert Path("out/gradcam.png").exists()
    assert "Grad-CAM" in Page("page.html").text
