"""The tables of both papers: their numbers, their plans and their reports."""

import copy
import csv
import json
import re
import shutil
import subprocess
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from statistics import fmean

import pytest
import torch
from scipy import stats

from fdgcli.methods.built_in import built_in
from fdgcli.models.backbones import blank_backbone, has_fixed_size
from fdgcli.models.network import Network
from fdgcli.spec.runs import Result
from fdgcli.spec.tables import load_table, table_names
from fdgcli.spec.workspace import Workspace
from fdgcli.sweep.plan import Variation, make_plan
from fdgcli.sweep.results import paired_difference
from fdgcli.train.run_index import RunIndex

from ..benchmark_files import PACS_CLASSES, PACS_DOMAINS
from ..support import SHARED, make_dataset, methods_for, needs_shared

MISPRINTS = {
    ("ResNet-18", "EFDMix"),
    ("ResNet-50", "RSC"),
    ("Digits network", "COMEN"),
    ("EFDMix", "Baseline"),
    ("SWAD", "Ours (T)"),
}


def all_rows():
    return [
        (table, block, row)
        for name, table in map(load_table, table_names())
        if name != "baselines"  # Its numbers are DomainBed's.
        for block in table.blocks
        for row in block.rows
    ]


def plan_for(name, **variation):
    return make_plan(*load_table(name), Variation(**variation), Workspace.locate())


def test_published_cells_average_to_the_published_mean():
    with_mean = [(block, row) for _, block, row in all_rows() if row.published and row.mean]
    assert len(with_mean) > 200
    assert {
        (block.label, row.label) for block, row in with_mean if abs(fmean(row.published) - row.mean) > 0.1
    } == MISPRINTS


@needs_shared("papers")
def test_published_numbers_stand_in_the_papers_in_their_order():
    text = " ".join(path.read_text() for path in (SHARED / "papers").iterdir())
    printed = [float(number) for number in re.findall(r"\d+\.\d+", text)]
    for table, _, row in all_rows():
        numbers = [value for value in (*row.published, row.mean) if value is not None][len(row.derived) :]
        starts = [place for place, value in enumerate(printed) if numbers and value == numbers[0]]
        windows = (iter(printed[place : place + 40]) for place in starts)
        assert not numbers or any(all(number in window for number in numbers) for window in windows), (
            table.title,
            row.label,
        )


def test_every_table_plans_and_each_configuration_builds():
    plans = [plan_for(name, seeds=1) for name in table_names()]
    plans += [plan_for(name, seeds=1, choices={"backbone": "gfnet-h-ti"}) for name in ("tail", "modules")]
    distinct, shape = {}, attrgetter("backbone", "image_size")
    assert not any(plan.unstated_methods for plan in plans)  # So no recipe can change what a row's label means.
    for settings in (trial.job.settings for plan in plans for trial in plan.trials):
        in_network = [(method.name, method.options) for method in methods_for(settings) if method.overrides("attach")]
        distinct[settings.backbone, settings.image_size, *in_network] = settings
    assert len(distinct) > 70
    for _, group in groupby(sorted(distinct.values(), key=shape), shape):
        alike = list(group)
        backbone = blank_backbone(alike[0], 7)  # Drawing its weights takes longer than using them.
        for settings in alike:
            # GFNet and the MLPs are built for their size. On a ResNet, a small image shows as much.
            size = settings.image_size if has_fixed_size(settings.backbone) else 64
            small = settings.model_copy(update={"image_size": size})
            network = Network(copy.deepcopy(backbone), small, PACS_CLASSES, methods_for(settings)).requires_grad_(False)
            logits = network(torch.randn(2, 3, size, size))
            assert logits.shape == (2, 7) and logits.isfinite().all()


def test_dry_run_and_list(fdg):
    outcome = fdg("ablate", "--table", "tail", "--dry-run")
    assert (outcome["runs"], outcome["differences"]) == (120, [])
    assert outcome["rows"] == ["Baseline", "w/o I_k", "w/o I_v", "w/o N_s", "w/o N_l1", "Ours"]
    assert fdg("ablate", "--table", "domainbed", "--dry-run")["runs"] == 10 * 22 * 3
    flags = ("--recipe", "quick", "--seeds", 1, "--target", "sketch", "--rows", "ours,baseline", "--set", "tail.size=8")
    outcome = fdg("ablate", "--table", "tail", "--dry-run", *flags)
    assert outcome["runs"] == 2 and all(
        part in " ".join(outcome["differences"]) for part in ("recipe=quick", "tail.size=8", "1 seed", "sketch")
    )
    assert len(fdg("ablate", "--list")["tables"]) == len(table_names())
    assert "Did you mean 'tail'" in fdg.fails("ablate", "--table", "tial")
    assert "Did you mean 'Ours'" in fdg.fails("ablate", "--table", "tail", "--rows", "Our")


def test_tables_share_runs_and_a_backbone_picks_its_published_block():
    tail, modules = ({job.key for job in plan_for(name).jobs()} for name in ("tail", "modules"))
    assert len(tail & modules) == 40
    plan = plan_for("tail", choices={"backbone": "gfnet-h-ti"})
    assert (plan.rows[1].row.mean, plan.rows[1].block.source, plan.differences) == (89.37, "Table XIII", [])
    assert {job.settings.backbone for job in plan_for("units", dataset="digits-dg").jobs()} == {"digits", "gfnet-h-ti"}
    plan = plan_for("pacs")
    assert not any(plan.rows[trial.row].row.cited for trial in plan.trials)


def test_a_cited_row_whose_method_exists_runs_only_when_it_is_named(fdg):
    default, named = (fdg("ablate", "--table", "pacs", "--dry-run", *flags) for flags in ((), ("--rows", "fact,sfa")))
    assert {"RSC", "FACT"} <= set(default["cited"]) and {"RSC", "FACT"}.isdisjoint(default["rows"])
    assert (named["rows"], named["cited"], named["runs"]) == (["FACT", "FACT"], ["SFA"], 2 * 4 * 5)
    assert not [row.label for _, _, row in all_rows() if row.cited and row.label.lower() in built_in()]
    assert all(row.set["method"] == row.label.lower() for _, _, row in all_rows() if row.optional)
    unnamed, run = (fdg("ablate", "--table", "vlcs", "--report-only", *flags) for flags in ((), ("--rows", "rsc")))
    assert unnamed["rows"][1]["cited"] and not run["rows"][0]["cited"]
    assert "DomainBed's form" in run["caption"][-1] and "DomainBed's form" not in " ".join(unnamed["caption"])


def test_combinations_adds_the_modules_to_each_of_the_baselines():
    alone, both = (plan_for(name, seeds=1, dataset="pacs") for name in ("baselines", "combinations"))
    methods = list({trial.row: set(trial.job.settings.method_names) for trial in both.trials}.values())
    assert [names | {"highpass", "tail"} for names in methods[::2]] == methods[1::2] and len(methods) == 26
    assert {job.key for job in alone.jobs()} < {job.key for job in both.jobs()}
    assert [row.is_baseline for row in both.rows] == [True, False] * 13


def test_the_interval_is_the_paired_t_tests():
    ours, baseline = [71.0, 75.5, 69.2, 80.1], [70.2, 73.0, 69.5, 78.8]
    found = paired_difference(dict(enumerate([*ours, 99])), dict(enumerate(baseline)))
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_rel(ours, baseline).confidence_interval()))
    assert paired_difference({0: 2}, {0: 1}).low is None and paired_difference({0: 2}, {1: 1}) is None


OWN_TABLE = """
title = "R&D_1: 100% <b>"
dataset = "pacs"
seeds = 2
x_label = "Size"
columns = [{ label = "A_1", target = "art" }, { label = "Sketch", target = "sketch" }]
rows = [
    { label = "=base & 5%", set = { method = "erm" }, published = [70, "-"], x = 0 },
    { label = "[w/o] I_k | #1 ~{$^}\\\\", set = { method = "tail", weights = "none" }, x = 1 },
    { label = "Theirs", cited = true, published = [1, 2], mean = 1.5 },
]
"""


@pytest.fixture
def reported(fdg, tmp_path):
    """The table above, over made-up results: 60, plus 10 with the tail, 2 on sketch, and the seed's share."""
    fdg("augment", "pacs", "--source", make_dataset(tmp_path / "PACS", PACS_DOMAINS, PACS_CLASSES, 2), "--size", 16)
    Path("own.toml").write_text(OWN_TABLE)
    for job in plan_for("own.toml").jobs():
        seed, folder = job.settings.seed, job.folder(RunIndex(Workspace.locate()))
        accuracy = (
            60 + 2 * (job.settings.target == ("sketch",)) + (10 + 3 * seed if job.settings.method == "tail" else seed)
        )
        blanks = {
            name: {str: "x", int: 1, float: 1.0, bool: True}.get(field.annotation, ())
            for name, field in Result.model_fields.items()
            if field.is_required()
        }
        folder.path.mkdir(parents=True)
        folder.result_file.write_text(
            json.dumps(
                blanks
                | {"target_accuracy": accuracy, "target_accuracies": {}, "counts": {}, "versions": {}, "checksums": {}}
            )
        )
    return fdg("ablate", "--table", "own.toml", "--report-only", "--output", "out")


def test_values_are_listed_under_the_seeds_that_trained_them(reported, fdg):
    base, tail, _ = fdg("ablate", "--table", "own.toml", "--report-only", "--set", "seed=1", "--seeds", 1)["rows"]
    assert [cell["by_seed"] for cell in base["cells"]] == [{"1": 61}, {"1": 63}, {"1": 62}]
    assert tail["difference"]["mean"] == 12


def test_cells_differences_and_files(reported):
    base, tail, cited = reported["rows"]
    assert [(cell["mean"], cell["seeds"], cell["published"]) for cell in base["cells"]] == [
        (60.5, 2, 70),
        (62.5, 2, None),
        (61.5, 2, None),
    ]
    assert tail["cells"][0]["deviation"] == pytest.approx(3 / 2**0.5) and cited["cells"][2]["published"] == 1.5
    assert [cell["by_seed"] for cell in tail["cells"]] == [{"0": first, "1": first + 3} for first in (70, 72, 71)]
    assert (tail["difference"]["mean"], tail["difference"]["high"]) == (11, pytest.approx(11 + 12.706, abs=1e-3))
    lines = list(csv.DictReader(Path("out/own.csv").read_text().splitlines()))
    assert (lines[0]["row"], lines[0]["mean"], lines[3]["difference_low"][:5]) == ("'=base & 5%", "60.5", "-1.70")
    markdown = Path("out/own.md").read_text()
    assert "71.50† ± 2.12 (2)" in markdown and "\\<b\\>" in markdown and "I_k \\| " in markdown
    assert (
        all(word in markdown for word in ("Weights:", "Split:", "Selection:", "from scratch"))
        and Path("out/own.png").exists()
    )


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
@pytest.mark.parametrize("preamble", [r"\textwidth=17cm", r"\usepackage{graphicx}\textwidth=8cm"])
def test_the_latex_compiles_with_odd_labels_and_fits_the_page(reported, preamble):
    body = r"\begin{document}\input{out/own.tex}\input{out/own-measured.tex}\end{document}"
    Path("paper.tex").write_text(r"\documentclass{article}\usepackage{booktabs}" + preamble + body)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    assert b"Overfull" not in subprocess.run(command, check=True, capture_output=True).stdout
    text = subprocess.run(["pdftotext", "paper.pdf", "-"], check=True, capture_output=True, text=True).stdout
    assert "=base & 5%" in text and "[w/o]" in text and "100% <b>" in text


def test_the_flops_table_needs_no_run(fdg):
    outcome = fdg("ablate", "--table", "aloft-flops", "--rows", "ResNet-18,ALOFT-E,ViP-S")
    found = [(row["cells"][0]["mean"], row["cells"][0]["published"]) for row in outcome["rows"]]
    assert outcome["runs"] == 0 and found == [
        (pytest.approx(1.82, rel=0.01), 1.82),
        (None, 6.92),
        (pytest.approx(2.05, rel=0.01), 2.05),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seds", "Did you mean 'seeds'"),
        ("[1, 2]", "[1]", "1 published values for 2"),
        ("title =", "title", "not valid TOML"),
    ],
)
def test_a_wrong_table_names_the_cause(fdg, old, new, message):
    Path("own.toml").write_text(OWN_TABLE.replace(old, new))
    assert message in fdg.fails("ablate", "--table", "own.toml", "--dry-run")


def test_a_sweep_keeps_apart_the_names_that_the_user_does(fdg, tmp_path):
    fdg("augment", make_dataset(tmp_path / "heat", ["-10", "10", "20"], count=2), "--size", 16, "--levels", 0)
    Path("own.toml").write_text('title = ""\nrows = [{ label = "+1" }, { label = "-1", set.seed = 9 }]')
    for name in ("-10", "10"):
        plan = plan_for("own.toml", targets=(name,), rows=("-1",), seeds=1)
        assert [(job.settings.target, job.settings.seed) for job in plan.jobs()] == [((name,), 9)]


def test_the_latex_has_the_best_in_bold_its_notes_below_and_a_form_without_published_figures(reported):
    whole, measured = (Path("out", name).read_text() for name in ("own.tex", "own-measured.tex"))
    for text in (whole, measured):
        assert re.findall(r"\\textbf{(.*?)}", text) == ["71.50", "73.50", "72.50"]
        above, below = text.split(r"\end{tabular}")
        assert "over 2 seeds" in above and "Weights:" not in above and "Weights:" in below
    for published in ("70.00", "Theirs", "Published"):
        assert published in whole and published not in measured


def test_a_benchmark_is_the_same_in_any_spelling():
    Path("own.toml").write_text(OWN_TABLE.replace('"pacs"', '"PACS"'))
    plan = plan_for("own.toml", dataset="pacs")
    assert plan.differences == [] and [column.place for column in plan.columns] == [0, 1]


def test_a_label_holds_latex_only_where_its_file_asks_and_only_in_the_tex_files(reported, fdg):
    text = OWN_TABLE.replace('label = "A_1"', "label = 'A_1', latex = '$A_1$'")
    Path("own.toml").write_text(text.replace("x = 1 }", r"x = 1, latex = '[w/o] \bfseries $I_k$' }"))
    fdg("ablate", "--table", "own.toml", "--report-only", "--output", "out")
    for tex in (Path("out", name).read_text() for name in ("own.tex", "own-measured.tex")):
        assert "Row & {$A_1$} & Sketch" in tex
        assert "\n{[w/o] \\bfseries $I_k$} & " in tex
        assert r"=base \& 5\%" in tex
    assert not any("bfseries" in Path("out", name).read_text() for name in ("own.md", "own.csv"))


def test_rows_of_one_label_keep_their_own_latex(fdg):
    block = "[[blocks]]\nlabel = '{0}'\nlatex = '$B_{0}$'\nrows = [{{ label = 'ours', latex = '$k={0}$' }}]\n"
    Path("own.toml").write_text("title = ''\ndataset = 'pacs'\n" + block.format(1) + block.format(2))
    fdg("ablate", "--table", "own.toml", "--report-only", "--output", "out")
    assert re.findall(r"^{\$B_(.)\$} & {\$k=(.)\$}", Path("out/own.tex").read_text(), re.M) == [("1", "1"), ("2", "2")]
