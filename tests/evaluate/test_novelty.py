import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from fdgcli.augment.decoders import CpuDecoder
from fdgcli.evaluate.calibration import Calibration, Cut
from fdgcli.evaluate.classify import predict_images
from fdgcli.evaluate.export import export_run
from fdgcli.evaluate.novelty import FAR, ClassStatistics
from fdgcli.models.embed import to_inputs
from fdgcli.spec.runs import RunFolder

WIDTH = 48


def draw(classes, domain, count=60, seed=0):
    """Features that are the sum of a common part, a class's, a domain's and noise."""
    parts = np.random.default_rng(0).normal(size=(20, WIDTH))
    labels = np.repeat(classes, count)
    noise = np.random.default_rng([seed, domain]).normal(size=(len(labels), WIDTH))
    features = 3 * parts[0] + parts[1 + labels] + 0.8 * parts[10 + domain] + 0.8 * noise
    return torch.from_numpy(features).float(), labels, np.full(len(labels), domain)


@pytest.fixture(scope="module")
def sources():
    features, labels, domains = zip(*(draw(range(5), domain) for domain in range(3)), strict=True)
    return torch.cat(features), np.concatenate(labels), np.concatenate(domains)


def test_novelty_is_the_angle_under_the_shrunk_covariance(sources):
    features, labels, _ = sources
    unit = (features / features.norm(dim=1, keepdim=True)).double().numpy()
    means = np.stack([unit[labels == label].mean(0) for label in range(5)])
    covariance = np.cov((unit - means[labels]).T, bias=True)
    precision = np.linalg.inv(covariance + np.eye(WIDTH) * covariance.trace() / WIDTH)
    images, classes = unit - means.mean(0), means - means.mean(0)
    lengths = [np.sqrt(np.einsum("ij,jk,ik->i", points, precision, points)) for points in (images, classes)]
    expected = 1 - (images @ precision @ classes.T / np.outer(*lengths)).max(1)
    np.testing.assert_allclose(ClassStatistics.fit(*sources).novelty(features), expected, atol=1e-4)


def test_at_a_new_site_an_unknown_class_is_rejected_and_the_others_are_kept(sources):
    statistics = ClassStatistics.from_bytes(ClassStatistics.fit(*sources).to_bytes())
    known, unknown = (torch.cat([draw(classes, site)[0] for site in (3, 4, 5)]) for classes in (range(5), [6, 7]))
    assert (statistics.novelty(known) <= statistics.threshold).float().mean() > 0.75
    assert (statistics.novelty(unknown) > statistics.threshold).float().mean() > 0.9


@pytest.mark.parametrize(("classes", "count"), [(range(5), 60), ([2], 10)])
def test_a_site_is_far_whatever_its_classes_until_the_run_is_adapted(sources, classes, count):
    statistics, site = ClassStatistics.fit(*sources), draw(classes, 4, count)[0]
    assert statistics.drift(site) > FAR > statistics.drift(draw(classes, 1, count, seed=1)[0])
    assert statistics.at_site(site).drift(draw(classes, 4, count, seed=1)[0]) < FAR


@pytest.mark.parametrize(
    ("labels", "domains"), [([0, 1], [0, 0]), ([0, 0, 1, 1], [0, 0, 1, 1]), ([0, 0, 0], [0, 1, 2]), ([0], [0])]
)
def test_too_few_images_classes_or_domains_still_give_numbers(labels, domains):
    features = draw([0], 0, len(labels))[0]
    statistics = ClassStatistics.fit(features, np.array(labels), np.array(domains))
    assert statistics.novelty(features).isfinite().all() and statistics.threshold.isfinite()


def test_predict_and_the_onnx_file_reject_the_same_images(fdg, prepared, shapes, tmp_path):
    run = fdg.train("--recipe", "probe", "--method", "erm", "--set", "head_penalty=1")["run"]
    (noise := tmp_path / "new site").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)):
        Image.fromarray(pixels).save(noise / f"{number}.png")
    assert fdg("predict", run, noise)["far_from_sources"]
    assert len(fdg(*shlex.split(fdg.stderr.partition("run: fdg ")[2].splitlines()[0]))["asked"]) == 12
    assert fdg("predict", run, shapes / "ink")["far_from_sources"] is False and "fdg adapt" not in fdg.stderr

    exported = export_run("last", accuracy=50)
    predicted = predict_images("last", [shapes / "ink", noise], accuracy=50, precision="float32")
    shutil.rmtree(prepared)  # What was measured stays with the run.
    assert predict_images(run, noise)["far_from_sources"]
    answers, session = predicted["predictions"], onnxruntime.InferenceSession(exported["file"])
    inputs = to_inputs(CpuDecoder(32, 1)([Path(answer["path"]) for answer in answers]).images, 32, torch.device("cpu"))
    (novelty,) = session.run(["novelty"], {"images": inputs.contiguous().numpy()})
    np.testing.assert_allclose(novelty, [answer["novelty"] for answer in answers], atol=2e-3)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["novelty_threshold"] == predicted["novelty_threshold"] and "weights" in metadata["terms"]
    assert all(answer["abstained"] for answer in answers if answer["novelty"] > metadata["novelty_threshold"])


def test_damaged_statistics_are_refused(fdg, prepared, shapes, sources):
    run = RunFolder(Path(fdg.train("--recipe", "probe", "--method", "erm")["run"]))
    cuts = (Cut(threshold=0.3, coverage=100, accuracy=99),)
    Calibration(temperature=1, cuts=cuts, held_out="sites").write(run, ClassStatistics.fit(*sources))
    (run.path / "class_statistics.safetensors").write_bytes(b"")
    assert "is missing or damaged" in fdg.fails("predict", run.path, shapes, "--abstain")


def test_adapting_to_a_site_does_not_make_its_unknown_classes_known(sources):
    statistics, site = ClassStatistics.fit(*sources), draw([0, 1, 6, 7], 4)[0]
    adapted = statistics.at_site(site)
    assert torch.equal(adapted.novelty(site) > adapted.threshold, statistics.novelty(site) > statistics.threshold)
