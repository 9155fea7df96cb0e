"""The one command for a borrowed GPU must bring a report home, whatever goes wrong."""

from click.testing import CliRunner

from benchmarks import check_gpu
from benchmarks.check_gpu import Check


def report_of(checks, folder, monkeypatch):
    monkeypatch.setattr(check_gpu, "checks", lambda *_: checks)
    result = CliRunner().invoke(check_gpu.main, ["--output", folder / "report.md"])
    return result, (folder / "report.md").read_text()


def statement(name, seconds, code):
    return Check(name, seconds, ("timeit", "-n1", "-r1", code))


def test_it_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    checks = [
        statement("crash", 60, "raise OSError('no ' + 'driver')"),
        statement("hang", 1, "import time; time.sleep(600)"),
        statement("fine", 60, "print(6 * 7000)"),
    ]
    result, report = report_of(checks, tmp_path, monkeypatch)
    assert result.exit_code == 1 and "Not passed: crash, hang." in result.output
    for part in ("| crash | FAILED", "no driver", "| hang | STOPPED", "| fine | passed", "42000"):
        assert part in report


def test_a_check_that_got_no_time_has_not_passed(tmp_path, monkeypatch):
    monkeypatch.setattr(check_gpu, "_SECONDS", 0)
    result, report = report_of([statement("late", 60, "pass")], tmp_path, monkeypatch)
    assert result.exit_code == 1 and "| late | not run" in report


def test_linked_weights_keep_their_name(tmp_path, monkeypatch):
    (tmp_path / "blob").touch()
    (tmp_path / "model.safetensors").symlink_to("blob")
    given = []
    monkeypatch.setattr(check_gpu, "checks", lambda _, images, weights, __: given.append(weights) or [])
    CliRunner().invoke(check_gpu.main, ["--weights", "model.safetensors"])
    assert given == [tmp_path / "model.safetensors"]
