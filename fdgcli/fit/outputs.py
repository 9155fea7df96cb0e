"""The files that `fit` is asked to write. It replaces no table that it did not write, or that was edited since."""

from pathlib import Path

from ..augment.api import PathLike
from ..errors import FdgError
from ..files import sha256
from ..spec.workspace import Workspace


class Outputs:
    """Checks the names at once, so that a mistake does not wait for the training."""

    def __init__(self, workspace: Workspace, **by_flag: PathLike | None) -> None:
        self._written, self._tables = workspace.fits / "tables", list[Path]()
        for flag, file in ((flag, Path(name)) for flag, name in by_flag.items() if name):
            if file.suffix.lower() != (suffix := ".html" if flag == "report" else ".csv") or file.is_dir():
                raise FdgError(f"--{flag} names a {suffix} file, and {file} is not one.")
            if suffix == ".csv":
                if file.resolve() in self._tables or (file.exists() and not (self._written / sha256(file)).exists()):
                    raise FdgError(
                        f"{file} is taken, and may hold corrections that would be lost. Give --{flag} another name."
                    )
                self._tables.append(file.resolve())

    def note_written(self) -> None:
        for file in self._tables:
            self._written.mkdir(parents=True, exist_ok=True)
            (self._written / sha256(file)).touch()
