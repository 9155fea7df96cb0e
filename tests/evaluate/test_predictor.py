"""`Predictor` and the exported file give the answers of `predict`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from fdgcli import FdgError, Predictor, export_run, load_model
from fdgcli.evaluate import export
from fdgcli.evaluate.export_check import Agreement

from .test_precision import PROBE, VIT

RULE = {"accuracy": 50, "positive": "ring", "sensitivity": 50}
FLAGS = [word for name, value in RULE.items() for word in (f"--{name}", value)]


@pytest.fixture
def run(fdg, prepared):
    return fdg.train(*VIT)["run"]


@pytest.fixture
def files(shapes, tmp_path):
    """Larger and smaller than the network's images, wide and tall."""
    sizes = [(200, 90), (21, 27), (32, 32), (70, 301), (64, 16), (3, 90)]
    (folder := tmp_path / "site").mkdir()
    for number, path in enumerate(sorted(shapes.glob("*/*/00[01].png"))):
        Image.open(path).resize(sizes[number % len(sizes)]).save(folder / f"{number:02}.png")
    return sorted(folder.iterdir())


def column(answers, key):
    return [answer[key] for answer in answers]


@pytest.mark.parametrize("form", [str, Path, Path.read_bytes, Image.open, lambda path: np.array(Image.open(path))])
def test_every_form_of_an_image_gets_the_answer_of_predict(fdg, run, files, form):
    expected = fdg("predict", run, *files, *FLAGS, "--precision", "float32")["predictions"]
    found = Predictor(run, "float32", **RULE)(form(file) for file in files)
    for key in ("classes", "abstained", "flagged", "error"):
        assert column(found, key) == column(expected, key)
    np.testing.assert_allclose(column(found, "probabilities"), column(expected, "probabilities"), atol=1e-5)
    assert column(found, "path") == (column(expected, "path") if form in (str, Path) else [None] * len(files))


def test_an_image_is_flagged_by_its_probability_of_the_positive_class(fdg, run, files):
    outcome = fdg("predict", run, *files, *FLAGS, "--output", "out.csv")
    of_ring = [answer["probabilities"][answer["classes"].index("ring")] for answer in outcome["predictions"]]
    flags = [probability >= outcome["operating_point"]["threshold"] for probability in of_ring]
    assert 0 < sum(flags) < len(flags)
    assert column(outcome["predictions"], "flagged") == flags
    ends = [line.rsplit(",", 1)[1] for line in Path("out.csv").read_text().splitlines()]
    assert ends == ["flagged", *map(json.dumps, flags)]


def test_threads_share_a_predictor_in_any_of_torchs_modes(run, files):
    predictor = Predictor(run, "bfloat16", **RULE)
    expected = [predictor([file]) for file in files]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(torch.inference_mode()(lambda file: predictor([file])), files * 3)) == expected * 3


def test_what_cannot_be_read_stops_nothing_and_does_not_pass(run, files):
    broken, whole, missing = Predictor(run, **RULE)([b"no image", files[0], "missing.png"])
    assert "not an image" in broken["error"]
    assert (broken["classes"], broken["abstained"], broken["flagged"]) == ([], True, True)
    assert whole["error"] is None
    assert "missing" in missing["error"]


def test_what_is_no_list_of_images_is_refused(run):
    predictor, pixels = Predictor(run), np.zeros((9, 9, 3), np.uint8)
    for given, reason in (
        ("photo.jpg", "list of images"),
        (pixels, "list of images"),
        ([pixels / 255], "float64"),
        ([pixels.transpose(2, 0, 1)], "channels last"),
        ([torch.zeros(3, 9, 9)], "Tensor"),
    ):
        with pytest.raises(FdgError, match=reason):
            predictor(given)
    assert predictor([]) == []
    assert len(predictor(np.stack([pixels, pixels]))) == 2


def test_drift_grows_with_the_change_and_the_odd_image_comes_first(fdg, prepared, shapes, tmp_path):
    run = fdg.train(*PROBE)["run"]
    site = shutil.copytree(shapes / "ink", tmp_path / "later")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(site / "odd.png")
    usual = fdg("predict", run, site)
    assert usual["most_unusual"][0]["path"] == str(site / "odd.png")
    assert f"Drift: {usual['drift']:.2f}" in fdg.stderr
    for file in site.rglob("*.png"):
        Image.open(file).point(lambda level: level // 3).save(file)
    assert fdg("predict", run, site)["drift"] > usual["drift"] + 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("network", "storing"), [(VIT, ()), (PROBE, ("--pad",))])
def test_the_file_for_pixels_gives_the_decisions_of_predict_at_any_size(fdg, shapes, files, network, storing):
    fdg("augment", shapes, "--size", 32, "--levels", 0, *storing)
    run = fdg.train(*network)["run"]
    exported = fdg("export", run, "--input", "pixels", *FLAGS)
    assert exported["check"]["largest_difference"] < 0.02
    session = onnxruntime.InferenceSession(exported["file"])
    for file, answer in zip(files, fdg("predict", run, *files, *FLAGS)["predictions"], strict=True):
        batch = np.stack([np.array(Image.open(file))] * 3)
        found = dict(zip(exported["outputs"], session.run(None, {"pixels": batch}), strict=True))
        order = [exported["classes"].index(name) for name in answer["classes"]]
        np.testing.assert_allclose(found["probabilities"][2, order], answer["probabilities"], atol=0.02)
        assert (found["abstained"][2], found["flagged"][2]) == (answer["abstained"], answer["flagged"])


@pytest.mark.slow
def test_a_file_that_differs_from_predict_is_not_written(run, monkeypatch):
    monkeypatch.setattr("fdgcli.evaluate.onnx_graph.IMAGENET_MEAN", (0, 0, 0))
    with pytest.raises(FdgError, match="differs from predict"):
        export_run(run, "model.onnx", input="pixels")
    assert not Path("model.onnx").exists()


@pytest.mark.slow
def test_export_says_what_the_file_lacks_and_how_to_get_it(fdg, prepared):
    run = fdg.train(*PROBE)["run"]
    exported = fdg("export", run)
    assert (exported["threshold"], exported["outputs"]) == (None, ["logits", "novelty"])
    assert "no threshold" in fdg.stderr
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(exported["file"]).metadata_props}
    assert "window" in metadata["preprocessing"]["dicom"]
    assert fdg("export", run, "--accuracy", 50)["threshold"] is not None
    shutil.rmtree(prepared)
    assert fdg("export", run)["check"] is None
    assert "cannot be checked" in fdg.stderr


@pytest.mark.slow
def test_int8_makes_a_smaller_file_only_if_it_keeps_the_accuracy(run, monkeypatch):
    exported = export_run(run, precision="int8")
    assert exported["precision"] == "int8"
    assert exported["shortcut_scores"][0]["images"] == 60  # The target takes no part.
    assert Path(exported["file"]).stat().st_size < 0.6 * Path(run, "model.safetensors").stat().st_size
    images = torch.randn(5, 3, 64, 64)
    (logits,) = onnxruntime.InferenceSession(exported["file"]).run(["logits"], {"images": images.numpy()})
    exact = load_model(run)(images).detach().numpy()
    assert np.linalg.norm(logits - exact) < 0.1 * np.linalg.norm(exact)

    def with_no_weights(model):
        rounded = rounding(model)
        for tensor in rounded.graph.initializer:
            if tensor.data_type == onnx.TensorProto.INT8:
                tensor.raw_data = bytes(len(tensor.raw_data))
        return rounded

    rounding = export.with_int8_weights
    monkeypatch.setattr(export, "with_int8_weights", with_no_weights)
    assert export_run(run, precision="int8")["precision"] == "float32"


def test_changed_answers_count_as_a_loss_even_where_luck_makes_them_right():
    exact, truths = np.tile([0.99, 0.01], (200, 1)), np.zeros(200, np.int64)
    changed = np.concatenate([exact[:2, ::-1], exact[2:]])
    assert Agreement.of(exact, changed, truths).points_lost == 1
    truths[:2] = 1
    assert Agreement.of(exact, changed, truths).points_lost == 0.98
