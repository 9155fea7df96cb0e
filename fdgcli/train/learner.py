"""One training step: the network's output, the methods' loss, and the update."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import FdgError
from ..methods.base import Batch, Method
from ..models.network import Network, Output
from ..runtime.hardware import Hardware
from ..spec.settings import Settings
from .batch_norm import momentum_of
from .graph import GraphedPasses, require_capturable
from .method_state import MethodState
from .optimise import make_optimizer, restart, set_rate


class Objective(nn.Module):
    """From a batch to its loss. It holds all that is optimised, so that DDP sees the methods' parameters too."""

    def __init__(self, network: Network, methods: Sequence[Method], settings: Settings, hardware: Hardware) -> None:
        super().__init__()
        self.network, self.method_state = network, MethodState(methods, hardware.device)
        self._loss = next((method for method in methods if method.overrides("loss")), Method()).loss
        self._penalisers = [method for method in methods if method.overrides("penalty")]
        self._last_map: Callable[[Tensor], Tensor] = network.last_map
        if hardware.compile:
            self._last_map = torch.compile(network.last_map)
        self._views_go_apart = settings.batch_norm_policy == "per-view"

    def forward(self, batch: Batch) -> Tensor:
        last_map = self._map_of_each_view(batch) if self._views_go_apart else self._last_map(batch.inputs)
        output = Output(self.network.classify(last_map).float(), last_map, self.network)
        loss = self._loss(batch, output)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise FdgError(f"A method's loss must be a tensor of one number, not {_describe(loss)}.")
        for method in self._penalisers:
            penalty = method.penalty(batch, output)
            if not (penalty.ndim == 0 if isinstance(penalty, Tensor) else isinstance(penalty, float | int)):
                raise FdgError(f"The penalty of '{method.name}' must be one number, not {_describe(penalty)}.")
            loss = loss + penalty
        return loss

    def _map_of_each_view(self, batch: Batch) -> Tensor:
        """Each view is normalised by its own statistics. Evaluation sees originals, so only theirs are kept."""
        originals, *views = (batch.inputs[rows] for rows in batch.views.values())
        maps = [self._last_map(originals)]
        with momentum_of(self.network, 0.0):
            maps += map(self._last_map, views)
        return torch.cat(maps)


class Learner:
    """Nothing in `step` waits for the device, unless a method does."""

    def __init__(self, network: Network, methods: Sequence[Method], settings: Settings, hardware: Hardware) -> None:
        """The network is on its device, and the methods are set up."""
        self.network, self.methods = network, methods
        self._hardware, self._clip_norm = hardware, settings.clip_norm
        self._objective = Objective(network, methods, settings, hardware)
        self.method_state = self._objective.method_state
        of_methods = self.method_state.rate_factors()
        self.optimizer = make_optimizer(network, of_methods, settings)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "float16")
        self._synchronised: nn.Module = self._objective
        if hardware.ranks > 1:
            may_skip_some = bool(settings.plugins or of_methods)
            self._synchronised = DistributedDataParallel(
                self._objective, gradient_as_bucket_view=True, find_unused_parameters=may_skip_some
            )
        self._graph: GraphedPasses | None = None
        if hardware.cuda_graph:
            require_capturable(methods, hardware)
            self._graph = GraphedPasses(self._objective)

    def step(self, batch: Batch, lr: float) -> Tensor:
        set_rate(self.optimizer, lr)
        if any(method.restarts_optimiser(batch.step) for method in self.methods):
            restart(self.optimizer)
        for method in self.methods:
            batch = method.change_batch(batch)
        loss = self._graph.run(self._backward, batch) if self._graph else self._backward(batch)
        if self._clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._objective.parameters(), self._clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        with torch.no_grad():
            for method in self.methods:
                method.after_step(batch)
            if self._hardware.ranks > 1:
                self._hardware.broadcast_from_rank_0(self.method_state.tensors())
        return loss

    def _backward(self, batch: Batch) -> Tensor:
        with self._hardware.fast_arithmetic():
            loss: Tensor = self._synchronised(batch)
        self.scaler.scale(loss).backward()
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in ("network", "method_state", "optimizer", "scaler")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        for part in ("method_state", "scaler"):
            if state.get(part):
                getattr(self, part).load_state_dict(state[part])


def _describe(value: object) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
