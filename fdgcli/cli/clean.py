from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import first_few
from .common import fdg_command

if TYPE_CHECKING:
    from .terminal import Terminal


@fdg_command("clean")
@click.argument("names", nargs=-1)
@click.option("--views", is_flag=True, help="Also free the stored views. Training then computes them as it goes.")
@click.option("--unfinished", "unfinished_runs", is_flag=True, help="Also remove the runs that stopped or failed.")
@click.option("--dry-run", is_flag=True, help="Show what takes the space and what would go, and remove nothing.")
def command(terminal: "Terminal", **options: Any) -> dict[str, Any]:
    """Show what takes the space, and free what can be computed again.

    With NAMES, which must be whole, remove those runs and datasets instead.
    What a live process or a kept run needs always stays.
    """
    from ..housekeeping.clean import clean_workspace
    from ..housekeeping.folders import describe_bytes

    cleaning = clean_workspace(workspace=terminal.workspace.root, **options)
    verb = "Would free" if options["dry_run"] else "Freed"
    rows = [
        (usage.what, usage.advice * (usage.freed < usage.bytes), *map(describe_bytes, (usage.bytes, usage.freed)))
        for usage in cleaning.usage
    ]
    if rows:
        terminal.table(str(terminal.workspace.root), ("What", "To free it", "Size", verb), rows, labels=2)
    if cleaning.in_use:
        terminal.result(f"A live process may need these: {first_few([Path(path).name for path in cleaning.in_use])}.")
    named = [Path(path).name for path in cleaning.removed if options["names"]]
    terminal.result(f"{verb} {describe_bytes(cleaning.freed_bytes)}{': ' * bool(named)}{first_few(named, 20)}.")
    return asdict(cleaning)
