"""A finished run, loaded again."""

import logging
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from ..data.manifest import Manifest, prepared
from ..errors import FdgError
from ..methods.base import Method
from ..methods.plugins import PluginSource
from ..methods.registry import Registry
from ..models.backbones import blank_backbone
from ..models.checkpoints import read_state, require_fit
from ..models.network import Network
from ..models.unfilled import UnfilledParameters
from ..spec.run_names import find_run
from ..spec.runs import Result, RunFolder, RunSpec
from ..spec.workspace import Workspace
from .calibration import Calibration
from .novelty import ClassStatistics
from .out_of_fold import OutOfFold

log = logging.getLogger(__name__)


def load_model(
    run: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    *,
    plugins: Iterable[PluginSource] = (),
    workspace: str | os.PathLike[str] | None = None,
) -> Network:
    """A run's selected network, in evaluation mode. It needs no download and no shards.

    Args:
        run: The run's folder, a part of its name, or "last".
        device: Where the network is put.
        plugins: Needed only for a method of your own that changed the network.
        workspace: Where a run's name is looked up.

    Returns:
        A module from ImageNet-normalised (B, 3, `image_size`, `image_size`) to a logit for each of its `classes`.

    Example:
        model = load_model("last")
        name = model.classes[model(images)[0].argmax()]
    """
    return Trained.load(find_run(Workspace.locate(workspace), run), torch.device(device), Registry(plugins)).network


@dataclass(frozen=True)
class Trained:
    folder: RunFolder
    spec: RunSpec
    result: Result
    network: Network
    methods: Sequence[Method]  # those that the network needs
    calibration: Calibration | None  # A run of `fit` or `adapt` has one.

    @classmethod
    def load(
        cls, path: Path, device: torch.device, registry: Registry | None = None, *, calibrated: bool = True
    ) -> Self:
        """Without `calibrated`, the calibration is not read, for one who is about to write it."""
        folder = RunFolder(path.absolute())
        spec, result = folder.spec(), folder.result()
        methods = (registry or Registry()).for_opening(spec.settings)
        with ThreadPoolExecutor(1) as pool, torch.random.fork_rng(devices=[]):
            checked = pool.submit(folder.check, folder.weights_file)
            with UnfilledParameters():
                backbone = blank_backbone(spec.settings, len(result.classes))
            network = Network(backbone, spec.settings, result.classes, methods)
            checked.result()
        state = read_state(folder.weights_file)
        require_fit(state, network.state_dict(), folder.weights_file, "the run's settings")
        network.load_state_dict(state)
        if calibrated and spec.settings.train_on_validation and not folder.calibration_file.exists():
            log.warning(
                "%s is missing, so the probabilities are not calibrated. fdg fit writes it.", folder.calibration_file
            )
        return cls(
            folder,
            spec,
            result,
            network.to_device(device).eval(),
            methods,
            Calibration.read(folder) if calibrated else None,
        )

    @property
    def trained_on_validation(self) -> bool:
        return self.spec.settings.train_on_validation or self.result.earlier_trained_on_validation

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def temperature(self) -> float:
        return self.calibration.temperature if self.calibration else 1.0

    @cached_property
    def statistics(self) -> ClassStatistics | None:
        """Those that `fit` or `adapt` stored."""
        return self.calibration.read_statistics(self.folder) if self.calibration else None

    @cached_property
    def out_of_fold(self) -> OutOfFold | None:
        """The table that its calibration comes from."""
        return self.calibration.read_table(self.folder) if self.calibration else None

    def data_folder(self, workspace: Workspace) -> Path:
        return find_data(self.folder, workspace)


def find_data(run: RunFolder, workspace: Workspace) -> Path:
    """The folder of a run's shards: by fingerprint or else by name, in the run's workspace or in the one given."""
    spec, places = run.spec(), (Workspace(run.path.resolve().parent.parent), workspace)
    manifests = {}
    for folder in (place.shards / name for place in places for name in prepared(place)):
        try:
            manifests[folder] = Manifest.read(folder)
        except FdgError:
            if folder.name == spec.dataset:  # Another dataset's damage is not in the way.
                raise
    same = [folder for folder, manifest in manifests.items() if manifest.fingerprint == spec.fingerprint]
    named = [
        folder
        for folder, manifest in manifests.items()
        if folder.name == spec.dataset and set(spec.settings.target) <= set(manifest.domains)
    ]
    if not same + named:
        raise DataMissing(
            f"The data that {run.path.name} was trained on ({spec.dataset}, fingerprint {spec.fingerprint}) "
            "is not in the workspace. Prepare it again, or score on --data PATH."
        )
    return (same + named)[0]


class DataMissing(FdgError):
    """A run's shards are gone."""
