import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fdgcli import load_model
from fdgcli.evaluate.classify import predict_images
from fdgcli.evaluate.close_calls import EVERY_CLOSE_CALL, redo_close_calls
from fdgcli.evaluate.export import export_run
from fdgcli.models import int8
from fdgcli.models.lean_blocks import merge_patches, reads_class_token_alone
from fdgcli.models.shortcuts import INT8, SHORTCUTS, ShortcutScore, for_inference

from ..support import network_for

needs_int8 = pytest.mark.skipif(not int8.has_int8_kernel(torch.device("cpu")), reason="needs an x86 processor")
PROBE = ("--recipe", "probe", "--method", "erm")
VIT = ("--backbone", "test_vit", "--no-pretrained", "--set", "image_size=64", *PROBE, "--set", "head_penalty=0.1")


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
    exact, rough = (
        [(answer["classes"][0], answer["abstained"]) for answer in outcome["predictions"]]
        for outcome in (predict_images("last", "parts/sand", accuracy=50, precision=p) for p in ("float32", "bfloat16"))
    )
    assert rough == exact and len({name for name, _ in exact}) == 2


@given(st.integers(0, 99), st.sampled_from([0.001, 0.03, 3]))
def test_close_calls_are_redone_however_large_the_error_and_clear_ones_are_not(seed, error):
    torch.manual_seed(seed)
    exact = [3 * torch.randn(300, 4), torch.rand(300)]
    rough = [exact[0] + error * torch.randn(300, 4), exact[1] + error / 10 * torch.randn(300)]
    rough[0][7] = torch.nan  # as when float16 overflows

    def decisions(logits, novelty):
        return torch.stack([logits.argmax(1), logits.softmax(1).amax(1) < 0.8, novelty > 0.5])

    redone = redo_close_calls(rough, lambda rows: [part[rows] for part in exact], EVERY_CLOSE_CALL, 0.8, 0.5)
    assert torch.equal(decisions(*rough), decisions(*exact)) and (redone < 150 or error > 0.001)


@pytest.mark.parametrize("backbone", ["test_vit", "vit_tiny_patch16_224"])
def test_the_class_token_alone_changes_no_result(backbone):
    network, images = network_for(backbone, "erm", 32).eval(), torch.randn(2, 3, 32, 32)
    lean = for_inference(network)
    assert lean.last_map(images).shape[1] == 1 < network.last_map(images).shape[1]
    torch.testing.assert_close(lean.pooled_features(images), network.pooled_features(images))


@pytest.mark.parametrize(("backbone", "method"), [("test_vit", "tail"), ("test_vit3", "erm"), ("digits", "erm")])
def test_a_network_that_needs_its_patches_is_left_as_it_is(backbone, method):
    network = network_for(backbone, method, 32)
    assert not reads_class_token_alone(network) and for_inference(network) is network


@needs_int8
@pytest.mark.parametrize("one_sided", [False, True])
def test_an_int8_layer_is_near_the_exact_one_for_every_token_whatever_its_batch(one_sided):
    torch.manual_seed(0)
    layer, tokens = torch.nn.Linear(96, 40, bias=False), torch.randn(3, 7, 96) * torch.logspace(-2, 3, 7)[:, None]
    tokens = torch.nn.functional.gelu(tokens) if one_sided else tokens
    tokens[0, 0], layer.weight.data[0] = 5, 0.1  # The largest products, which must not overflow.
    rounded = int8.Int8Linear(layer.weight, torch.zeros(40), one_sided=one_sided)
    assert ((rounded(tokens) - layer(tokens)).norm(dim=2) < 0.025 * layer(tokens).norm(dim=2)).all()
    assert torch.equal(rounded(tokens)[1:2], rounded(tokens[1:2])) and not rounded(0 * tokens).any()


def test_merging_keeps_the_sum_of_the_patches_and_joins_those_that_are_alike():
    tokens, keys = torch.randn(1, 4, 5), torch.tensor([[[1.0, 1], [1, 0], [0, 1], [0.1, 1]]])
    sizes, importance = torch.tensor([[[1.0], [1], [1], [3]]]), torch.tensor([[0, 0.5, 0.3, 0.2]])
    merged, merged_sizes = merge_patches(tokens, sizes, keys, importance, prefix_tokens=1)
    torch.testing.assert_close(merged[0], torch.stack([*tokens[0, :2], (tokens[0, 2] + 3 * tokens[0, 3]) / 4]))
    assert merged_sizes.flatten().tolist() == [1, 1, 4]


def test_a_shortcut_fails_by_its_accuracy_or_by_confident_answers_that_it_changes():
    exact, truths = torch.tensor([[9.0, 0]]).repeat(400, 1), np.zeros(400, np.int64)

    def passes(changed):
        return ShortcutScore.of(INT8, exact, torch.cat([exact[:changed].flip(1), exact[changed:]]), truths).passes

    assert passes(2) and not passes(3)
    truths[:3] = 1  # By luck, the changed answers are now the right ones.
    assert not passes(3)


@needs_int8
def test_int8_is_checked_once_and_the_onnx_file_computes_the_same(fdg, prepared, shapes):
    run = fdg.train(*VIT)["run"]
    predicted = fdg("predict", run, shapes, "--precision", "int8")
    assert predicted["precision"] == "int8" and predicted["shortcut"] in SHORTCUTS and "Checking int8" in fdg.stderr
    assert predicted["shortcut_scores"][-1]["images"] == 60  # The target takes no part.
    shutil.rmtree(prepared)
    exported = export_run(run, precision="int8")
    assert exported["shortcut"] == predicted["shortcut"]
    assert Path(exported["file"]).stat().st_size < 0.75 * Path(run, "model.safetensors").stat().st_size
    session, images = onnxruntime.InferenceSession(exported["file"]), torch.randn(5, 3, 64, 64)
    (logits,) = session.run(["logits"], {"images": images.numpy()})
    with torch.no_grad():
        exact, expected = load_model(run)(images), for_inference(load_model(run), exported["shortcut"])(images)
    assert np.median(np.abs(logits - expected.numpy())) < 0.5 * (exact - expected).abs().median()


@needs_int8
def test_int8_that_loses_accuracy_or_cannot_be_checked_is_not_used(fdg, prepared, shapes, monkeypatch):
    run = fdg.train(*VIT)["run"]
    exact = fdg("predict", run, shapes)["predictions"]
    monkeypatch.setattr(int8, "_LARGEST_WEIGHT", 0.4)  # Every weight is rounded to zero.
    rough = fdg("predict", run, shapes, "--precision", "int8")
    assert rough["precision"] == "float32" and rough["predictions"] == exact and "No form of int8" in fdg.stderr
    assert [score["shortcut"] for score in rough["shortcut_scores"]] == list(SHORTCUTS)
    Path(run, "cache/shortcuts-1").write_text("damaged")
    shutil.rmtree(prepared)
    assert fdg("predict", run, shapes, "--precision", "int8")["shortcut"] is None and "cannot be checked" in fdg.stderr
