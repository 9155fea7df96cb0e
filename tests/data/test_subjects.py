"""One subject stays on one side of fdg's own split, and no score counts a subject that the run has seen."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fdgcli import FdgError
from fdgcli.data.shards import Shards
from fdgcli.data.splits import split_for
from fdgcli.evaluate.image_files import ImageFiles

from ..support import settings_for
from .listed import list_and_split, touch
from .test_tables import write

PLAIN = ("--size", 32, "--levels", 0, "--decoder", "cpu", "--backend", "cpu")
PROBE = ("--backbone", "digits", "--recipe", "probe", "--method", "erm")


def scene(seed, side=32):
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return np.asarray(Image.fromarray(blocks).resize((side, side), Image.Resampling.BICUBIC))


def frame(clip, number):
    """The camera pans by two pixels a frame."""
    noise = np.random.default_rng([clip, number]).normal(0, 4, (48, 48, 3))
    return (scene(clip, 96)[20:68, 2 * number : 2 * number + 48] + noise).clip(0, 255).astype(np.uint8)


def save(root, pictures):
    for path, pixels in pictures.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / path)
    return root


def prepare(fdg, source, *flags):
    return Shards(Path(fdg("augment", source, *PLAIN, *flags)["shards"]))


def partition(paths, groups):
    return {frozenset(path for path, own in zip(paths, groups, strict=True) if own == group) for group in set(groups)}


def on_both_sides(shards, subject_of):
    train, validation = ({subject_of[shards.paths[row]] for row in np.flatnonzero(shards.roles == r)} for r in "tv")
    assert validation
    return train & validation


def target_paths(shards, target, **choices):
    return {
        shards.paths[row] for row in split_for(shards, settings_for(backbone="digits", target=target, **choices)).target
    }


@pytest.mark.parametrize(
    "pattern",
    [
        *("clip{s}_frame{k:04}.jpg", "video{s:02}_frame_{k}.png", "GOPR{s:04}-Frame-{k}.jpg", "VID_{s}_{k}.jpg"),
        *("frame{k}_clip{s}.jpg", "road{s}_mp4-{k}_jpg.rf.{s}f{k}.jpg", "{letter}/frame{k}.jpg", "video_{s}/{k}.jpg"),
        *("x_subject-{s}_{k}.png", "take_{letter}_frame{k}_jpg.rf.{s}f{k}.jpg"),
    ],
)
def test_file_names_tell_the_subject(tmp_path, pattern):
    names = {f"{'xy'[s % 2]}/{pattern.format(s=s, k=k, letter=chr(97 + s))}": s for s in range(12) for k in range(3)}
    files = ImageFiles.of(touch(tmp_path / "own", names), 8, "xy")
    assert partition(files.paths, files.groups) == partition(names, names.values())


@pytest.mark.parametrize(
    "pattern", ["IMG_{n}.jpg", "eclipse{n}.jpg", "covid_19_{n}.png", "frame{n}.jpg", "{c}_frame_{n}.jpg"]
)
def test_other_names_leave_each_image_on_its_own(tmp_path, pattern):
    source = touch(tmp_path / "own", [f"{c}/{pattern.format(n=n, c=c)}" for c in "xy" for n in range(20)])
    assert not any(entry.group for entry in list_and_split(source).entries)


@pytest.mark.parametrize("tag", ["PatientID", "StudyInstanceUID"])
def test_a_dicom_header_tells_the_subject(fdg, tmp_path, tag):
    pydicom = pytest.importorskip("pydicom")
    patient_of = {f"{'xy'[n // 4 % 2]}/IM{n}{'.dcm' * (n % 2)}": n // 4 for n in range(80)}
    for n, (path, patient) in enumerate(patient_of.items()):
        slice_ = pydicom.Dataset()
        slice_.set_pixel_data(scene(n)[..., 0].copy(), "MONOCHROME2", 8)
        slice_.update({"SOPClassUID": "1.2.3", "PatientID": "ANONYMOUS", "StudyInstanceUID": f"1.9.{n}"})
        slice_.update({tag: f"1.2.{patient}"})
        slice_.save_as(touch(tmp_path / "own", [path]) / path, enforce_file_format=True)
    shards = prepare(fdg, tmp_path / "own")
    assert partition(shards.paths, shards.groups) == partition(patient_of, patient_of.values())
    assert not on_both_sides(shards, patient_of)
    assert "1.2." not in (shards.folder / "manifest.json").read_text()


def clips(pattern):
    names = {pattern.format(c="xy"[clip % 2], n=10 * clip + k, k=k): (clip, k) for clip in range(24) for k in range(10)}
    return {path: frame(*at) for path, at in names.items()}, {path: clip for path, (clip, _) in names.items()}


@pytest.mark.parametrize("name", ["IMG_{n}.png", "seq_{n}.png", "frame{n}.png", "IMG_{n}_jpg.rf.{k}a.png"])
def test_without_names_a_burst_is_one_subject(fdg, tmp_path, name):
    pictures, clip_of = clips("{c}/" + name)
    shards = prepare(fdg, save(tmp_path / "own", pictures))
    assert partition(shards.paths, shards.groups) == partition(clip_of, clip_of.values())
    assert not on_both_sides(shards, clip_of)
    assert on_both_sides(prepare(fdg, "own", "--columns", "group="), clip_of)


def test_a_few_bursts_are_found_among_other_shots(fdg, tmp_path):
    noise = np.random.default_rng(0).normal(0, 8, (200, 32, 32, 3))
    shot_of = {f"{'xy'[n // 100]}/{n}.png": n - n % 25 if n % 25 < 3 else n for n in range(200)}
    pictures = {
        path: (scene(shot) + noise[n]).clip(0, 255).astype(np.uint8) for n, (path, shot) in enumerate(shot_of.items())
    }
    shards = prepare(fdg, save(tmp_path / "own", pictures))
    assert partition(shards.paths, shards.groups) == partition(shot_of, shot_of.values())


@pytest.mark.parametrize("name", ["{n}.png", "frame{n}.png"])
def test_a_given_split_that_parts_every_burst_is_made_anew(fdg, tmp_path, name):
    pictures, clip_of = clips("{k}|{c}/" + name)
    moved = {path: ("val/" if path[0] in "37" else "train/") + path[2:] for path in pictures}
    shards = prepare(fdg, save(tmp_path / "own", {moved[path]: pixels for path, pixels in pictures.items()}))
    assert "so fdg splits anew" in fdg.stderr
    assert not on_both_sides(shards, {moved[path]: clip for path, clip in clip_of.items()})


def test_a_class_that_is_one_recording_validates_on_a_stretch_of_it(fdg, tmp_path):
    pictures = {f"{c}/frame{k}.png": scene(ord(c), 96)[20:68, k : k + 48] for c in "xy" for k in range(40)}
    shards = prepare(fdg, save(tmp_path / "own", pictures))
    held_out = [path for path, role in zip(shards.paths, shards.roles, strict=True) if role == "v" and path[0] == "x"]
    assert np.diff(sorted(int(path[7:-4]) for path in held_out)).tolist() == [1, 1, 1]
    assert "Each class is one recording" in fdg.stderr


@pytest.mark.parametrize("is_fixed_camera", [False, True])
def test_unrelated_images_make_no_bursts(fdg, tmp_path, is_fixed_camera):
    def shot(n):
        return (0.95 * scene(0) + 0.05 * scene(n)).astype(np.uint8) if is_fixed_camera else scene(n)

    shards = prepare(fdg, save(tmp_path / "own", {f"{'xy'[n % 2]}/{n}.png": shot(n) for n in range(1, 200)}))
    assert not shards.subjects.any()


def scans(root, rows):
    """Takes each image's patient, and its other columns."""
    save(root, {f"img/{root.name}{n}.png": scene([n, len(root.name)]) for n in range(len(rows))})
    rows = [{"path": f"img/{root.name}{n}.png", "label": "xy"[row["patient"] % 2]} | row for n, row in enumerate(rows)]
    return write(root / "scans.csv", rows)


def visits(domain, patients, **columns):
    return [{"patient": patient, "domain": domain} | columns for patient in patients for _ in range(2)]


def test_a_targets_images_of_a_sources_patient_are_not_scored(fdg, tmp_path):
    shards = prepare(fdg, scans(tmp_path, visits("a", range(10)) + visits("b", range(7, 12))))
    assert {int(path[len(tmp_path.name) + 4 : -4]) for path in target_paths(shards, "b")} == {26, 27, 28, 29}
    (note,) = split_for(shards, settings_for(backbone="digits", target="b")).notes
    assert note.startswith("6 of the 10 target images show the same patient")


def test_a_given_splits_validation_images_of_a_trained_patient_are_not_scored(fdg, tmp_path):
    rows = visits("a", range(8), split="train") + visits("a", range(6, 10), split="val")
    shards = prepare(fdg, scans(tmp_path, rows))
    split = split_for(shards, settings_for(backbone="digits", target=[]))
    assert (len(split.train), len(split.validation)) == (16, 4)


def test_domainbeds_split_keeps_a_patient_on_one_side(fdg, tmp_path):
    shards = prepare(fdg, scans(tmp_path, visits("a", range(20))))
    split = split_for(shards, settings_for(backbone="digits", target=[], split="domainbed"))
    assert len(split.train) + len(split.validation) == 40
    assert set(shards.groups[split.train]).isdisjoint(shards.groups[split.validation])


def test_a_target_of_known_patients_alone_is_refused_and_the_advice_works(fdg, tmp_path):
    shards = prepare(fdg, scans(tmp_path, visits("a", range(10)) + visits("b", range(10))), "--columns", "label=label")
    with pytest.raises(FdgError, match="20 of the 20 target images show the same patient") as refusal:
        target_paths(shards, "b")
    again = Shards(Path(fdg(*shlex.split(str(refusal.value).partition("run: fdg ")[2]), "--levels", 0)["shards"]))
    assert len(target_paths(again, "b")) == 20
    assert len(set(again.groups)) == 20


def test_ids_whose_classes_disagree_between_domains_are_other_patients(fdg, tmp_path):
    others = [row | {"label": "xy"[row["patient"] // 2 % 2]} for row in visits("b", range(12))]
    assert len(target_paths(prepare(fdg, scans(tmp_path, visits("a", range(12)) + others)), "b")) == 24


def test_sites_whose_frames_have_the_same_names_have_their_own_recordings(fdg, tmp_path):
    names = [f"{site}/{'xy'[clip % 2]}/clip{clip}_frame{k}.png" for site in "ab" for clip in range(6) for k in range(2)]
    shards = prepare(fdg, save(tmp_path / "own", {name: scene(n) for n, name in enumerate(names)}))
    assert len(target_paths(shards, "b")) == 12


def test_too_few_patients_are_refused_and_the_advice_works(fdg, tmp_path):
    file = scans(tmp_path, visits("a", [0, 1] * 3))
    advice = fdg.fails("augment", file, *PLAIN).rpartition(" add ")[2].split()
    assert fdg("augment", file, *PLAIN, *advice)["images"] == 12


def scored(fdg, run, data, *flags):
    (outcome,) = fdg("eval", run["run"], "--data", data, *flags)["runs"]
    return sum(map(sum, outcome["confusion"]))


@pytest.fixture
def descendant(fdg, tmp_path):
    """A run that started from one that knew patients 0 to 9. Its own are 20 to 29."""
    fdg("augment", scans(tmp_path / "first", visits("a", range(10))), *PLAIN, "--name", "first")
    fdg("augment", scans(tmp_path / "second", visits("b", range(20, 30))), *PLAIN, "--name", "second")
    (ancestor,) = fdg("train", "first", *PROBE, "--target", "none")["runs"]
    (run,) = fdg("train", "second", *PROBE, "--target", "none", "--weights", ancestor["run"])["runs"]
    return run, ancestor


@pytest.mark.parametrize("gone", ["nothing", "the ancestor", "the data"])
def test_eval_leaves_out_the_pictures_and_patients_that_a_run_or_its_ancestor_saw(fdg, tmp_path, descendant, gone):
    run, ancestor = descendant
    file = scans(tmp_path / "much later", visits("c", [2, 3, 22, 23, 40, 41, 42, 44]))
    shutil.copy(tmp_path / "first/img/first0.png", tmp_path / "much later/img/much later15.png")
    flipped = Image.open(tmp_path / "first/img/first1.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    flipped.save(tmp_path / "much later/img/much later14.png")
    if gone != "nothing":
        shutil.rmtree(ancestor["run"] if gone == "the ancestor" else tmp_path / "workspace/shards")
    assert scored(fdg, run, file) == 6


def test_eval_refuses_known_patients_alone_and_the_advice_works(fdg, tmp_path, descendant):
    file = scans(tmp_path / "much later", visits("c", [20, 26]))
    message = fdg.fails("eval", descendant[0]["run"], "--data", file)
    assert scored(fdg, descendant[0], file, *message.rpartition(" add ")[2].split()) == 4


def recordings(root, clips, frames):
    """Nothing but the pixels tells a clip. Each pans over a scene of its own."""
    names = {f"{'xy'[clip % 2]}/{100 * clip + k:04}.png": (clip, k) for clip in clips for k in frames}
    return save(root, {name: scene(clip, 96)[20:68, k : k + 48] for name, (clip, k) in names.items()})


@pytest.mark.parametrize(("seen", "later"), [(range(8), range(8, 14)), (range(0, 16, 2), range(1, 13, 2))])
def test_eval_leaves_out_further_frames_of_a_sources_bursts_and_resamples_whole_bursts(fdg, tmp_path, seen, later):
    prepare(fdg, recordings(tmp_path / "own", range(10), seen))
    fdg("train", "--backbone", "digits", "--recipe", "probe", "--method", "erm", "--target", "none")
    (scored,) = fdg("eval", "last", "--data", recordings(tmp_path / "new", range(6, 18), later))["runs"]
    assert np.sum(scored["confusion"]) == 8 * 6
    assert scored["groups"] == 8
    (unguarded,) = fdg("eval", "last", "--data", tmp_path / "new", "--columns", "group=")["runs"]
    assert np.sum(unguarded["confusion"]) > 8 * 6


def test_eval_takes_no_unrelated_images_for_frames_because_another_domain_is_lit_otherwise(fdg, tmp_path):
    prepare(fdg, save(tmp_path / "own", {f"{'xy'[n % 2]}/{n}_patient_{n}_a.png": scene(n) // 4 for n in range(60)}))
    fdg("train", "--backbone", "digits", "--recipe", "probe", "--method", "erm", "--target", "none")
    names = {
        f"{lit}/{'xy'[n % 2]}/{lit}{n}.png": ([n, shift], shift)
        for lit, shift in (("a", 1), ("b", 190))
        for n in range(60)
    }
    new = save(tmp_path / "new", {name: scene(seed) // 4 + shift for name, (seed, shift) in names.items()})
    assert np.sum(fdg("eval", "last", "--data", new)["runs"][0]["confusion"]) == 120
