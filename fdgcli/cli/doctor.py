from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from .common import fdg_command

if TYPE_CHECKING:
    from .terminal import Terminal

_VERDICTS = {True: "ok", False: "FAILED", None: "not available"}


@fdg_command("doctor")
def command(terminal: "Terminal") -> dict[str, Any]:
    """Say which decoder, backend and device will be used, and check each."""
    from ..doctor import examine

    findings = list(examine())
    chosen = [finding for finding in findings if finding.chosen]
    terminal.table("fdg will use", ("Part", "Choice", "Why"), [(f.part, f.name, f.reason) for f in chosen], labels=3)
    rows = [(f"{f.part} {f.name}", _VERDICTS[f.passed], f.detail) for f in findings]
    terminal.table("Against the reference", ("Part", "Check", "Detail"), rows, labels=3)
    if failed := [f"{finding.part} {finding.name}" for finding in findings if finding.passed is False]:
        terminal.failure = f"These checks failed: {', '.join(failed)}."
    return {finding.part: finding.name for finding in chosen} | {"checks": [asdict(finding) for finding in findings]}
