import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fdgcli
from fdgcli.methods.plugins import from_class
from fdgcli.methods.registry import Registry
from fdgcli.train import record

from ..support import ROOT, TINY, finish, metrics, same_weights, set_aside, start, torchrun, wait_for

OWN = ("--plugin", "own_method.py", "--method", "highpass+tail+own")
HEADER = "import torch\nfrom fdgcli import Frozen, Method, Tail, View\n"

# Uses each hook, and each kind of state.
EVERY_HOOK = """
import dataclasses

class Busy(Method):
    name = "busy"
    needs_every_domain = True

    def attach(self, network):
        network.after_stage(2, torch.nn.Conv2d(64, 64, 1))

    def setup(self, training):
        self.critic = torch.nn.Linear(training.network.width, len(training.domains))
        self.unused = torch.nn.Parameter(torch.ones(2))
        self.mean, self.seen = torch.zeros(()), {"steps": 0}

    def change_batch(self, batch):
        assert len({len(own) for own in batch.by_domain(batch.labels)}) == 1
        return dataclasses.replace(batch, inputs=batch.inputs + self.mean / (1 + self.seen["steps"]))

    def loss(self, batch, output):
        return 2 * super().loss(batch, output)

    def penalty(self, batch, output):
        return torch.nn.functional.cross_entropy(self.critic(output.features), batch.domains)

    def after_step(self, batch):
        if torch.distributed.is_initialized():
            both = [None, None]
            torch.distributed.all_gather_object(both, (self.mean.item(), self.critic.bias.tolist()))
            assert both[0] == both[1]
        self.mean = 0.5 * self.mean + batch.inputs[0].mean()
        self.seen["steps"] += 1
"""


@pytest.fixture(autouse=True)
def example():
    return Path(shutil.copy(ROOT / "examples" / "own_method.py", "own_method.py"))


def plugin(code, method):
    Path("mine.py").write_text(HEADER + code)
    return "--plugin", "mine.py", "--method", method


def test_the_example_takes_its_option_and_opens_without_its_file(fdg, prepared, example):
    assert len(example.read_text().splitlines()) < 40
    plain, own, idle = (fdg.train("--epochs", 1, *flags) for flags in ((), OWN, (*OWN, "--set", "own.weight=0")))
    assert own["method"] == "highpass+tail+own" and metrics(own)[0]["train_loss"] > metrics(plain)[0]["train_loss"]
    assert same_weights(plain, idle) and not same_weights(plain, own)
    assert "Did you mean 'own.weight'" in fdg.fails("train", *TINY, *OWN, "--set", "own.wieght=1")
    assert "own.weight: Input should be greater" in fdg.fails("train", *TINY, *OWN, "--set", "own.weight=-1")
    example.unlink()
    assert fdg("eval", own["run"])["runs"][0]["target_accuracy"] == own["target_accuracy"]
    assert "--plugin FILE.py" in fdg.fails("train", *TINY, *OWN[2:])


def test_an_edit_makes_a_new_run_and_a_move_does_not(fdg, prepared, example):
    first = fdg.train(*OWN, "--set", "steps=1")["run"]
    Path("moved.py").write_bytes(example.read_bytes().replace(b"\n", b"\r\n"))
    assert fdg.train("--plugin", "moved.py", *OWN[2:], "--set", "steps=1")["run"] == first
    example.write_text(example.read_text().replace("(1 - ", "(2 - "))
    assert fdg.train(*OWN, "--set", "steps=1")["run"] != first


def test_a_killed_sweep_of_the_example_ends_with_the_weights_of_train(fdg, prepared, workspace):
    unbroken = set_aside(fdg.train(*OWN, "--epochs", 10, "--set", "own.weight=0.5"))
    Path("mine.toml").write_text('title = ""\nseeds = 1\nrows = [{ label = "own", set.method = "own+highpass+tail" }]')
    command = ("ablate", "--table", "mine.toml", *TINY, *OWN[:2], "--epochs", 10, "--set", "own.weight=0.5")
    process = start(*command)
    wait_for(lambda: any(workspace.glob("runs/*/checkpoint.pt")), process)
    process.kill()
    finish(process, -9)
    assert not any(workspace.glob("runs/*/result.json"))
    resumed = fdg.train(*OWN, "--epochs", 10, "--set", "own.weight=0.5")
    assert "Resuming" in fdg.stderr and same_weights(unbroken, resumed)
    assert fdg(*command)["done"] == 1


def test_a_methods_state_is_optimised_and_resumed(fdg, prepared, workspace, monkeypatch):
    flags = (*plugin(EVERY_HOOK, "busy+gaussian"), "--epochs", 2)
    unbroken, biases, save = set_aside(fdg.train(*flags)), [], record.Recorder.save

    def save_and_stop(recorder, history, **parts):
        save(recorder, history, **parts)
        biases.append(parts["learner"]["method_state"]["busy:critic.bias"].clone())
        if history.step == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(record, "CHECKPOINT_SECONDS", 0)
        patch.setattr(record.Recorder, "save", save_and_stop)
        fdg.fails("train", *TINY, *flags)
    assert not torch.equal(biases[0], biases[-1])
    assert same_weights(unbroken, fdg.train(*flags)) and "Resuming at step 3" in fdg.stderr


def test_a_methods_state_is_the_same_on_every_rank(prepared):
    """The method itself compares the ranks, after each step."""
    (run,) = torchrun("train", *TINY, *plugin(EVERY_HOOK, "busy"), "--set", "steps=3")["runs"]
    assert metrics(run)[-1]["step"] == 3


def test_opening_a_run_asks_for_its_plug_in_and_runs_nothing(fdg, prepared, shapes):
    run = fdg.train(*plugin(EVERY_HOOK + "open('ran', 'w').close()", "busy"), "--set", "steps=1")
    assert "stage_methods.0.method.weight" in load_file(Path(run["run"], "model.safetensors"))
    Path("ran").unlink()
    for command in (["eval", run["run"]], ["predict", run["run"], shapes / "ink/bar"], ["export", run["run"]]):
        assert "needs the plug-in that defines 'busy'" in fdg.fails(*command)
    assert not Path("ran").exists() and "mine.py" not in Path(run["run"], "settings.json").read_text()
    assert fdg("eval", run["run"], "--plugin", "mine.py")["runs"][0]["target_accuracy"] == run["target_accuracy"]
    plugin(EVERY_HOOK, "busy")
    assert fdg("predict", run["run"], shapes / "ink/bar", "--plugin", "mine.py") and "has changed" in fdg.stderr
    assert fdgcli.load_model(run["run"], plugins=["mine.py"]).classes == ("bar", "disc", "ring")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def penalty(self, batch, output): return 1 / 0", 'mine.py", line 5, in penalty'),
        ("def setup(self, training): open('absent')", 'mine.py", line 5, in setup'),
        ("weight = undefined", 'mine.py", line 5, in Mine'),
        ("def penalty(self, batch output): pass", 'mine.py", line 5'),
        ("def penalty(self, batch, output): return output.logits", "must be one number"),
        ("def penalty(self, batch, output): pass", "must be one number, not None"),
        ("def setup(self, training): self.heads = [torch.nn.Linear(1, 1)]", "nn.ModuleList"),
        ("def after_step(self, batch): self.late = torch.nn.Linear(1, 1)", "Make it in setup()"),
        ("name = 'tail'", "a name that fdg has taken"),
        ("name = 'Mine+'", "needs a `name` in lower case"),
        ("class Options(Frozen): weight: float", "all have defaults"),
        ("def selection(self): pass", "'mine' and 'swad' both choose the final weights"),
        ("needs_every_domain = True", "needs two or more"),
    ],
)
def test_a_mistake_shows_its_place_or_its_remedy(fdg, prepared, body, message):
    flags = plugin(f"class Mine(Method):\n    name = 'mine'\n    {body}", "mine+swad")
    error = fdg.fails("train", *TINY, *flags, "--target", "ink", "--set", "steps=1")
    assert message in error and "fdgcli/" not in error


@pytest.mark.parametrize("hook", ["attach", "penalty"])
def test_a_probe_refuses_a_tail_that_does_more(fdg, prepared, hook):
    flags = plugin(f"class More(Tail):\n name = 'more'\n layer = torch.nn.Identity\n def {hook}(*_): pass", "more")
    assert "leaves it frozen" in fdg.fails("train", *TINY, *flags, "--recipe", "probe")


def test_a_view_of_ones_own(fdg, prepared):
    code = "class Negative(View):\n    name = 'negative'\n    def compute(self, images, _): return 255 - images"
    assert fdg.train(*plugin(code, "negative+highpass"), "--set", "steps=1")["method"] == "highpass+negative"
    assert "gave torch.float32" in fdg.fails("train", *TINY, *plugin(code + " / 1", "negative"))


def test_an_installed_package_needs_no_flag(fdg, prepared, example, tmp_path, monkeypatch):
    (tmp_path / "own-1.dist-info").mkdir()
    (tmp_path / "own-1.dist-info/METADATA").write_text("Name: own\nVersion: 1")
    (tmp_path / "own-1.dist-info/entry_points.txt").write_text("[fdg.methods]\nown = own_method:Own")
    by_file = fdg.train(*OWN, "--set", "steps=1")
    monkeypatch.syspath_prepend(tmp_path)
    assert fdg.train(*OWN[2:], "--set", "steps=1")["run"] == by_file["run"]
    assert "own" in [method["name"] for method in fdg("methods")["methods"]]
    del sys.modules["own_method"]


def test_a_class_from_a_notebook_trains_and_an_edit_changes_its_hash(prepared, monkeypatch):
    def cell(factor, comment=""):
        notebook = type(sys)("notebook")
        monkeypatch.setitem(sys.modules, "notebook", notebook)
        code = f"{comment}\nFACTORS = {{1: {factor}}}\ndef scale(): return FACTORS[1]\n"
        code += "class Small(Method):\n    name = 'small'\n"
        exec(
            HEADER + code + "    def penalty(self, _, out): return scale() * out.logits.square().mean()", vars(notebook)
        )
        return notebook.Small

    assert from_class(cell(0.1)).hash == from_class(cell(0.1, "# again\n")).hash != from_class(cell(0.2)).hash
    options = {"backbone": "digits", "steps": 1, "target": "sand", "device": "cpu"}
    (run,) = fdgcli.train_runs(method="small+tail", plugins=[cell(0.1)], settings={"tail.size": 4}, **options)
    stored = json.loads(run.settings_file.read_text())["settings"]
    assert (stored["method"], stored["tail"]["size"], run.result().target) == ("tail+small", 4, "sand")


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-method.md").read_text(), re.S))
def test_each_example_of_the_manual_trains_beside_a_view_and_the_tail(fdg, prepared, code):
    name = re.search(r'name = "(.*)"', code)[1]
    plain, own = fdg.train("--set", "steps=2"), fdg.train(*plugin(code, f"highpass+tail+{name}"), "--set", "steps=2")
    assert len(code.splitlines()) < 40 and not same_weights(plain, own)


def test_a_step_that_sets_gradients_in_any_layout_equals_the_plain_one(fdg, prepared):
    code = """
class Plain(Method):
    name = "plain"
    def take_step(self, batch, step):
        loss = step.loss(batch.part(slice(None)))
        for parameter, gradient in zip(step.parameters, torch.autograd.grad(loss, step.parameters)):
            parameter.grad = gradient.contiguous()
        return loss
"""
    plain, own = (fdg.train(*flags, "--set", "steps=2") for flags in ((), plugin(code, "highpass+tail+plain")))
    assert same_weights(plain, own)


def test_parts_of_a_batch_are_refused_to_a_method_that_compares_the_sources(fdg, prepared):
    assert "'coral' compares the sources within a whole batch" in fdg.fails("train", *TINY, "--method", "fish+coral")
    assert "both own the step" in fdg.fails("train", *TINY, "--method", "fish+sam")


USES_HELPERS = '''
import os, helper
SCALE = float(os.environ["SCALE"])
class Mine(Method):
    """What it does."""
    name = "mine"
    def penalty(self, batch, output):
        from package.inner import lazy
        return SCALE * helper.term(output) * lazy()
'''


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        ("mine.py", "What it does.", "What it really does.", False),
        ("mine.py", "import os, helper", "# A comment\n\nimport os,helper", False),
        ("helper.py", "def term", "# A comment\ndef term", False),
        ("unused.py", "1", "22", False),
        ("helper.py", "square()", "abs()", True),
        ("deeper.py", "1", "22", True),
        ("package/inner.py", "3", "44", True),
        ("SCALE", "", "2", True),
    ],
)
@pytest.mark.parametrize("given_as", ["file", "class"])
def test_the_hash_follows_what_a_plug_in_does(tmp_path, monkeypatch, given_as, file, old, new, changes):
    files = {"mine.py": HEADER + USES_HELPERS, "deeper.py": "WEIGHT = 1", "unused.py": "OTHER = 1"}
    files["helper.py"] = "from deeper import WEIGHT\ndef term(output): return WEIGHT * output.logits.square().mean()"
    files |= {"package/__init__.py": "", "package/inner.py": "def lazy(): return 3"}
    Path("package").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def hash_of(scale):
        monkeypatch.setenv("SCALE", scale)
        for name, text in files.items():
            Path(name).write_text(text)
        if given_as == "file":
            return Registry(["mine.py"]).plugin("mine").hash
        for name in ("mine", "helper", "deeper"):
            sys.modules.pop(name, None)
        return from_class(__import__("mine").Mine).hash

    before = hash_of("1")
    if file in files:
        files[file] = files[file].replace(old, new)
    is_docstring_of_class = given_as == "class" and "really" in new  # Compiled code holds its docstrings.
    assert (hash_of(new if file == "SCALE" else "1") != before) == (changes or is_docstring_of_class)
    for name in ("mine", "helper", "deeper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_library_outside_site_packages_is_no_part_of_the_hash(tmp_path, monkeypatch, is_installed):
    """As `pip install --target` leaves it. Such a library's values may differ in each process."""
    (record := tmp_path / "libraries" / "other-1.0.dist-info" / "RECORD").parent.mkdir(parents=True)
    record.write_text("library.py,,\n" * is_installed + "other.py,,\n")
    monkeypatch.syspath_prepend(tmp_path / "libraries")
    monkeypatch.delitem(sys.modules, "library", raising=False)
    Path("mine.py").write_text(HEADER + "class Mine(Method):\n name = 'mine'\n def notes(self, _): import library")
    hashes = set()
    for value in (1, 2):
        Path("libraries/library.py").write_text(f"VALUE = {value}")
        hashes.add(Registry(["mine.py"]).plugin("mine").hash)
    assert len(hashes) == (1 if is_installed else 2)
