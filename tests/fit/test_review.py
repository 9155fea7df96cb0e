import csv
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import Ridge

from fdgcli.fit.review import label_margins

from ..support import make_dataset


def rows_of(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def test_the_margins_are_those_of_refitting_without_each_image():
    rng = np.random.default_rng(0)
    labels = np.arange(30) % 3
    features = rng.normal(size=(3, 8))[labels] + rng.normal(size=(30, 8))
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    expected = []
    for row, label in enumerate(labels):
        model = Ridge(alpha=unit.var(axis=0).sum()).fit(np.delete(unit, row, 0), np.eye(3)[np.delete(labels, row)])
        (scores,) = model.predict(unit[[row]])
        expected.append(scores[label] - np.delete(scores, label).max())
    np.testing.assert_allclose(label_margins(torch.tensor(features), labels)[0], expected, atol=1e-4)


def test_faults_come_first_and_the_corrected_table_is_a_source(fit, fdg, shapes):
    (shapes / "ink/bar/000.png").rename(shapes / "ink/disc/wrong.png")
    shutil.copy(shapes / "neon/bar/001.png", shapes / "neon/ring/twin.png")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)).save(shapes / "sand/bar/odd.png")
    outcome = fit(data=[shapes], flags=("--review", "review.csv"))
    rows = rows_of("review.csv")
    assert list(rows[0]) == ["path", "label", "suggested", "reason"]
    flagged = {Path(row["path"]).name: row for row in rows[: outcome["review"]]}
    assert [Path(row["path"]).name for row in rows[:3]] == ["twin.png", "001.png", "wrong.png"]
    assert (flagged["wrong.png"]["suggested"], flagged["wrong.png"]["reason"]) == ("bar", "probably mislabelled")
    assert "neon/bar/001.png" in flagged["twin.png"]["reason"]
    assert "odd.png" in flagged
    assert not any(row["reason"] for row in rows[outcome["review"] :])
    assert Path(outcome["review_sheet"]).read_text().count("data:image/jpeg") == outcome["review"]

    assert fit(data=[shapes], flags=("--review", "review.csv"))["review"] == outcome["review"]
    for name in ("wrong.png", "twin.png"):
        flagged[name]["label"] = flagged[name]["suggested"]
    flagged["odd.png"]["label"] = ""
    with Path("review.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert "may hold corrections" in fit(data=[shapes], flags=("--review", "review.csv"), call=fdg.fails)
    fdg("augment", "review.csv", "--size", 32, "--levels", 0)
    again = fit(data=["review"])
    assert list(again["by_domain"]) == ["ink", "neon", "sand"]
    assert again["review"] <= outcome["review"] - 4


def test_domains_and_patients_from_columns_come_back_and_a_hidden_domain_is_not_judged(fit, fdg, shapes):
    lines = [
        f"{file},{file.parent.name},clinic-{file.parts[-3][0]},{file.parts[-3]}{file.parent.name}{int(file.stem) // 2}"
        for file in sorted(shapes.rglob("*.png"))
    ]
    Path("scans.csv").write_text("\n".join(["path,label,domain,patient_id", *lines]))
    fdg("augment", "scans.csv", "--size", 32, "--levels", 0)
    fit(data=["scans"], flags=("--review", "review.csv", "--target", "clinic-s"))
    rows = rows_of("review.csv")
    assert {(row["domain"], row["reason"]) for row in rows[60:]} == {("clinic-s", "")}
    assert len({row["group"] for row in rows}) == 45


def test_the_table_is_a_source_even_where_a_class_is_called_na(fit, fdg, tmp_path):
    fit(data=[make_dataset(tmp_path / "regions", classes=("EU", "NA", "SA"))], flags=["--review", "review.csv"])
    assert fdg("augment", "review.csv", "--size", 16, "--levels", 0)["classes"] == ["EU", "NA", "SA"]


def test_a_domain_called_na_does_not_make_a_missing_label_a_class(fdg, tmp_path):
    files = sorted(make_dataset(tmp_path / "regions", domains=("EU", "NA")).glob("*/*/*"))
    rows = [f"{file},{'NA' if file == files[-1] else file.parent.name}" for file in files]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    assert "the label NA stands for none" in fdg.fails("augment", "labels.csv", "--size", 16, "--levels", 0)
