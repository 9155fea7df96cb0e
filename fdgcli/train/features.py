"""A frozen backbone's features, computed once for each image and kept in the workspace.

An image is known by its pixels, so all targets, seeds and datasets share the work, and a new image costs only itself.
"""

import glob
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from fdg_kernels.definitions import Floats, Images, Ints
from fdg_kernels.torch_ops import upload

from ..data.readers import Hold
from ..methods.view import ORIGINAL, View
from ..models.embed import BATCH_SIZE, Embedder, precision_on, row_batches, to_inputs
from ..models.fused_blocks import with_children
from ..models.joined import join, towers_of
from ..models.network import Network
from ..runtime.overlap import map_ahead
from ..runtime.progress import ProgressBar, no_progress
from ..spec.settings import Settings
from ..spec.workspace import Workspace
from .feature_files import Checksums, FeatureFiles

_IMAGES_IN_FILE = {"cpu": 256, "cuda": 1024}  # What a stopped job loses at most. A GPU idles between files.


class KnownImages(Protocol):
    """`Shards`, or any other images at the stored size."""

    @property
    def checksums(self) -> Checksums:
        """Of each row's pixels."""

    def read(self, rows: Ints) -> Images: ...


@dataclass(frozen=True)
class Features:
    """The pooled features or, for a network with a tail, the backbone's last map."""

    workspace: Workspace
    network: Network
    settings: Settings
    precision: str | None = None  # as for an `Embedder`. The features of each are stored apart.
    progress: ProgressBar = no_progress

    def of(self, images: KnownImages, rows: Ints, view: View | None = None, draw: int = 0) -> list[Floats]:
        """One array for each row, of its original or of a numbered draw of a view.

        Maps are large, so they stay on the disk until they are used.
        """
        if self._towers:
            parts = (torch.from_numpy(np.stack(tower.of(images, rows, view, draw))) for tower in self._towers)
            return list(join(parts).numpy()) if len(rows) else []
        _ = self._hold
        files, keys = FeatureFiles(self._folder(view, draw)), images.checksums[rows].tolist()
        has_maps = self.network.tail is not None
        known = files.read(images.checksums[rows], mapped=has_maps)
        missing = np.array(
            [row for key, row in dict(zip(keys, rows.tolist(), strict=True)).items() if key not in known]
        )
        if len(missing):
            label = f"Features, {self.settings.backbone}, {_view_label(view.name if view else ORIGINAL, draw)}"
            with self.progress(label, "images") as update:
                update(done := 0, len(missing))
                for part in row_batches(missing, _IMAGES_IN_FILE["cpu" if has_maps else self.device.type]):
                    computed: list[Floats] = []
                    for batch in self._compute(images, part, view, draw):
                        computed.extend(batch)
                        update(done := min(done + len(batch), len(missing)), len(missing))
                    known |= files.add(images.checksums[part], np.stack(computed[: len(part)]), mapped=has_maps)
        return [known[key] for key in keys]

    def pooled_of(self, images: KnownImages, rows: Ints) -> Tensor:
        return self.pooled(self.of(images, rows))

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @torch.no_grad()
    def pooled(self, features: Sequence[Floats]) -> Tensor:
        """What the classifier reads, from what `of` gave. A tail's maps pass a few at a time."""
        network, parts = self.network.eval(), []
        for start in range(0, len(features), BATCH_SIZE):
            batch = torch.from_numpy(np.stack(features[start : start + BATCH_SIZE])).to(self.device)
            parts.append(batch if network.tail is None else network.pool(network.with_tail(batch)))
        return torch.cat(parts)

    @cached_property
    def _towers(self) -> list[Self]:
        """A joined backbone's features are stored by tower, so it shares them with a run of a tower alone."""
        towers = zip(getattr(self.network.backbone, "towers", ()), towers_of(self.settings), strict=False)
        return [
            replace(self, network=with_children(self.network, **dict(tower.named_children())), settings=settings)
            for tower, settings in towers
        ]

    @cached_property
    def _hold(self) -> Hold:
        """Keeps `fdg clean` from the stored features while this object lives."""
        self.workspace.features.mkdir(parents=True, exist_ok=True)
        return Hold(self.workspace.features)

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self.network, self.precision)

    @cached_property
    def _weights_digest(self) -> str:
        """By value, since a name can come to mean other weights."""
        head = {id(parameter) for layer in self.network.last_layers for parameter in layer.parameters()}
        digest = xxhash.xxh3_128()
        for module in (self.network.renormalise, self.network.backbone):
            for tensor in (*module.parameters(), *module.buffers()):
                if id(tensor) not in head:
                    digest.update(tensor.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def _folder(self, view: View | None, draw: int) -> Path:
        kind = _kind(self.network.tail is not None, self.precision, self.device)
        label = _label(self.settings, view.name if view else ORIGINAL, draw, kind)
        record = self.settings.methods[view.name] if view else None
        code = record and [record.revision, record.hash]
        content = [label, self._weights_digest, view and view.options.model_dump(), code]
        return self.workspace.features / f"{label}-{xxhash.xxh3_64_hexdigest(json.dumps(content).encode())}"

    def _compute(self, images: KnownImages, rows: Ints, view: View | None, draw: int) -> Iterator[Floats]:
        def pixels_of(batch: Ints) -> Tensor:
            return upload(self._viewed(images, batch, view, draw) if view else images.read(batch), self.device)

        network, embedder = self.network.eval(), self._embedder
        # The last batch is filled up with repeats, since its size decides the order of the sums, and so the last bits.
        batches = np.resize(rows, (math.ceil(len(rows) / embedder.batch_size), embedder.batch_size))
        for pixels in map_ahead(pixels_of, batches, ahead=2):
            inputs = to_inputs(pixels, network.image_size, self.device)
            found = embedder.of_inputs(inputs).features if network.tail is None else embedder.backbone_map(inputs)
            yield found.cpu().numpy()

    def _viewed(self, images: KnownImages, rows: Ints, view: View, draw: int) -> Images:
        """An image's pixels seed its draws, so they are the same in any dataset."""
        seeds = [key + (draw << 64) for key in images.checksums[rows].tolist()]
        drawn = [view.draw(np.random.default_rng(seed), 1, 1, self.settings) for seed in seeds]
        choices: dict[str, Any] = {name: np.concatenate([each[name] for each in drawn]) for name in drawn[0]}
        return view.finish(view.compute(torch.from_numpy(images.read(rows)), choices), choices).numpy()


def count_missing(
    workspace: Workspace, images: Checksums, settings: Settings, precision: str | None, device: torch.device
) -> list[int]:
    """How many of the images' features a probe still has to compute: of the originals, and then of each view's draws.

    It is for planning. It goes by names and loads no weights, so features of other weights can pass for these.
    """
    if towers := towers_of(settings):  # An image that one of two towers has seen counts as half.
        by_tower = [count_missing(workspace, images, tower, precision, device) for tower in towers]
        return [math.ceil(count) for count in np.mean(by_tower, axis=0)]
    counts, kind = [], _kind(not settings.has_only_views, precision, device)
    for view, draw in ((ORIGINAL, 0), *itertools.product(settings.view_names, range(settings.view_draws))):
        is_stored = np.zeros(len(images), bool)
        for folder in workspace.features.glob(f"{glob.escape(_label(settings, view, draw, kind))}-*"):
            is_stored |= FeatureFiles(folder).holds(images)
        counts.append(int((~is_stored).sum()))
    return counts


def _kind(has_tail: bool, precision: str | None, device: torch.device) -> str:
    """ "auto" has a name of its own, since it may come to mean float32 for a network."""
    kind, used = "maps" if has_tail else "pooled", precision_on(device, precision)
    if used == "float32":
        return kind
    return f"{kind}_auto_{used}" if precision == "auto" else f"{kind}_{used}"


def _label(settings: Settings, view: str, draw: int, kind: str) -> str:
    backbone = re.sub(r"[^\w.-]", "_", settings.backbone)  # A name on the Hub has a colon and a slash.
    return f"{backbone}-{settings.image_size}-{_view_label(view, draw)}-{kind}"


def _view_label(view: str, draw: int) -> str:
    return f"{view}.{draw + 1}" if draw else view
