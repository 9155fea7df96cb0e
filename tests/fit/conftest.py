from pathlib import Path

import huggingface_hub.constants
import pytest

from fdgcli.fit import candidates


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def fit(fdg, prepared, monkeypatch, tmp_path):
    """Runs fit with random convolutions, which tell the shapes apart. With `as_default`, they stand for fdg's own."""

    def run(*tables, flags=(), data=("shapes",), as_default=False, call=fdg):
        text = f'set = {{ backbone = "digits", recipe = "ridge" }}\ncandidates = [{", ".join(tables or ["{}"])}]'
        Path("candidates.toml").write_text(text)
        monkeypatch.setattr(candidates, "CATALOG", tmp_path)
        return call(
            "fit", *data, "--device", "cpu", *([] if as_default else ["--candidates", "candidates.toml"]), *flags
        )

    return run
