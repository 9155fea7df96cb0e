"""No score counts what a run has seen, or else it says so."""

import json
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import xxhash
from PIL import Image

from fdgcli import FdgError
from fdgcli.augment.decoders import CpuDecoder
from fdgcli.data.manifest import TRAIN, VALIDATION
from fdgcli.data.shards import Shards
from fdgcli.data.signatures import SIGNATURE_LENGTH
from fdgcli.evaluate.calibration import Calibration, Cut, Expectation
from fdgcli.files import seal_of, write_json
from fdgcli.report import figures
from fdgcli.report.evaluation import evaluate_runs
from fdgcli.spec.runs import RunFolder
from fdgcli.train.lineage import Seen

from ..support import make_dataset

PROBE = ("--recipe", "probe", "--method", "erm", "--set", "head_penalty=1")


@pytest.fixture
def run(fdg, prepared):
    return RunFolder(Path(fdg.train(*PROBE)["run"]))


def rewrite(run, spec=None, **result):
    """Makes it the run that another command, or an earlier release, would have stored."""
    changed = run.result().model_copy(update=result)
    write_json(run.settings_file, run.spec().model_copy(update=spec or {}).model_dump(mode="json"))
    run.finish(changed)


def paths_of(prepared, role):
    shards = Shards(prepared)
    return [path for path, found in zip(shards.paths, shards.roles, strict=True) if found == role and "ink" in path]


def scores(run, **options):
    return evaluate_runs(run.path, **options)["runs"][0]


def test_other_data_is_scored_without_its_copies_of_training_images(run, shapes, prepared, tmp_path):
    test = shutil.copytree(shapes / "sand", tmp_path / "test")
    exact, resized = paths_of(prepared, TRAIN)[:2]
    shutil.copy(shapes / exact, test / "bar/exact.png")
    Image.open(shapes / resized).resize((80, 80), Image.Resampling.BICUBIC).save(test / "ring/resized.png")
    shutil.copy(shapes / paths_of(prepared, VALIDATION)[0], test / "bar/validated.png")
    found = scores(run, data=test)
    assert found["confusion"] == scores(run)["confusion"] and found["caveat"] is None
    assert "2 of the 33 images are copies" in found["notes"][-2] and f"exact.png = {exact}" in found["notes"][-2]
    assert "1 of the 31 images" in found["notes"][-1]

    shutil.rmtree(prepared)
    assert "exact.png" in " ".join(scores(run, data=test)["notes"])  # The run's own record of its images still tells.


def test_a_runs_record_holds_every_image_of_a_set_as_large_as_pacs():
    signatures = np.random.default_rng(0).normal(size=(10_000, SIGNATURE_LENGTH)).astype(np.float16)
    seen = Seen().plus(signatures)
    assert {row.tobytes() for row in seen.signatures} == {row.tobytes() for row in signatures}
    assert seen.stands_for.max() == 1


def test_a_folder_of_seen_images_alone_gives_no_clean_score(run, shapes, prepared, tmp_path):
    for role, folder in ((TRAIN, "trained"), (VALIDATION, "validated")):
        for path in paths_of(prepared, role):
            (tmp_path / folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(shapes / path, tmp_path / folder / path)
    with pytest.raises(FdgError, match=r"27 of the 27 images are copies.*nothing is left"):
        scores(run, data="trained")
    assert scores(run, data="validated")["caveat"] == "on its own validation images"


def test_a_stored_score_that_counted_copies_is_corrected_aloud(run):
    counts = run.result().counts | {"target": {"sand": 34}}
    rewrite(run, counts=counts, target_accuracy=99.0)
    assert "recorded a target accuracy of 99.00% on 34 images" in scores(run)["notes"][-1]


@pytest.mark.parametrize("stored", [{"seen_targets": ("sand",)}, {"format": 1, "earlier_sources": ("sand",)}])
def test_a_target_that_an_earlier_run_saw_is_marked_and_ranked_last(fdg, run, stored):
    clean = fdg.train(*PROBE, "--set", "head_penalty=1e9")["run"]
    rewrite(run, **stored)
    seen, other = fdg("eval", run.path, clean, "--report", "r.html", "--analysis", "none")["runs"]
    assert seen["by_domain"]["sand"]["role"] == "seen" and seen["seen_targets"] == ["sand"] and not other["caveat"]
    assert "(an earlier run trained on sand)" in fdg.stderr and "(seen)" in fdg.stderr
    page = Path("r.html").read_text()
    assert f"<h1>{other['label']}</h1>" in page and "(an earlier run trained on sand)" in page


def test_what_an_earlier_run_trained_on_is_left_out_of_other_data(fdg, prepared, shapes):
    earlier = fdg("train", "--backbone", "digits", *PROBE, "--target", "ink")["runs"][0]["run"]
    later = RunFolder(Path(fdg.train(*PROBE, "--weights", earlier)["run"]))
    found = scores(later, data=shapes / "sand")
    assert np.sum(found["confusion"]) == 3 and "27 of the 30 images are copies" in found["notes"][-1]


def test_an_adapted_run_is_marked_and_not_scored_on_the_images_that_were_labelled(fdg, run, shapes):
    labelled = CpuDecoder(32, 1)(sorted((shapes / "sand/bar").iterdir())[:4]).images
    checksums = [xxhash.xxh3_64_intdigest(image.tobytes()) for image in labelled]
    rewrite(run, {"adaptation": {"labelled_checksums": checksums}}, seen_targets=("sand",))
    for data in ((), ("--data", shapes / "sand")):
        (found,) = fdg("eval", run.path, *data)["runs"]
        assert found["adapted"] and "(adapted to a site)" in fdg.stderr
        assert found["by_domain"]["sand"] | {"accuracy": 0} == {"role": "adapted", "images": 26, "accuracy": 0}


def test_the_report_opens_with_what_to_expect_and_an_old_calibration_opens(fdg, run):
    old = {"temperature": 2.0, "cuts": [{"threshold": 0.3, "coverage": 100.0, "accuracy": 71.25}], "held_out": "sites"}
    write_json(run.calibration_file, old | {"checksum": seal_of(old)})
    assert "the sites" in scores(run)["expected"]
    assert scores(run)["temperature"] == 2

    expectation = Expectation(accuracy=61.7, low=40, high=80, where="at <b>", basis="So.", by_domain={"ink": 55.5})
    cuts = (Cut(threshold=0.3, coverage=100, accuracy=70),)
    Calibration(temperature=1, cuts=cuts, held_out="sites", expectation=expectation).write(run)
    found = scores(run, report="r.html", analysis="none")
    opening = Path("r.html").read_text().partition("</h1>")[2].partition("</p>")[0]
    assert "Expect 61.7% at &lt;b&gt;, between 40% and 80%" in opening and "ink 55.5%" in opening
    assert json.loads(json.dumps(found))["expectation"]["low"] == 40


def test_eval_reads_other_data_as_it_is_told(fdg, run, shapes, tmp_path):
    rows = [f"{path},{path.parent.name},x" for path in sorted(shapes.glob("sand/*/*"))]
    (tmp_path / "t.csv").write_text("\n".join(["path,dx,label", *rows]))
    (found,) = fdg("eval", "last", "--data", "t.csv", "--columns", "label=dx")["runs"]
    assert found["confusion"] == scores(run)["confusion"]


@pytest.mark.parametrize("ending", ["png", "svg"])
def test_no_figure_crashes_on_an_odd_name(ending):
    name = "caf\udce9 \x00\x1b $\\frac_{$"
    picture = np.zeros((4, 4, 3), np.uint8)
    for figure in (
        figures.line_chart({name: {name: [(0, 1)]}}, name, name),
        figures.bar_chart({name: {name: 1}}),
        figures.confusion_chart(name, [[1]], [name]),
        figures.picture_sheet({name: [picture]}, [name]),
    ):
        encoded = figures.encode(figure, ending)
        assert rb"caf\udce9" in encoded if ending == "svg" else encoded


@pytest.mark.parametrize(
    ("pattern", "given"),
    [
        ("ink/{label}/{n}.png", "ink"),
        ("INK/{label}/{n}.png", ""),
        ("ink/test/{label}/{n}.png", "ink/test"),
        ("ink/march/{label}/{n}.png", ""),
    ],
)
def test_new_images_of_a_source_domain_are_marked(run, tmp_path, pattern, given):
    more = make_dataset(tmp_path / "more", domains=["ink"], seed=1, pattern=pattern)
    found = scores(run, data=more / given)
    assert [part["role"] for part in found["by_domain"].values()] == ["seen"]
    assert "it learnt from other images of" in found["caveat"]


def test_a_new_domain_beside_a_source_domain_stays_clean(run, tmp_path):
    found = scores(run, data=make_dataset(tmp_path / "more", domains=["neon", "new"], seed=1))
    assert {name: part["role"] for name, part in found["by_domain"].items()} == {"neon": "seen", "new": "data"}
    assert scores(run, data=tmp_path / "more/new")["caveat"] is None


@pytest.mark.parametrize("is_own_data", [True, False])
def test_a_run_and_its_adapted_child_are_scored_on_the_same_images(fdg, run, shapes, is_own_data):
    labelled = sorted(shapes.glob("sand/*/00[01].png"))
    Path("labels.csv").write_text("\n".join(["path,label", *(f"{file},{file.parent.name}" for file in labelled)]))
    child = fdg("adapt", run.path, shapes / "sand", "--labels", "labels.csv")["run"]
    both = evaluate_runs([run.path, child], data=None if is_own_data else shapes / "sand")
    counts = [np.sum(found["confusion"]) for found in both["runs"]]
    assert counts[0] == counts[1] <= 24
    assert both["same_images"]
    assert "so that the runs compare" in both["runs"][0]["notes"][-1]
    for file in labelled:
        file.unlink()
    assert both["runs"][0]["confusion"] == scores(run, data=shapes / "sand")["confusion"]


def test_runs_with_different_targets_are_not_compared_until_they_get_new_data(fdg, run, shapes, tmp_path):
    other = fdg("train", "--backbone", "digits", *PROBE, "--target", "ink")["runs"][0]
    assert "they do not compare" in fdg.invoke("eval", run.path, other["run"]).stdout
    apart = fdg("eval", run.path, other["run"])
    assert [found["accuracy"] for found in apart["runs"]] == [run.result().target_accuracy, other["target_accuracy"]]
    assert not apart["same_images"]
    assert "give --data that none has seen" in fdg.fails("eval", run.path, other["run"], "--data", shapes)
    assert fdg("eval", run.path, "--data", shapes)["same_images"]
    new = make_dataset(tmp_path / "new", domains=["x"], seed=1)
    assert fdg("eval", run.path, other["run"], "--data", new)["same_images"]


def test_runs_on_a_folder_before_and_after_it_grew_share_the_earlier_images(fdg, run, shapes):
    make_dataset(shapes, domains=["sand"], seed=5, count=2, pattern="{domain}/{label}/new{n}.png")
    fdg("augment", shapes, "--size", 32, "--name", "grown")
    later = fdg.train("grown", *PROBE)["run"]
    assert [np.sum(found["confusion"]) for found in evaluate_runs([run.path, later])["runs"]] == [30, 30]


def test_a_layout_needs_data(fdg, run, shapes):
    assert "need --data" in fdg.fails("eval", run.path, "--layout", "class")
    assert fdg("eval", run.path, "--layout", "class", "--data", shapes / "sand")["runs"][0]["caveat"] is None


def test_a_run_without_a_target_is_marked_and_ranked_after_a_run_with_one(fdg, run):
    everywhere = fdg("train", "--backbone", "digits", *PROBE, "--target", "none")["runs"][0]["run"]
    marked, clean = fdg("eval", everywhere, run.path, "--report", "r.html", "--analysis", "none")["runs"]
    assert marked["accuracy"] > clean["accuracy"]
    assert marked["caveat"] == "on its own validation images"
    assert f"<h1>{clean['label']}</h1>" in Path("r.html").read_text()


def test_a_character_that_the_font_lacks_is_left_to_the_browser_or_drawn_by_the_font_that_is_set(caplog):
    def encoded(ending):
        caplog.clear()
        return figures.encode(figures.confusion_chart("", [[1]], ["⦿"]), ending)

    encoded("png")
    assert "Set font.family in a matplotlibrc" in caplog.text
    assert "⦿" in encoded("svg").decode()
    assert not caplog.text
    Path("matplotlibrc").write_text("font.family: STIXGeneral")
    with matplotlib.rc_context(fname="matplotlibrc"):
        encoded("png")
    assert not caplog.text
