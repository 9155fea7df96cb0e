import shutil
from dataclasses import replace

import numpy as np
import pytest

from fdgcli.data.shards import Shards
from fdgcli.data.splits import split_for
from fdgcli.errors import FdgError
from fdgcli.train.leave_out import leave_each_out

from ..support import make_dataset, settings_for


def folds_of(fdg, folder, workspace, target=(), **options):
    fdg("augment", folder, "--size", 32, "--levels", 0, "--decoder", "cpu", "--backend", "cpu")
    shards = Shards(workspace / "shards" / folder.name)
    return shards, leave_each_out(shards, split_for(shards, settings_for(target=target)), **options)


def folders(shards, rows, depth=1):
    return {"/".join(shards.paths[row].split("/")[:depth]) for row in rows}


def test_a_fold_scores_neither_a_copy_nor_a_class_that_it_could_not_learn(fdg, shapes, workspace):
    shutil.copy(shapes / "ink/bar/000.png", shapes / "neon/bar/copy.png")
    shutil.rmtree(shapes / "neon/ring")
    shards, (ink, neon) = folds_of(fdg, shapes, workspace, target=["sand"])
    assert (ink.left_out, ink.split.sources, folders(shards, ink.split.train)) == (("ink",), ("neon",), {"neon"})
    assert folders(shards, ink.split.target, 2) == {"ink/bar", "ink/disc"} and len(ink.split.train) == 21
    assert (len(ink.split.target), ink.known_share) == (19, 19 / 29)
    assert (len(neon.split.target), neon.known_share) == (20, 1)


def test_many_sources_are_left_out_in_groups_and_each_of_them_once(fdg, tmp_path, workspace):
    shards, folds = folds_of(fdg, make_dataset(tmp_path / "many", "abcdefg", count=4), workspace, most_folds=3)
    assert [len(fold.left_out) for fold in folds] == [3, 2, 2]
    assert sorted(name for fold in folds for name in folders(shards, fold.split.target)) == list("abcdefg")
    assert not any(folders(shards, fold.split.train) & set(fold.left_out) for fold in folds)


def test_a_lone_source_is_cut_into_folds_that_score_each_image_once(fdg, shapes, workspace):
    shards, folds = folds_of(fdg, shapes, workspace, target=["neon", "sand"])
    assert sorted(row for fold in folds for row in fold.split.target) == list(range(30))
    assert [np.bincount(shards.labels[fold.split.target]).tolist() for fold in folds] == [[2, 2, 2]] * 5
    assert not any(np.isin(fold.split.target, fold.split.train).any() for fold in folds)


def test_the_frames_of_a_clip_stay_in_one_fold(fdg, tmp_path, workspace):
    for clip in range(6):
        make_dataset(
            tmp_path / "clips", ["a"], count=3, seed=clip, pattern=f"a/{{label}}/clip{clip}{{label}}_frame{{n:04}}.png"
        )
    shards, folds = folds_of(fdg, tmp_path / "clips", workspace)
    assert len(np.unique(shards.groups)) == 18
    assert sum(len(fold.split.target) for fold in folds) == 54
    assert not any(np.isin(shards.groups[fold.split.target], shards.groups[fold.split.train]).any() for fold in folds)


def test_sources_that_are_copies_of_each_other_cannot_judge(fdg, shapes, workspace):
    shutil.rmtree(shapes / "neon")
    shutil.copytree(shapes / "ink", shapes / "neon")
    fdg("augment", shapes, "--size", 32, "--levels", 0, "--decoder", "cpu", "--backend", "cpu")
    shards = Shards(workspace / "shards" / "shapes")
    rows = np.flatnonzero(shards.domains < 2)
    split = replace(
        split_for(shards, settings_for()), sources=("ink", "neon"), train=rows, validation=rows, validation_copies=rows
    )
    with pytest.raises(FdgError, match="No source can be left out"):
        leave_each_out(shards, split)
